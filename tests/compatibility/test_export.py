"""What the first release exported from store-v1, which then had another path. It is never written again."""

import shutil

from hachimi_ray.exports.export import export
from tests.batch.fakes import Spelling
from tests.compatibility.test_store import FIRST, HERE, OPTIONS, STORE
from tests.stores import build_store


def test_they_are_recognised_written_again_once_and_removed_with_their_rows(tmp_path):
    store, out = shutil.copytree(STORE, tmp_path / "store"), shutil.copytree(HERE / "export-v1", tmp_path / "out")
    build_store(FIRST, out=store, encode=Spelling(), **OPTIONS)
    outcome, _ = export(store, "files", out)
    assert (outcome.written, outcome.removed) == (3, 1)
    assert sorted(file.stem for file in out.iterdir()) == ["0", "1", "2"]
    assert export(store, "files", out)[0].unchanged == 3
