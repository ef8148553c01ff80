import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")]


def run(check, model, **environment):
    command = [sys.executable, "-m", "tests.encoder.interpreted_kernels", check, str(model)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_kernels_agree_with_torch_in_tritons_interpreter(tiny_model):
    run("interpret", tiny_model, TRITON_INTERPRET="1")


def test_the_kernels_compile_for_turing_ampere_and_hopper(tiny_model, tmp_path):
    run("compile", tiny_model, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
