import pytest

from hachimi_ray.errors import HachimiError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.write.lock import export_lock, writer_lock


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_LEASE_SECONDS", "3")
    return Location(f"{s3}/store")


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_writer_is_refused_until_the_first_ends(request, tmp_path, remote):
    root = request.getfixturevalue("bucket") if remote else Location(tmp_path)
    with writer_lock(root) as check:
        with pytest.raises(StoreError, match="Another run"), writer_lock(root):
            pass
        check()
    with writer_lock(root) as check:
        check()
    assert root.list(recursive=True) == []


@pytest.mark.slow
def test_a_lease_keeps_writers_and_exports_apart_but_not_two_exports(bucket):
    with export_lock(bucket, "files", None), export_lock(bucket, "kohya", None):
        assert len((bucket / "leases").list()) == 2
        with pytest.raises(StoreError, match="An export"), writer_lock(bucket):
            pass
    with writer_lock(bucket), pytest.raises(StoreError, match="Another run"), export_lock(bucket, "files", None):
        pass


def test_a_dead_writers_lease_is_waited_out(bucket, caplog):
    caplog.set_level("INFO")
    dead = bucket / "leases" / "dead.lease"
    dead.write(b"never renewed")
    with writer_lock(bucket) as check:
        check()
    assert "Waiting up to 3 s" in caplog.text and not dead.exists()


def test_a_writer_that_lost_its_lease_may_not_commit(bucket):
    with writer_lock(bucket) as check:
        (bucket / "leases" / "successor.lease").write(b"took over")
        with pytest.raises(HachimiError, match="lost its lease"):
            check()
