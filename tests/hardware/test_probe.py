import os
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from hachimi_ray.hardware import cgroup, nvidia, probe

ONE_T4 = """case "$1" in
--query-gpu=name) echo "Tesla T4";;
*) echo "| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: 12.4 |";;
esac"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity needs Linux")


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@linux_only
def test_cores_respect_affinity():
    code = (
        "import os; from hachimi_ray.hardware import detect_hardware_profile as detect\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "print(detect(gpu_share=0).cpu_logical)"
    )
    assert python(code) == "1"


@linux_only
@pytest.mark.parametrize(("quota", "cores"), [(None, 8), (0.5, 1), (2.5, 2), (64, 8)])
def test_cores_respect_a_container_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(cgroup, "cpu_limit", lambda: quota)
    assert probe.available_cpus() == cores


@pytest.mark.parametrize(("headroom", "free"), [(None, 4096), (1000, 1000), (2**63, 4096)])
def test_memory_respects_a_container_limit(monkeypatch, headroom, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4096))
    monkeypatch.setattr(cgroup, "memory_headroom", lambda: headroom)
    assert probe.available_memory() == free


@pytest.mark.parametrize(
    ("flags", "native"),
    [("avx2 f16c", False), ("avx512f avx512_bf16", True), ("amx_bf16", True), ("sve bf16", True)],
)
def test_bf16_is_native_only_with_its_instructions(monkeypatch, tmp_path, flags, native):
    (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    monkeypatch.setattr(probe, "CPUINFO", tmp_path / "cpuinfo")
    assert probe.native_bf16() is native


def test_a_machine_without_a_driver_is_profiled_without_torch():
    code = (
        "import sys; from hachimi_ray.hardware import detect_hardware_profile, nvidia\n"
        "nvidia.driver_installed = lambda: False\n"
        "print(detect_hardware_profile().has_cuda, 'torch' in sys.modules)"
    )
    assert python(code) == "False False"


@pytest.mark.parametrize(
    ("gpus", "cuda", "visible", "cause"),
    [
        ([], None, None, "CPU-only build.*CUDA 12.4 or older"),
        ([], "13.0", None, "built for CUDA 13.0.*up to CUDA 12.4. Update the NVIDIA driver"),
        ([], "12.8", "", "CUDA_VISIBLE_DEVICES=''"),
        ([], "12.8", None, "cannot start CUDA"),
        ([("Tesla P100", 16, 60)], "12.8", None, "no kernels for the Tesla P100"),
    ],
)
def test_an_unusable_gpu_is_explained(monkeypatch, fake_torch, fake_nvidia_smi, gpus, cuda, visible, cause):
    fake_torch(*gpus, cuda=cuda)
    fake_nvidia_smi(ONE_T4)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert probe.cuda_device_count() == 0
    assert re.search(f"Tesla T4.*{cause}", probe.unusable_gpu_advice())


def test_a_usable_gpu_needs_no_advice(fake_torch, fake_nvidia_smi):
    fake_torch(("Tesla T4", 16, 75), cuda="12.8")
    fake_nvidia_smi(ONE_T4)
    assert probe.unusable_gpu_advice() is None


@pytest.mark.parametrize("script", ["echo No devices were found; exit 6", "exec sleep 600"])
def test_a_failing_or_hanging_nvidia_smi_means_no_gpu(monkeypatch, fake_nvidia_smi, script):
    fake_nvidia_smi(script)
    monkeypatch.setattr(nvidia, "TIMEOUT_S", 0.2)
    assert nvidia.physical_gpu() is None
