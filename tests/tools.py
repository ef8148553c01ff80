"""Other projects' real code, which tests run in that project's own environment.

For the tool `kohya`, set KOHYA_DIR to its checkout and KOHYA_PYTHON to its environment's Python. Other tools' variables
are named in the same way. A test that needs a tool is skipped without them.
"""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class Tool(NamedTuple):
    folder: Path
    python: str

    def run(self, *arguments, path=(), env=None, check=True, timeout=900, **keywords):
        """Runs the tool's Python offline. It can import from the tool's folder and from the folders in `path`."""
        settings = {"PYTHONPATH": os.pathsep.join(map(str, [self.folder, *path])), "HF_HUB_OFFLINE": "1"}
        command, environment = [self.python, *map(str, arguments)], {**os.environ, **settings, **(env or {})}
        result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **keywords)
        assert not (check and result.returncode), f"{result.stdout[-2000:]}\n{result.stderr[-6000:]}"
        return result


def tool(name):
    variables = [f"{name.upper().replace('-', '_')}_{part}" for part in ("DIR", "PYTHON")]
    folder, python = map(os.environ.get, variables)
    if not (folder and python):
        pytest.skip(f"set {' and '.join(variables)} to run {name}'s own code")
    return Tool(Path(folder).absolute(), python)
