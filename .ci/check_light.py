"""Checks that the light wheel is complete, and needs only its own dependencies, Python 3.10 and what Windows has.

Usage: python -I .ci/check_light.py WHEEL. That Python needs mypy and the wheel's dependencies, and may have others.
"""

import builtins
import importlib
import importlib.metadata
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "tests" / "compatibility"
LAUNCHER = ["hachimi_ray.integrations.kohya.__main__", "hachimi_ray.integrations.kohya.hooks"]
NOT_EVERYWHERE = {"fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tomllib", "tty"}


def dependencies(folder: str) -> set[str]:
    [distribution] = importlib.metadata.distributions(path=[folder])
    return {re.match(r"[\w-]+", requirement)[0] for requirement in distribution.requires}


def allow_only(allowed: set[str]) -> None:
    """Makes any other import by hachimi's own modules fail. Its dependencies may import what they like."""
    original = builtins.__import__

    def guarded(name, globals=None, *rest, **keywords):
        importer = (globals or {}).get("__name__", "")
        assert not importer.startswith("hachimi_ray") or name.split(".")[0] in allowed, f"{importer} imports {name}"
        return original(name, globals, *rest, **keywords)

    builtins.__import__ = guarded


def use(folder: str) -> list[str]:
    """Uses the unpacked wheel as a trainer would, and returns the files that this imported."""
    sys.path.insert(0, folder)
    allow_only({"hachimi_ray", *dependencies(folder), *sys.stdlib_module_names} - NOT_EVERYWHERE)

    import hachimi_ray

    for name in ("store-v1", "store-v2"):
        store = hachimi_ray.Store(FIXTURES / name)
        assert len(store.collate(list(store.stream()))["text_embeds"]) == len(store)
        assert store.pipeline_kwargs(0)
    hachimi_ray.Client().close()
    for name in LAUNCHER:
        importlib.import_module(name)
    try:
        from hachimi_ray import Encoder  # noqa: F401
    except ImportError as error:
        assert "hachimi-ray-light" in str(error), error
    else:
        raise AssertionError("The light wheel has an Encoder.")

    files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "hachimi_ray"]
    assert all(Path(file).is_relative_to(folder) for file in files), "Another copy of hachimi_ray was imported."
    return files


def type_errors(files: list[str], folder: str, version: str, platform: str) -> set[str]:
    """Other packages are left unread, which makes this fast but causes a few errors on every version and platform."""
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=skip", "--no-error-summary"]
    command = [sys.executable, "-m", "mypy", f"--python-version={version}", f"--platform={platform}", *flags, *files]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode in (0, 1) and not result.stderr, result.stdout + result.stderr
    return set(result.stdout.splitlines())


def main(wheel: str, folder: str) -> None:
    zipfile.ZipFile(wheel).extractall(folder)
    files = use(folder)
    # mypy knows what the standard library has in each version and on each platform, also for lines that did not run.
    if errors := type_errors(files, folder, "3.10", "win32") - type_errors(files, folder, "3.11", "linux"):
        sys.exit("\n".join(["This needs Python 3.11 or Unix:", *sorted(errors)]))
    print(f"The light wheel reads stores, and the {len(files)} modules that it imports fit Python 3.10 and Windows.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
