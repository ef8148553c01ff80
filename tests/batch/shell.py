"""The `hachimi` command, run in this process with the encoder that spells its input."""

import re
import shlex

import pytest

from hachimi_ray import Store
from hachimi_ray.cli import main


class Shell:
    """`extract` and `export` run in `top`, where `model` is the model and `store` the store. Others run elsewhere."""

    def __init__(self, top, monkeypatch, capsys):
        self.top, self.monkeypatch, self.capsys = top, monkeypatch, capsys

    def __call__(self, line, status=0):
        """Returns what the command printed."""
        command, *arguments = shlex.split(line.replace("STORE", shlex.quote(str(self.top / "store"))))
        if command == "extract":
            arguments = ["--out", "store", "--model", "model", *arguments]
        return self._run([command, *arguments], status, self.top / "elsewhere" if command == "update" else self.top)

    def follow(self, printed, number=0, replacing=("", "")):
        """Runs one of the commands that a message has printed, exactly as it stands."""
        words = shlex.split(re.findall(r"`(hachimi [^`]+)`", printed)[number].replace(*replacing))
        commands = [each.split("\0")[1:] for each in "\0".join(words).split("\0&&\0")]
        return "".join(self._run(arguments, 0, self.top / "elsewhere") for arguments in commands)

    def _run(self, arguments, status, folder):
        self.monkeypatch.chdir(folder)
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        self.stdout, stderr = self.capsys.readouterr()
        assert exit.value.code == status, self.stdout + stderr
        return self.stdout + stderr


def prompts(store):
    return [item["prompt"] for item in Store(store)]
