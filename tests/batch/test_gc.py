import os

import pytest

from hachimi_ray import Store
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.verify import find_damage
from hachimi_ray.store.write.gc import collect
from hachimi_ray.store.write.lock import writer_lock
from tests.batch.fakes import Spelling, assert_spells, numbered, shard_files


@pytest.mark.slow
def test_gc_lists_without_yes_and_keeps_two_versions_by_default(run, out, tiny_model, hachimi):
    for word in ("fox", "hen", "cat"):
        run(numbered(4, word))
    before = set(out.rglob("*"))
    listed = hachimi("gc", out).stdout.splitlines()
    assert set(out.rglob("*")) == before and "--yes" in listed.pop()
    assert hachimi("gc", out, "--yes").returncode == 0
    assert before - set(out.rglob("*")) == {out / path for path in listed}
    assert len(shard_files(out)) == 3
    assert_spells(out, numbered(4, "hen"), tiny_model, version=2)
    with pytest.raises(StoreError, match="no version 1"):
        Store(out, version=1)
    assert find_damage(Location(out), read_manifest(Location(out)), checksums=True) == []
    assert not run(numbered(4, "cat")).committed
    assert run(numbered(4, "fox")).encoded == 4


def test_gc_spares_an_unfinished_runs_shards_and_files_that_are_not_ours(run, out):
    def encode_then_die(work, session):
        Spelling()(work, session)
        raise KeyboardInterrupt

    run(numbered(4, "hen"))
    run(numbered(4))
    collect(Location(out), keep=1, delete=True)  # the hens' shard goes, though the table still names it
    with pytest.raises(KeyboardInterrupt):
        run(numbered(4, "hen"), encode=encode_then_die)
    theirs = [out / "notes.tmp", out / "index" / "mine.parquet", shard_files(out)[0].with_name("mine.safetensors")]
    for file in theirs:
        file.touch()
    collect(Location(out), keep=1, delete=True)
    assert all(file.exists() for file in theirs)
    assert run(numbered(4, "hen")).encoded == 0


def test_gc_removes_an_overwritten_encoders_shards(run, out, other_model):
    run(numbered(4))
    run(numbered(4), model=other_model, overwrite=True)
    collect(Location(out), keep=1, delete=True)
    assert {file.parent.name for file in shard_files(out)} == {Store(out).identity}


def test_gc_does_not_run_beside_a_writer(run, out):
    run(numbered(2))
    with writer_lock(Location(out)), pytest.raises(StoreError, match="Another run"):
        collect(Location(out), keep=1, delete=True)


@pytest.mark.slow
@pytest.mark.parametrize("shards_last", [True, False])
def test_gc_does_the_same_whatever_times_a_copy_gave_the_files(run, out, shards_last):
    run(numbered(4, "hen"))
    run(numbered(4))
    collect(Location(out), keep=1, delete=True)
    run(numbered(4, "cat"))
    run(numbered(4, "dog"))
    with pytest.raises(KeyboardInterrupt):
        run(numbered(8, "hen"), encode=Spelling(stop_at=4))
    for file in shard_files(out):
        os.utime(file, (2**32 * shards_last,) * 2)
    collect(Location(out), keep=1, delete=True)
    assert len(shard_files(out)) == 3  # of the dogs, the empty prompt and the unfinished run
    assert run(numbered(8, "hen")).reused == 4


def test_gc_spares_a_shard_that_the_first_of_two_unfinished_runs_wrote_again(run, out):
    run(numbered(4, "hen"))
    run(numbered(4))
    collect(Location(out), keep=1, delete=True)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(numbered(12, "hen"), encode=Spelling(stop_at=4))
    collect(Location(out), keep=1, delete=True)
    assert run(numbered(12, "hen")).reused == 8
