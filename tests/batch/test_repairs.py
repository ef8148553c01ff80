"""Advice is tested by following it: whatever is damaged, the repair that the message names works."""

import os
import re

import pytest

from hachimi_ray import Store
from hachimi_ray.errors import DamageError, HachimiError
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.report.summary import skipped_records
from hachimi_ray.store.manifest import list_versions, read_manifest
from hachimi_ray.store.write.gc import collect
from tests.batch.fakes import Spelling, assert_spells, flip, numbered, shard_files, write_lines
from tests.report.test_inspect import inspect

HARMS = {"cut": lambda file: os.truncate(file, file.stat().st_size // 2), "removed": os.unlink, "flipped": flip}


def file_of(out, kind, version=None):
    manifest = read_manifest(Location(out), version)
    if kind == "shard":
        return max(shard_files(out), key=lambda file: file.stat().st_size)
    if kind == "manifest":
        return out / "manifests" / f"{manifest.version:06d}.json"
    return out / (manifest.shards if kind == "shards" else getattr(manifest, kind)[0]).path


def failure(action):
    try:
        action()
    except HachimiError as error:
        return str(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("append", [True, False])
@pytest.mark.parametrize(
    ("kind", "harm"),
    [
        (kind, harm)
        for kind in ("index", "keys", "shards", "skipped", "shard", "manifest")
        for harm in HARMS
        if (kind, harm) != ("manifest", "removed")  # which leaves the version before it, whole
    ],
)
def test_the_repair_that_every_command_names_works(run, out, tiny_model, tmp_path, kind, harm, append):
    first = write_lines(tmp_path / "a.jsonl", [*(f'{{"text": "{text}"}}' for text in numbered(4)), "{oops"])
    second = write_lines(tmp_path / "b.txt", ["a hen"])
    run(first, on_error="skip")
    run(second, append=True, on_error="skip")
    HARMS[harm](file_of(out, kind))
    readers = [lambda: list(Store(out)), lambda: export(out, "files")]
    advice = [inspect(out, "--verify").stderr, failure(lambda: collect(Location(out), keep=1, delete=False))]
    advice += map(failure, readers)
    assert advice[0] and all("`hachimi extract --verify`" in message for message in advice if message)

    if append and "without --append" not in advice[0]:
        run(second, append=True, verify=True, on_error="skip")
    else:
        run(first, second, verify=True, on_error="skip")
    assert inspect(out, "--verify").exit_code == 0
    assert [*map(failure, readers)] == [None, None]
    assert_spells(out, [*numbered(4), "a hen"], tiny_model)
    assert len(skipped_records(Location(out), read_manifest(Location(out)), 9)) == 1
    if message := failure(lambda: collect(Location(out), keep=9, delete=True)):
        collect(Location(out), keep=int(re.search(r"--keep (\d+)", message)[1]), delete=True)


def test_a_cut_index_is_rebuilt_with_each_inputs_own_options_and_in_its_place(run, out, tiny_model, tmp_path):
    run(write_lines(tmp_path / "a.txt", ["fox"]), prefix="red ")
    run(["a hen"], append=True)
    HARMS["cut"](file_of(out, "index"))
    with pytest.raises(DamageError, match="--verify"):
        run(["a cat"], append=True)
    assert run(["a cat"], append=True, verify=True).encoded == 1
    assert_spells(out, ["red fox", "a hen", "a cat"], tiny_model)


def test_rows_that_cannot_be_read_again_are_named_with_two_repairs_that_work(run, out, tiny_model, tmp_path):
    file = write_lines(tmp_path / "a.txt", ["a fox"])
    for repair in ([file.with_name("moved.txt")], None):
        run(write_lines(file, ["a fox"]))
        file.rename(tmp_path / "moved.txt")
        HARMS["cut"](file_of(out, "index"))
        with pytest.raises(DamageError, match=r"a\.txt.*Name it among the inputs.*without --append"):
            run(["a hen"], append=True, verify=True)
        run(*repair or [["a fox"]], ["a hen"], append=bool(repair), verify=True)
        assert_spells(out, ["a fox", "a hen"], tiny_model)


def test_append_does_not_fall_back_to_the_rows_before_a_damaged_manifest(run, out):
    run(["a fox"])
    run(["a hen"], append=True)
    HARMS["cut"](file_of(out, "manifest"))
    with pytest.raises(DamageError, match="without --append"):
        run(["a cat"], append=True, verify=True)


@pytest.mark.parametrize("kind", ["shards", "manifest"])
def test_gc_names_the_keep_that_drops_a_damaged_earlier_version(run, out, tiny_model, other_model, kind):
    run(numbered(4, "hen"), model=other_model)
    run(numbered(4, "cat"), overwrite=True)
    run(numbered(4))
    HARMS["cut"](file_of(out, kind, version=1))
    with pytest.raises(DamageError, match=r"Version 1 .* `hachimi gc --keep 2 "):
        collect(Location(out), keep=3, delete=True)
    collect(Location(out), keep=2, delete=True)
    assert list_versions(Location(out)) == [2, 3]
    assert_spells(out, numbered(4, "cat"), tiny_model, version=2)
    assert kind == "manifest" or len(shard_files(out)) == 3


@pytest.mark.parametrize("kind", ["index", "shards", "manifest", "shard"])
def test_a_damaged_earlier_version_is_not_promised_a_repair(run, out, kind):
    run(numbered(4, "hen"))
    file = file_of(out, kind)
    run(numbered(2))
    HARMS["cut"](file)
    message = failure(lambda: list(Store(out, version=1)))
    assert "earlier version" in message and "--verify" not in message


@pytest.mark.slow
def test_a_damaged_calibration_is_repaired_as_inspect_says(run, out):
    options = {"quantize": "int8", "backend": "torch"}
    run(numbered(2), **options)
    for file in out.glob("encoders/*"):
        HARMS["cut"](file)
    assert "--overwrite" in inspect(out, "--verify").stderr
    run(numbered(2), verify=True, overwrite=True, **options)
    assert inspect(out, "--verify").exit_code == 0


@pytest.mark.parametrize("change", [(b'version":"1"', b'version":"9"'), (b'"keys"', b'"kexs"'), (b"fp16", b"fp17")])
def test_an_unfinished_runs_shard_with_a_damaged_header_is_passed_over(run, out, change):
    with pytest.raises(KeyboardInterrupt):
        run(numbered(8), encode=Spelling(stop_at=4))
    (file,) = shard_files(out)
    file.write_bytes(file.read_bytes().replace(*change))
    assert run(numbered(8), encode=Spelling(3)).encoded == 8
