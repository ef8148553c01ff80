import os
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HACHIMIMT_", "KAGGLE_", "COLAB_")) and name != "HACHIMIMT_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def fake_torch(monkeypatch):
    """Stands in for a build of torch, and for the GPUs it sees as (name, GiB, capability)."""

    def install(*gpus, cuda="13.0"):
        devices = [
            SimpleNamespace(name=name, total_memory=gib * 2**30, major=sm // 10, minor=sm % 10)
            for name, gib, sm in gpus
        ]
        torch = SimpleNamespace(
            __version__="2.13.0",
            version=SimpleNamespace(cuda=cuda),
            cuda=SimpleNamespace(
                is_available=lambda: bool(devices),
                device_count=lambda: len(devices),
                get_device_properties=devices.__getitem__,
                get_arch_list=lambda: ["sm_75", "sm_90", "sm_120", "compute_120"],
            ),
        )
        monkeypatch.setitem(sys.modules, "torch", torch)

    return install


@pytest.fixture
def fake_nvidia_smi(tmp_path, monkeypatch):
    """Puts a shell script first on PATH under the name nvidia-smi."""

    def install(script):
        path = tmp_path / "nvidia-smi"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install
