import json
import shutil
from collections import namedtuple
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open

from hachimi_ray import Store, extract
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import list_versions, read_manifest
from hachimi_ray.store.verify import find_damage
from tests.batch.fakes import Spelling, assert_spells, numbered, shard_files, write_lines
from tests.stores import build_store


def counts(summary):
    return summary.encoded, summary.reused, summary.duplicate


def test_rows_keep_their_order_and_repeats_are_encoded_once(run, out, tiny_model, tmp_path):
    prompts = ["a fox", "", "A  FOX", "a hen", "a fox"]
    encode = Spelling()
    summary = run(write_lines(tmp_path / "p.txt", prompts), encode=encode)
    assert (counts(summary), encode.windows) == ((3, 0, 2), 3)
    assert summary.bytes == sum(file.stat().st_size for file in shard_files(out))
    assert_spells(out, prompts, tiny_model)
    assert [Store(out)[row]["id"] for row in range(5)] == ["0", "1", "2", "3", "4"]


def test_a_second_run_encodes_and_commits_nothing_even_if_the_file_was_saved_again(run, out, tmp_path):
    run(write_lines(tmp_path / "p.txt", numbered(9)))
    before = sorted(out.rglob("*"))
    summary = run(write_lines(tmp_path / "p.txt", numbered(9)), encode=pytest.fail)
    assert (counts(summary), summary.committed, summary.version) == ((0, 9, 0), False, 1)
    assert sorted(out.rglob("*")) == before


def test_one_edited_line_costs_one_window_and_the_old_version_stays_readable(run, out, tiny_model, tmp_path):
    prompts = numbered(9)
    run(write_lines(tmp_path / "p.txt", prompts))
    edited, encode = [*prompts[:4], "a hen", *prompts[5:]], Spelling()
    assert counts(run(write_lines(tmp_path / "p.txt", edited), encode=encode)) == (1, 8, 0)
    assert encode.windows == 1
    assert_spells(out, edited, tiny_model)
    assert_spells(out, prompts, tiny_model, version=1)


def test_a_changed_weight_is_refused_and_overwrite_rebuilds_without_deleting(run, out, tiny_model, other_model):
    run(numbered(5))
    with pytest.raises(StoreError, match=r"differs: the weights\..*--overwrite"):
        run(numbered(5), model=other_model)
    assert counts(run(numbered(5), model=other_model, overwrite=True)) == (5, 0, 0)
    assert Store(out).identity != Store(out, version=1).identity
    assert_spells(out, numbered(5), other_model)
    assert_spells(out, numbered(5), tiny_model, version=1)


@pytest.mark.parametrize(
    ("options", "named"), [({"layer": -3}, r"--layer \(-2 there, -3 here\)"), ({"quantize": "int8"}, "--quantize")]
)
def test_another_layer_or_method_is_refused_by_name(run, options, named):
    run(numbered(2))
    with pytest.raises(StoreError, match=named):
        run(numbered(2), **options)


def test_a_moved_model_is_the_same_encoder(run, tiny_model, tmp_path):
    run(numbered(2))
    assert not run(numbered(2), model=shutil.copytree(tiny_model, tmp_path / "moved"), encode=pytest.fail).committed


def test_append_adds_rows_and_keeps_earlier_ones_whose_file_has_gone(run, out, tiny_model, tmp_path):
    first, second = write_lines(tmp_path / "a.txt", numbered(5)), write_lines(tmp_path / "b.txt", numbered(7))
    run(first)
    first.unlink()
    assert counts(run(second, append=True)) == (2, 5, 5)
    assert_spells(out, numbered(5) + numbered(7), tiny_model)
    assert [Store(out)[row]["id"] for row in range(12)] == [str(row) for row in range(12)]
    assert not run(second, append=True).committed


def test_append_takes_a_list_once(run, out, tiny_model):
    for prompts in (numbered(2), ["a hen"], ["a hen"]):
        run(prompts, append=True)
    assert_spells(out, [*numbered(2), "a hen"], tiny_model)


