"""The writer dies at each step that changes the store, and no clean-up of its own runs."""

import itertools
import os
import random
import shutil

import pytest

from hachimi_ray.location import Location
from hachimi_ray.store.manifest import list_versions
from hachimi_ray.store.write.gc import collect
from tests.batch.fakes import Spelling, assert_spells, shard_files


class Died(BaseException):
    pass


def die_at(step, patch, chance):
    steps = itertools.count()

    def mortal(action):
        def act(file, *buffers, **keywords):
            number = next(steps)
            if number == step and buffers:  # part of the file got out
                data = b"".join(map(bytes, buffers))
                os.makedirs(file.parent.path, exist_ok=True)
                # Object storage has no temporary files: there, an interrupted shard can be left short.
                torn = file if "/shards/" in file.path and chance.random() < 0.5 else file._temporary()
                with open(torn.path, "wb") as stream:
                    stream.write(data[: chance.randrange(len(data) or 1)])
            if number >= step:
                raise Died
            return action(file, *buffers, **keywords)

        return act

    for name in ("write", "delete", "delete_folder"):
        patch.setattr(Location, name, mortal(getattr(Location, name)))


def crashes(action, out, chance):
    """Yields after each way of dying, with the store as it was left."""
    start = shutil.copytree(out, out.with_name("start"))
    for step in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(start, out)
        with pytest.MonkeyPatch.context() as patch:
            die_at(step, patch, chance)
            try:
                action()
            except Died:
                pass
            else:
                assert step > 3
                return
        yield


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "kind"), [(0, "first"), (1, "edit"), (2, "append"), (3, "overwrite")])
def test_after_a_crash_readers_see_a_whole_version_and_a_rerun_finishes(run, out, tiny_model, other_model, seed, kind):
    chance = random.Random(seed)
    before, given = ([f"fox {chance.randrange(12)}" for _ in range(8)] for _ in range(2))
    after = before + given if kind == "append" else given
    options = {"append": {"append": True}, "overwrite": {"overwrite": True, "model": other_model}}.get(kind, {})
    out.mkdir() if kind == "first" else run(before)
    done = len(list_versions(Location(out))) + 1
    needed = len({*given, ""} - ({*before, ""} if kind in ("edit", "append") else set()))
    encode = Spelling(shard_windows=2)
    for _ in crashes(lambda: run(given, encode=encode, **options), out, chance):
        if versions := list_versions(Location(out)):
            assert_spells(out, after if versions[-1] == done else before, tiny_model)
        assert run(given, encode=encode, **options).version == done
        assert_spells(out, after, tiny_model)
        assert encode.windows == needed  # over both runs: no finished shard was encoded again
        encode.windows = 0


def test_an_interrupted_collection_harms_nothing_and_can_be_finished(run, out, tiny_model):
    for word in ("fox", "hen", "cat"):
        run([f"{word} {number}" for number in range(5)])
    for _ in crashes(lambda: collect(Location(out), keep=1, delete=True), out, random.Random(0)):
        assert_spells(out, [f"cat {number}" for number in range(5)], tiny_model)
        collect(Location(out), keep=1, delete=True)
        assert len(shard_files(out)) == 3  # two of cats, and the empty prompt's
