import sys

import pytest
import torch

PROMPTS = ["a red fox", "two boats on a calm lake at dawn, oil painting", ""]


def relative(ours, exact):
    return ((ours.float() - exact.float()).norm() / exact.float().norm()).item()


@pytest.fixture
def simulated_fp8(monkeypatch):
    monkeypatch.setenv("HACHIMIMT_SIMULATE_FP8", "1")


@pytest.fixture
def no_bitsandbytes(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("hachimi_ray.hardware.probe.cuda_device_count", lambda: 0)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
