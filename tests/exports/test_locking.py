"""Exports that overlap a run, or each other."""

import builtins

import pytest

from hachimi_ray.errors import StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.store.write.lock import writer_lock
from hachimi_ray.workers import in_threads
from tests.exports.test_kohya import assert_cache, caches


def meanwhile(action):
    """Workers that run `action` once, when the export has been planned and nothing has been written."""
    pending = [action]

    def workers(*arguments, **keywords):
        while pending:
            pending.pop()()
        return in_threads(*arguments, **keywords)

    return workers


@pytest.fixture
def unlockable(monkeypatch):
    """No export can create its lock, as in a store that is mounted read-only. Permissions would not stop root."""

    def refuse(path, *arguments):
        if arguments == ("a",) and not path.endswith(".hachimi-lock"):
            raise OSError(30, "Read-only file system")
        return builtins.open(path, *arguments)

    monkeypatch.setattr("hachimi_ray.store.write.lock.open", refuse, raising=False)


def test_a_run_is_refused_while_an_export_writes(images, extracted, tiny_model):
    store = extracted(folder := images({"a.png": "a fox"}))

    def run():
        with pytest.raises(StoreError, match="An export is reading"):
            extracted(folder, prefix="ohwx ")

    export(store, "kohya", workers=meanwhile(run))
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "a fox")
    assert not list(store.glob(".hachimi-lock*"))


def test_only_the_run_that_holds_the_lock_may_export(images, extracted):
    store = extracted(folder := images({"a.png": "a fox"}))
    with writer_lock(Location(store)) as check_lock:
        with pytest.raises(StoreError, match="Another run is writing"):
            export(store, "kohya")
        assert not caches(folder)
        assert export(store, "kohya", check_lock=check_lock)[0].written == 1


def test_exports_may_overlap_unless_they_write_the_same_files(extracted):
    store = extracted(["a fox"])

    def others():
        assert export(store, "parquet")[0].written == 1
        with pytest.raises(StoreError, match="An export is reading"):
            export(store, "files", max_tokens=150)

    assert export(store, "files", workers=meanwhile(others))[0].written == 1


def test_an_export_of_a_read_only_store_fails_only_if_a_run_overtakes_it(images, extracted, tiny_model, unlockable):
    store = extracted(folder := images({"a.png": "a fox"}))
    with pytest.raises(StoreError, match="may be outdated"):
        export(store, "kohya", workers=meanwhile(lambda: extracted(images({"a.png": "a wolf"}))))
    export(store, "kohya")
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "a wolf")
