import dataclasses
import json

import pytest

from hachimi_ray.cli.hardware import command
from hachimi_ray.hardware import HardwareProfile, detect_hardware_profile, probe


@pytest.fixture(autouse=True)
def twenty_cores(monkeypatch, fake_torch):
    monkeypatch.setattr(probe, "available_cpus", lambda: 20)
    fake_torch(cuda=None)


def test_a_cpu_machine_gets_a_frozen_profile_with_a_one_line_summary():
    profile = detect_hardware_profile()
    assert profile == HardwareProfile(20, False, None, None, 20, 16, 16)
    assert profile.summary == "20 CPU cores, no GPU: batch size 20, 16 threads, 16 tokenize workers"
    with pytest.raises(dataclasses.FrozenInstanceError):
        profile.batch_size = 8


def test_an_actor_is_profiled_for_its_share(fake_torch):
    fake_torch(("NVIDIA L4", 24, 89))
    assert detect_hardware_profile() == HardwareProfile(20, True, "NVIDIA L4", 24, 96, 12, 16)
    quarter = detect_hardware_profile(cpus=5, gpu_share=0.25)
    assert quarter == HardwareProfile(5, True, "NVIDIA L4", 6, 48, 5, 5)
    assert "NVIDIA L4 (6.0 GiB)" in quarter.summary
    assert detect_hardware_profile(gpu_share=0).has_cuda is False


def test_a_share_is_never_more_than_the_machine():
    assert detect_hardware_profile(cpus=64).cpu_logical == 20
    with pytest.raises(ValueError, match="fraction of one GPU"):
        detect_hardware_profile(gpu_share=2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("7", (7, 7, 7)), (" 9.0", (9, 9, 9)), ("-3", (4, 1, 1)), ("999", (128, 16, 16))],
)
def test_overrides_are_clamped(monkeypatch, value, expected):
    for name in ("BATCH_SIZE", "THREADS", "TOKENIZE_WORKERS"):
        monkeypatch.setenv(f"HACHIMIMT_{name}", value)
    profile = detect_hardware_profile()
    assert (profile.batch_size, profile.ct2_threads, profile.tokenize_workers) == expected


@pytest.mark.parametrize("value", ["many", "nan", "inf"])
def test_an_override_that_is_no_number_is_ignored_with_a_warning(monkeypatch, caplog, value):
    monkeypatch.setenv("HACHIMIMT_BATCH_SIZE", value)
    assert detect_hardware_profile().batch_size == 20
    assert f"Ignoring HACHIMIMT_BATCH_SIZE='{value}'" in caplog.text


def test_the_command_says_when_gpus_stay_idle(fake_torch, capsys):
    fake_torch(("NVIDIA L4", 24, 89), ("NVIDIA L4", 24, 89))
    command()
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == detect_hardware_profile().summary
    assert "GPUs chosen: 0 (1 of 2)" in out
    assert "HACHIMIMT_AUTO_ALL_GPUS=1" in err


def test_the_command_prints_json_with_overrides_applied(monkeypatch, hachimi):
    monkeypatch.setenv("HACHIMIMT_BATCH_SIZE", "12")
    report = json.loads(hachimi("hardware", "--json").stdout)
    assert report["batch_size"] == 12
    assert {field.name for field in dataclasses.fields(HardwareProfile)} <= set(report)
