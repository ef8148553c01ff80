"""`pytest --fast`, which `make test-fast` runs: every test that is quick and needs neither Ray nor a download.

In a full run, this plugin makes child processes start faster instead.
"""

import importlib
import os
import re
from pathlib import Path

import pytest

MARKERS = {
    "ray": "starts or imports Ray",
    "download": "downloads a model",
    "slow": "takes more than about a second of CPU time over all its parameters",
}
SLOW_FIXTURES = {"s3_server", "run_job"}
STARTUP = Path(__file__).with_name("startup")
GUARD = Path(__file__).with_name("guard")

_MARKED_FILE = re.compile(rf"^pytestmark = .*\bmark\.({'|'.join(MARKERS)})\b", re.MULTILINE)
_VIOLATIONS = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help=f"leave out the tests marked {', '.join(MARKERS)}")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}, so --fast leaves it out")


def pytest_ignore_collect(collection_path, config):
    # Importing these files only to deselect their tests would load Ray or diffusers in every worker.
    if config.option.fast and collection_path.match("test_*.py") and _MARKED_FILE.search(collection_path.read_text()):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.option.fast:
        config.hook.pytest_deselected(items=[item for item in items if not _is_fast(item)])
        items[:] = filter(_is_fast, items)


def _is_fast(item):
    return SLOW_FIXTURES.isdisjoint(item.fixturenames) and not any(map(item.get_closest_marker, MARKERS))


@pytest.fixture(scope="session", autouse=True)
def _guard(pytestconfig, tmp_path_factory):
    if pytestconfig.option.fast:
        log = pytestconfig.stash[_VIOLATIONS] = tmp_path_factory.mktemp("fast") / "violations"
        os.environ["FAST_TESTS_VIOLATIONS"] = str(log)
        # A proxy on loopback would hide a download from the guard.
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        importlib.import_module("tests.fast.guard.sitecustomize")


@pytest.fixture(scope="session", autouse=True)
def _sitecustomize_of_children(pytestconfig):
    folder = GUARD if pytestconfig.option.fast else STARTUP
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    log = item.config.stash.get(_VIOLATIONS, None)
    if log and log.exists():
        report.outcome, report.longrepr = "failed", log.read_text().splitlines()[0]
        log.unlink()
    return report
