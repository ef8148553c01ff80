import dataclasses
import functools
import json
from unittest import mock

import pytest

from hachimi_ray import Store
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import DamageError, StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.families.registry import SDXL
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest, write_manifest
from hachimi_ray.store.write.gc import collect
from tests.batch.fakes import assert_spells, edit_json, numbered, other_tokenizer, to_format_1
from tests.report.test_inspect import inspect

PROMPTS = ["a fox", "", "a hen", "a cat", "a dog"]
CHANGES = {
    "empty offset": lambda data: data["empty"].update(offset=data["empty"]["offset"] + 1),
    "empty offset past the end": lambda data: data["empty"].update(offset=9),
    "empty shard": lambda data: data["empty"].update(shard=1 - data["empty"]["shard"]),
    "empty shard unknown": lambda data: data["empty"].update(shard=7),
    "rows of an index file": lambda data: data["index"][0].update(rows=2),
    "rows of a source": lambda data: data["sources"][0].update(rows=2),
    "width": lambda data: data["encoder"]["widths"].__setitem__(0, 65),
    "pooled width": lambda data: data["encoder"].update(pooled_width=1),
    "layer": lambda data: data["encoder"]["parts"].update(layer=-3),
    "storage": lambda data: data.update(storage="fp17"),
    "format version": lambda data: data.update(format_version=7),
}


def test_a_store_keeps_its_id_through_renames_and_rebuilds_and_no_other_store_has_it(run, out, other_model, tmp_path):
    run(numbered(2))
    first = read_manifest(Location(out)).store_id
    moved = out.rename(tmp_path / "moved")
    run(numbered(3), out=moved, model=other_model, overwrite=True)
    run(numbered(2))
    assert read_manifest(Location(moved)).store_id == first != read_manifest(Location(out)).store_id


@pytest.mark.slow
@pytest.mark.parametrize("old", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_manifest_is_refused_by_every_reader_until_verify_repairs_it(run, out, tiny_model, old, change):
    run(PROMPTS[:3], PROMPTS[3:])
    if old:
        to_format_1(out)
    store_id, empty = read_manifest(Location(out)).store_id, Store(out).by_prompt("")["text_embeds"]
    edit_json(out / "manifests" / "000001.json", CHANGES[change])
    result = inspect(out, "--verify")
    assert result.exit_code == 1 and "000001.json" in result.stderr and "extract --verify" in result.stderr
    for read in (lambda: Store(out), lambda: export(out, "files", max_tokens=150)):
        with pytest.raises(DamageError, match=r"000001\.json"):
            read()
    assert run(PROMPTS[:3], PROMPTS[3:], verify=True, encode=pytest.fail).version == 2
    assert inspect(out, "--verify").exit_code == 0
    assert_spells(out, PROMPTS, tiny_model)
    assert Store(out).by_prompt("")["text_embeds"].equal(empty)
    assert read_manifest(Location(out)).store_id == store_id


@pytest.mark.parametrize(("old", "digit"), [(True, 2), (True, 3), (False, 1), (False, 3)])
def test_the_repair_of_a_changed_format_version_keeps_the_row_ids(run, out, old, digit):
    run(rows := [{"image": "a.png", "text": "a fox"}])
    if old:
        to_format_1(out)
    edit_json(out / "manifests" / "000001.json", lambda data: data.update(format_version=digit))
    run(rows, verify=True)
    assert Store(out)[0]["id"] == ("0" if old else "a.png")


def test_a_later_format_that_matches_its_checksum_is_not_taken_for_damage(run, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hachimi_ray.store.manifest.MANIFEST_FORMAT", 3)
        run(PROMPTS)
    with pytest.raises(StoreError, match="Upgrade hachimi-ray"):
        run(PROMPTS, verify=True)


def test_an_old_empty_place_that_leads_to_a_window_of_no_row_is_noticed(run, out):
    run(PROMPTS)
    run(["a bird"])
    to_format_1(out)
    edit_json(out / "manifests" / "000002.json", CHANGES["empty offset"])
    assert inspect(out, "--verify").exit_code == 1


@pytest.mark.slow
def test_an_old_store_whose_tokenizer_pads_unusually_is_checked_by_its_rows(run, out, tiny_model, tmp_path):
    other = other_tokenizer(tiny_model, tmp_path / "other")
    edit_json(other / "tokenizer_2" / "tokenizer_config.json", lambda config: config.update(pad_token="#"))
    as_it_was = functools.partial(open_checkpoint, family=SDXL)  # a new store would refuse this tokenizer
    with mock.patch("hachimi_ray.store.write.encoder_record.open_checkpoint", as_it_was):
        run(PROMPTS, tokenizer=other)
    to_format_1(out)
    assert inspect(out, "--verify").exit_code == 0
    edit_json(out / "manifests" / "000001.json", CHANGES["empty offset"])
    assert inspect(out, "--verify").exit_code == 1


def test_a_changed_version_number_does_not_send_the_next_commit_behind_the_current_one(run, out, tiny_model):
    for word in ("fox", "hen", "cat"):
        run([word])
    collect(Location(out), keep=1, delete=True)
    to_format_1(out)
    edit_json(out / "manifests" / "000003.json", lambda data: data.update(version=1))
    run(["dog"])
    assert_spells(out, ["dog"], tiny_model)


def test_a_checksum_that_is_removed_or_a_format_that_is_lowered_hides_no_change(run, out):
    run(PROMPTS)
    file = out / "manifests" / "000001.json"
    original = file.read_text()
    for change in (lambda data: data.pop("checksum"), lambda data: data.update(format_version=1)):
        file.write_text(original)
        edit_json(file, change)
        with pytest.raises(DamageError):
            Store(out)


def test_a_manifest_that_was_only_reformatted_is_sound(run, out, tiny_model):
    run(PROMPTS)
    file = out / "manifests" / "000001.json"
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True, indent=4))
    assert_spells(out, PROMPTS, tiny_model)


def commit_with(out, **fields):
    """Commit as a later release would, with fields that this one lacks in the manifest and in its records."""

    def extended(record, **more):
        later = dataclasses.make_dataclass("Later", [("later", int, 1)], bases=(type(record),), frozen=True)
        return later(**vars(record) | more)

    last = read_manifest(Location(out))
    records = {"encoder": extended(last.encoder), "sources": [*map(extended, last.sources)]}
    records["index"] = [*map(extended, last.index)]
    write_manifest(Location(out), extended(last, version=last.version + 1, **records, **fields))


def test_additions_are_ignored_unless_the_manifest_says_that_they_must_be_understood(run, out, tiny_model):
    run(PROMPTS)
    commit_with(out)
    assert_spells(out, PROMPTS, tiny_model)
    assert run(["a bird"], append=True).encoded == 1

    commit_with(out, writer_features=["kept-columns"])
    assert_spells(out, [*PROMPTS, "a bird"], tiny_model)
    for write in (lambda: run(PROMPTS, verify=True), lambda: collect(Location(out), keep=1, delete=True)):
        with pytest.raises(StoreError, match=r"kept-columns.*Upgrade hachimi-ray"):
            write()

    commit_with(out, reader_features=["holograms"])
    with pytest.raises(StoreError, match=r"holograms.*Upgrade hachimi-ray"):
        Store(out)