@pytest.mark.parametrize("named_again", [True, False])
def test_append_refuses_a_changed_source_by_name_but_not_a_touched_one(run, tmp_path, named_again):
    first, second = write_lines(tmp_path / "a.txt", numbered(3)), write_lines(tmp_path / "b.txt", ["a hen"])
    run(first)
    inputs = [first, second] if named_again else [second]
    write_lines(first, numbered(3))
    assert run(*inputs, append=True).rows == 4
    write_lines(first, numbered(4))
    with pytest.raises(StoreError, match=r"a\.txt has changed"):
        run(*inputs, append=True)


def test_append_refuses_to_cut_earlier_rows_differently(run):
    run(["word " * 100], max_windows=3)
    with pytest.raises(StoreError, match="--max-windows 3"):
        run(["a hen"], append=True)


def test_dropping_a_source_is_announced(run, tmp_path, caplog):
    run(write_lines(tmp_path / "a.txt", numbered(3)))
    run(write_lines(tmp_path / "b.txt", ["a hen"]))
    assert "a.txt" in caplog.text and "--append" in caplog.text


def test_long_prompts_are_counted_when_cut_and_share_their_first_window_when_kept(run, out, tiny_model):
    prompts = ["a " * 100, "a fox"]
    assert run(prompts).truncated == 1
    summary = run(prompts, max_windows=2)
    assert (summary.truncated, counts(summary)) == (0, (1, 2, 0))
    assert_spells(out, prompts, tiny_model, max_windows=2)


def test_weighting_syntax_is_mentioned_once(run, caplog):
    run(["a (red:1.3) fox", "a <lora:hen:1>"], ["a (blue:1.1) fox"])
    assert len([record for record in caplog.records if "plain text" in record.getMessage()]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "encoded"),
    [
        ({"precision": "bf16"}, {"precision": "fp16"}, 3),
        ({"precision": "fp16"}, {"precision": "fp32"}, 3),
        ({"precision": "fp32"}, {"precision": "bf16"}, 0),
        ({"precision": "bf16"}, {}, 0),
        ({"storage": "int8"}, {"storage": "fp16"}, 3),
        ({"storage": "int8"}, {}, 0),
        ({}, {"storage": "int8"}, 0),
    ],
)
def test_a_window_is_reused_unless_something_better_is_asked_for(run, first, second, encoded):
    run(numbered(3), **first)
    assert run(numbered(3), **second).encoded == encoded


def test_of_two_copies_the_better_wins(run, out):
    for precision in ("bf16", "fp32", "auto"):
        run(numbered(3), precision=precision)
    shards = pq.read_table(out / read_manifest(Location(out)).shards.path).to_pylist()
    assert {(shard["precision"], shard["used"]) for shard in shards} == {("bf16", False), ("fp32", True)}


def test_a_dry_run_counts_the_work_and_writes_nothing(run, out):
    dry = run([*numbered(8), numbered(8)[0]], dry_run=True, encode=pytest.fail)
    assert (counts(dry), dry.version, out.exists()) == ((8, 0, 1), None, False)
    assert dry.bytes == pytest.approx(run(numbered(8)).bytes, rel=0.01)


def test_a_run_that_cannot_fit_is_refused_before_it_starts(run, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(100_000))
    with pytest.raises(StoreError, match=r"needs .* has 100.0 kB free"):
        run(numbered(8), encode=pytest.fail)
    assert not out.exists()


def test_a_bad_record_stops_the_run_before_encoding_or_is_listed(run, out, tiny_model, tmp_path):
    file = write_lines(tmp_path / "p.jsonl", ['{"text": "a fox"}', "{oops", '{"text": "a hen"}'])
    with pytest.raises(InputError, match=r"p\.jsonl.*line 2"):
        run(file, encode=pytest.fail)
    assert not out.exists()
    assert run(file, on_error="skip").skipped == 1
    assert run(["a cat"], append=True).skipped == 1
    assert_spells(out, ["a fox", "a hen", "a cat"], tiny_model)
    (skipped,) = read_manifest(Location(out)).skipped
    assert pq.read_table(out / skipped.path)["source_row"].to_pylist() == [2]


