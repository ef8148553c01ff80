import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

# The events are raised by hand, so nothing is started or contacted even if the guard is broken.
TESTS = """
import subprocess, sys, pytest

def test_quick():
    sys.audit("socket.getaddrinfo", "127.0.0.1", 80, 0, 0, 0)

@pytest.mark.ray
def test_marked():
    assert False

def test_ray_in_a_child_whose_status_is_ignored():
    code = "import sys; sys.audit('subprocess.Popen', '/ray/gcs_server', [], None, None)"
    subprocess.run([sys.executable, "-c", code])

def test_download_that_becomes_a_skip():
    try:
        sys.audit("socket.getaddrinfo", "hub.invalid", 443, 0, 0, 0)
    except Exception:
        pytest.skip("offline")
"""


@pytest.mark.slow
def test_the_fast_run_leaves_out_marked_tests_and_fails_unmarked_ones_that_start_ray_or_download(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_marked.py").write_text("import no_such_module, pytest\npytestmark = pytest.mark.slow\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.fast.plugin", "--fast"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed, 1 deselected in" in output
    assert "starts Ray. Mark it" in output and "connects to hub.invalid. Mark it" in output
