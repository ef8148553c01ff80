"""An append does work in proportion to its own rows, and gives the same store as one run over all inputs."""

import json
import random

import pytest

from hachimi_ray.batch import scratch
from hachimi_ray.batch.steps import append, tokenize
from hachimi_ray.errors import DamageError
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.store import tables
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.write.gc import collect
from tests.batch.fakes import Spelling, assert_spells, flip, numbered, shard_files
from tests.stores import build_store


def manifest(out):
    return read_manifest(Location(out))


@pytest.fixture
def tokenized(monkeypatch):
    """The number of rows in each part that is tokenized, without the empty prompt's."""
    rows, original = [], tokenize._tokenize_part

    def counting(*arguments):
        _, part = arguments[-1]
        rows.extend([part.rows] * (part.name != "empty"))
        return original(*arguments)

    monkeypatch.setattr(tokenize, "_tokenize_part", counting)
    return rows


def test_only_the_new_rows_are_tokenized_and_the_earlier_tables_stay(run, out, tiny_model, tokenized):
    old, new = numbered(40), ["a dog", "a fox number 7"]
    run(old)
    before, summary = manifest(out), run(new, append=True)
    after = manifest(out)
    assert tokenized == [40, 2]
    assert (summary.rows, summary.encoded, summary.reused, summary.duplicate) == (42, 1, 40, 1)
    assert (after.index[:-1], after.keys, [table.rows for table in after.recent_keys]) == (
        before.index,
        before.keys,
        [1],
    )
    assert_spells(out, old + new, tiny_model)
    assert run(["a dog", "a cat"]).encoded == 1  # a run without --append finds the recent keys too
    assert not manifest(out).recent_keys


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_appends_count_as_one_run_over_all_inputs_does(run, out, tmp_path, tiny_model, monkeypatch, seed):
    monkeypatch.setattr(scratch, "BUCKET_KEYS", 32)
    monkeypatch.setattr(tables, "GROUP_KEYS", 2)
    monkeypatch.setattr(tokenize, "GROUP_KEYS", 2)
    chance, stored = random.Random(seed), {"", *numbered(110)}
    run(numbered(110))
    lists, kinds = [numbered(70)], set()  # which leaves keys that are stored and not used
    run(*lists)
    for turn in range(8):
        choices = [*numbered(140), "", "fox " * 90]
        lists.append([f"turn {turn}", *chance.choices(choices, k=chance.choice([1, 3, 6]))])
        assert run(lists[-1], append=True).encoded == len(set(lists[-1]) - stored)
        stored |= set(lists[-1])
        kinds.add(bool(manifest(out).recent_keys))
        run(*lists, out=tmp_path / "whole")
        assert manifest(out).counts | {"bytes": 0} == manifest(tmp_path / "whole").counts | {"bytes": 0}
    assert kinds == {True, False}
    collect(Location(out), keep=1, delete=True)
    assert_spells(out, [prompt for each in lists for prompt in each], tiny_model)


def test_the_number_of_a_collected_shard_does_not_lead_to_a_later_one(run, out, tiny_model):
    run(old := numbered(80))
    run([*old, "a dog"])
    run(old)
    collect(Location(out), keep=1, delete=True)  # removes the dog's shard, which has the highest number
    for prompts in (["a fox number 1"], ["a cat"], ["a dog"]):
        run(prompts, append=True)
    assert_spells(out, [*old, "a fox number 1", "a cat", "a dog"], tiny_model)


def test_earlier_rows_are_encoded_again_if_their_shard_is_lost(run, out, tiny_model):
    run(old := numbered(39))
    shard_files(out)[0].unlink()
    run(["a dog"], append=True, encode=(encode := Spelling()))
    assert encode.windows > 1
    assert_spells(out, [*old, "a dog"], tiny_model)


@pytest.mark.parametrize(("first", "then"), [({"storage": "int8"}, {"storage": "fp16"}), ({}, {"precision": "fp32"})])
def test_earlier_rows_are_encoded_again_if_more_precision_is_asked_for(run, first, then):
    run(numbered(10), **first)
    assert run(["a dog"], append=True, **then).encoded == 11


@pytest.mark.parametrize("damage", [flip, lambda file: file.unlink()])
def test_a_damaged_index_stops_an_append(run, out, damage):
    run(numbered(10))
    damage(out / manifest(out).index[0].path)
    with pytest.raises(DamageError, match="--verify"):
        run(["a dog"], append=True)


def test_in_a_large_store_a_damaged_page_of_keys_is_found_when_it_is_read(run, out, monkeypatch):
    monkeypatch.setattr(append, "CHECKED_BYTES", 0)
    monkeypatch.setattr(tables, "GROUP_KEYS", 4)
    run(numbered(40))
    (table,) = manifest(out).keys
    data = (out / table.path).read_bytes()
    for each in read_table(Location(out), table).to_pylist()[1::4]:  # a key inside each row group, not its statistics
        data = data.replace(each["key"], bytes(16))
    (out / table.path).write_bytes(data)
    with pytest.raises(DamageError, match="can't be read"):
        run(numbered(1), append=True)


@pytest.mark.slow
def test_an_append_counts_what_clip_cut_of_rows_that_were_stored_without_that_count(out, family_model):
    options = {"out": out, "model": family_model("flux1"), "max_length": 96}
    build_store(["a " * 80], **options)
    file = out / "manifests/000001.json"
    data = json.loads(file.read_text())
    del data["checksum"], data["counts"]["clip_truncated"]
    data["counts"]["truncated"] = 0
    file.write_text(json.dumps(data | {"checksum": digest(data)}))
    summary = build_store(["a fox"], append=True, **options)
    assert (summary.truncated, summary.clip_truncated, summary.encoded) == (1, 1, 1)
