import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(scope="session")
def run_job(tmp_path_factory):
    """Runs a script of jobs/ on an interpreter that has the dependencies but not the package."""
    folder = tmp_path_factory.mktemp("uninstalled")
    venv.create(folder, symlinks=True)
    site = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    # The editable install is a .pth file, and those in a folder that is only on the path are not read.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(script, *arguments, cwd):
        command = [folder / "bin" / "python", JOBS / script, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)

    return run
