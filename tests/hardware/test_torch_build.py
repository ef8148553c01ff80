import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs Linux and make")


def nvidia_smi(cuda, capabilities):
    return f"""case "$1" in
    --query-gpu=name) echo Some GPU;;
    --query-gpu=compute_cap) printf '%s\\n' {capabilities};;
    *) echo '| NVIDIA-SMI 0    Driver Version: 0    CUDA Version: {cuda} |';;
    esac"""


def planned(tmp_path, *settings):
    """The last command that `make setup` would try for installing torch, and its message. -S hides all packages."""
    command = ["make", "--dry-run", "setup", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable} -S", *settings]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return re.findall(r"torch==[\d.]+(\S*(?: --index-url \S+)?)", done.stdout)[-1], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "build", "reason"),
    [
        (nvidia_smi("13.0", "9.0"), None, "up to CUDA 13.0"),
        (nvidia_smi("13.2", "7.5 12.0"), None, "up to CUDA 13.2"),
        (nvidia_smi("13.0", "8.6 7.0"), "cu126", "before Turing"),
        (nvidia_smi("12.2", "8.9"), "cu126", "up to CUDA 12.2"),
        (nvidia_smi("12.8", "[N/A]"), "cu126", "up to CUDA 12.8"),
        (nvidia_smi("12.8", "12.0"), "cu129", "up to CUDA 12.8"),
        (nvidia_smi("11.4", "7.5"), "cpu", "update the driver"),
        (nvidia_smi("N/A", "9.0"), None, "needs driver 580"),
        ("echo No devices were found; exit 6", "cpu", "No NVIDIA GPU"),
    ],
    ids=lambda value: "" if "echo" in str(value) else None,
)
def test_make_setup_takes_the_torch_that_the_driver_can_run(fake_nvidia_smi, tmp_path, script, build, reason):
    fake_nvidia_smi(script)
    install, said = planned(tmp_path)
    assert install == (f"+{build} --index-url https://download.pytorch.org/whl/{build}" if build else "")
    assert said.count(reason) == 1


def test_the_user_can_name_the_build(tmp_path):
    assert planned(tmp_path, "TORCH_BUILD=cu132")[0].startswith("+cu132 ")
