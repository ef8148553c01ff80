from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.batch.fakes import numbered


def test_a_store_keeps_its_id_through_renames_and_rebuilds_and_no_other_store_has_it(run, out, other_model, tmp_path):
    run(numbered(2))
    first = read_manifest(Location(out)).store_id
    moved = out.rename(tmp_path / "moved")
    run(numbered(3), out=moved, model=other_model, overwrite=True)
    run(numbered(2))
    assert read_manifest(Location(moved)).store_id == first != read_manifest(Location(out)).store_id
