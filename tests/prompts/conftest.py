import logging

import pytest

from tests.prompts.reading import save


@pytest.fixture
def file(tmp_path):
    """Writes a file by name and content, and gives its path."""
    return lambda name, content="": save(tmp_path / name, content)


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hachimi_ray"), "propagate", True)
    caplog.set_level(logging.INFO, "hachimi_ray")
    return caplog