def test_inputs_with_only_bad_records_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="no usable prompt"):
        run(write_lines(tmp_path / "p.jsonl", ["{oops"]), on_error="skip")


def test_a_source_with_only_bad_records_does_not_stop_the_others(run, out, tiny_model, tmp_path):
    run(write_lines(tmp_path / "p.jsonl", ["{oops"]), ["a fox"], on_error="skip")
    assert_spells(out, ["a fox"], tiny_model)


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_a_missing_or_short_shard_is_noticed_and_encoded_again(run, out, tiny_model, harm, caplog):
    run(numbered(8))
    file = max(shard_files(out), key=lambda file: file.stat().st_size)
    harm(file)
    assert counts(run(numbered(8))) == (4, 4, 0)
    assert file.name in caplog.text
    assert_spells(out, numbered(8), tiny_model)


@pytest.mark.parametrize("pattern", ["shards/*/*", "keys/*", "index/*"])
def test_verify_finds_and_repairs_a_flipped_bit_in_any_file(run, out, tiny_model, pattern):
    run(numbered(8))
    file = max(out.glob(pattern), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    root = Location(out)
    assert [damage.path for damage in find_damage(root, read_manifest(root), checksums=True)] == [str(file)]
    assert run(numbered(8), verify=True).encoded == (4 if pattern.startswith("shards") else 0)
    assert find_damage(root, read_manifest(root), checksums=True) == []
    assert_spells(out, numbered(8), tiny_model)


def test_plain_pyarrow_and_safetensors_read_a_store(out, tiny_model):
    build_store(numbered(20), out=out, model=tiny_model)
    manifest = json.loads((out / "manifests" / "000001.json").read_text())
    place = pq.read_table(out / manifest["index"][0]["path"])["places"][18][0][0].as_py()
    shards = {shard["shard"]: shard for shard in pq.read_table(out / manifest["shards"]["path"]).to_pylist()}
    name = f"{shards[place['shard']]['checksum']}.safetensors"
    with safe_open(out / "shards" / manifest["encoder"]["identity"] / name, "pt") as shard:
        assert set(shard.keys()) == {"text_embeds", "pooled_text_embeds", "keys"}
        assert shard.get_tensor("text_embeds")[place["offset"]].equal(Store(out)[18]["text_embeds"])
    assert manifest["encoder"]["random_weights"] is True


def test_a_store_of_a_later_format_is_refused_and_left_alone(run, out):
    run(numbered(2))
    file = out / "manifests" / "000001.json"
    file.write_text(json.dumps({"format_version": 3}))
    for attempt in (lambda: Store(out), lambda: run(numbered(2), overwrite=True)):
        with pytest.raises(StoreError, match="Upgrade hachimi-ray"):
            attempt()
    assert list_versions(Location(out)) == [1]


def test_a_store_on_object_storage_works_the_same(run, s3, tiny_model):
    out = f"{s3}/store"
    run(numbered(5), out=out)
    assert counts(run(numbered(6), out=out)) == (1, 5, 0)
    assert_spells(out, numbered(6), tiny_model)
    folders = {info.path.split("/")[2] for info in Location(out).list(recursive=True)}
    assert folders == {"index", "keys", "manifests", "shards"}


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "nothing to read"),
        ([[]], {}, "no usable prompt"),
        ([7], {}, "not 'int'"),
        ([[__file__]], {}, "these name files"),
        ([["a"]], {"max_window": 2}, "Did you mean 'max_windows'"),
        ([["a"]], {"precision": "fp8"}, "--precision takes one of"),
        ([["a"]], {"actors": "3:1"}, "MIN:MAX"),
        ([["a"]], {"batch_size": "4"}, "whole number"),
        ([["a"]], {"append": True, "overwrite": True}, "choose one"),
    ],
)
def test_bad_arguments_to_extract_are_named(out, tiny_model, inputs, options, message):
    with pytest.raises(InputError, match=message):
        extract(*inputs, out=out, model=tiny_model, **options)
    assert not out.exists()


