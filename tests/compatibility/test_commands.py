"""A store whose last run and export are recorded in `commands/`. It is never written again.

It was made with `extract images 'day*.txt' --prefix ohwx --max-windows 2 --storage int8 --backend torch`, and exported
with `--format parquet --max-tokens 150`. The caption file had two lines, of which that release read the first.
"""

import json
import shutil
from pathlib import Path

import pytest

from hachimi_ray import Store
from hachimi_ray.cli import main
from hachimi_ray.hashing import digest
from tests.batch.fakes import captioned, write_lines
from tests.batch.shell import prompts
from tests.lifecycle import exported

HERE = Path(__file__).parent
AGAIN = "extract images day*.txt --out store --model model --prefix ohwx --max-windows 2 --storage int8 --backend torch"


def hachimi(line):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(line.split())


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The store and its inputs. Only the folder that they were made in is replaced in its records."""
    store = shutil.copytree(HERE / "commands-v1/store", tmp_path / "store")
    for file in (*store.glob("manifests/*"), *store.glob("commands/*")):
        fields = json.loads(file.read_text().replace("/tmp/hachimi-fixture", str(tmp_path)))
        del fields["checksum"]
        file.write_text(json.dumps(fields | {"checksum": digest(fields)}))
    (tmp_path / "model").symlink_to(HERE / "quantized-v1/int8")
    captioned(tmp_path / "images", {"a": "a red fox\nsecond line\n"})
    write_lines(tmp_path / "day1.txt", ["a red fox"])
    monkeypatch.chdir(tmp_path)
    return store


@pytest.mark.slow
@pytest.mark.parametrize("line", ["update store", AGAIN, f"{AGAIN} --append"])
def test_its_patterns_options_and_export_are_kept_by_later_runs(store, tmp_path, line):
    hachimi(line.removesuffix(" --append"))
    assert Store(store).version == 1
    for day in (2, 3):
        write_lines(tmp_path / f"day{day}.txt", [f"day {day}"])
        hachimi(line)
    assert prompts(store) == ["ohwx a red fox", "ohwx a red fox", "ohwx day 2", "ohwx day 3"]
    assert [len(text) for _, text in exported.parquet(store / "exports/parquet")] == [154] * 4


def test_a_damaged_record_is_never_followed(store, capsys):
    file = store / "commands/extract.json"
    file.write_text(file.read_text().replace("ohwx", "ohwy"))
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["update", "store"])
    assert "no record" in capsys.readouterr().err and prompts(store) == ["ohwx a red fox"] * 2
