import json
import logging
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from hachimi_ray.cli import main


class Outcome(NamedTuple):
    summary: dict
    messages: str

    @property
    def counts(self):
        """The windows that were encoded, and the files that were written and removed."""
        return self.summary["encoded"], *(self.summary["exports"][0][name] for name in ("written", "removed"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("hachimi_ray")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture
def run(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def run(line, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line)[1:])
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def cache(run):
    def cache(arguments):
        printed = run(f"hachimi cache {arguments} --precision fp32 --json")
        return Outcome(json.loads(printed.out), printed.err)

    return cache


@pytest.fixture
def refusal(run):
    """The message with which `hachimi cache` stops, having changed nothing."""

    def refusal(arguments):
        before = contents()
        message = run(f"hachimi cache {arguments}", status=2).err
        assert contents() == before
        return message

    return refusal


def contents(folder=".", pattern="*"):
    return {file: file.read_bytes() for file in Path(folder).rglob(pattern) if file.is_file()}


def captioned(captions, extension=".txt"):
    for name, caption in captions.items():
        (image := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(b"pixels")
        image.with_suffix(extension).write_text(caption)


def toml(**values):
    lines = (f"{name} = {json.dumps(value, default=str)}\n" for name, value in values.items() if value is not None)
    return "".join(lines)
