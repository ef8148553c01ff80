import logging

import pytest

from tests.prompts.reading import save


@pytest.fixture
def file(tmp_path):
    """Writes a file by name and content, and gives its path."""
    return lambda name, content="": save(tmp_path / name, content)


@pytest.fixture
def folder(file, tmp_path):
    """Writes files by name and content into a folder, and gives its path."""

    def make(files):
        for name, content in files.items():
            file(f"set [v2]/{name}", content)
        return tmp_path / "set [v2]"

    return make


@pytest.fixture(
    params=[str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.replace("\n", "\r")],
    ids=["lf", "bom-crlf", "cr"],
)
def saved(request):
    """Gives a text as an editor on one system or another would save it."""
    return request.param


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hachimi_ray"), "propagate", True)
    caplog.set_level(logging.INFO, "hachimi_ray")
    return caplog