def test_a_relative_output_inside_a_job_is_refused(run, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match="absolute path"):
        run(["a fox"], out="store")


@pytest.mark.slow
def test_a_quantized_run_keeps_its_calibration_through_a_crash_and_for_later_prompts(run, out):
    def encode_then_die(work, session):
        Spelling()(work, session)
        raise KeyboardInterrupt

    options = {"quantize": "int8", "backend": "torch"}
    assert run(numbered(3), dry_run=True, **options).encoded == 3
    with pytest.raises(KeyboardInterrupt):
        run(numbered(3), encode=encode_then_die, **options)
    assert counts(run([*numbered(3), "a hen"], **options)) == (1, 3, 0)
    assert counts(run(["a hen", "a cat"], quantize="int8")) == (1, 1, 0)
    encoder = read_manifest(Location(out)).encoder
    assert (encoder.method, encoder.backend) == ("int8", "torch") and encoder.fidelity["error"] > 0
    for other, named in (({}, "int8 there, none here"), ({**options, "backend": "ctranslate2"}, "--backend")):
        with pytest.raises(StoreError, match=named):
            run(["a hen"], **other)


def test_append_does_not_add_a_moved_file_again(run, tmp_path, caplog):
    file = write_lines(tmp_path / "a.txt", numbered(3))
    run(file)
    assert run(file.rename(tmp_path / "b.txt"), append=True).rows == 3
    assert "same rows" in caplog.text


def test_append_calls_an_emptied_source_changed(run, tmp_path):
    run(write_lines(tmp_path / "a.txt", numbered(3)))
    write_lines(tmp_path / "a.txt", [])
    with pytest.raises(StoreError, match=r"a\.txt has changed"):
        run(["a hen"], append=True)


def test_a_glob_that_covers_the_store_leaves_it_out(run, tmp_path):
    pq.write_table(pa.table({"caption": numbered(3)}), tmp_path / "captions.parquet")
    assert [run(f"{tmp_path}/**/*.parquet").committed for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("where", "message"), [("", "--out is empty"), (__file__, "it is a file")])
def test_an_output_that_cannot_be_a_store_is_refused_even_in_a_dry_run(run, where, message):
    with pytest.raises(InputError, match=message):
        run(["a fox"], out=where, dry_run=True)


def test_a_method_that_falls_back_to_the_stores_own_continues_it(run, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run(numbered(3), quantize="int8", backend="torch")
    assert counts(run(numbered(4), quantize="fp8")) == (1, 3, 0)


def test_an_option_may_be_meant_for_only_some_of_the_inputs(run, tmp_path):
    text, table = write_lines(tmp_path / "a.txt", ["a fox"]), write_lines(tmp_path / "b.csv", ["words", "a hen"])
    assert run(text, table, text, column="words").rows == 2
    write_lines(text, ["a fox"])
    assert run(["a cat"], append=True).rows == 3
    with pytest.raises(InputError, match="--column doesn't apply"):
        run(text, column="words")


def test_another_layer_of_the_same_file_is_not_blamed_on_the_weights(run):
    run(["a fox"])
    with pytest.raises(StoreError, match=r"differs: --layer \(-2 there, -3 here\)\."):
        run(["a fox"], layer=-3)


def test_the_model_that_the_store_was_made_with_is_named_when_it_is_left_out(run, out, tiny_model, caplog, monkeypatch):
    caplog.set_level("INFO", "hachimi_ray")
    run(["a fox"])
    monkeypatch.setattr(
        "hachimi_ray.store.write.encoder_record.open_checkpoint", mock.Mock(side_effect=InputError("no hub"))
    )
    with pytest.raises(InputError, match="no hub"):
        build_store(["a fox"], out=out)
    assert f"was made from {tiny_model}. Without --model" in caplog.text
