"""A watchdog that kills every process of an embedded Ray when its driver finishes or dies.

Ray's agents outlive a killed driver by a minute or more, and `ray.shutdown` does not know the processes of an
interrupted `ray.init`. A dead driver can't clean up, so the watchdog is a separate process that runs this file as
a script. Orphans can't be found through their parent, so it finds them by a marker variable in their environment.
"""

import contextlib
import os
import select
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator

import psutil

_MARK = "HACHIMI_RAY_INSTANCE"
_TIMEOUT_SECONDS = 10  # a process that is stuck in a device driver may never end


@contextlib.contextmanager
def watchdog() -> Iterator[dict[str, str]]:
    """Yields the environment in which to start Ray. Its processes end with the block, or with this process."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, mark, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that signals to the driver's process group don't reach it
    )
    try:
        # Without SPT_NOENV, Ray's processes overwrite their environment with their titles.
        yield {_MARK: mark, "SPT_NOENV": "1"}
    finally:
        process.communicate(b"done")


def _wait_for_driver(pid: int) -> None:
    # The pipe alone is not enough: a fork of the driver would keep it open.
    while os.getppid() == pid and not select.select([sys.stdin], [], [], 1)[0]:
        pass


def _marked(mark: str) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            environment = process.environ()
            # A process that another thread of the caller starts meanwhile also has the marker, and must be spared.
            if environment.get(_MARK) == mark and (
                "RAY_RAYLET_PID" in environment or process.name() in ("raylet", "gcs_server")
            ):
                yield process


def _kill_all(mark: str) -> None:
    """Search again after each round, since a process may have started another before it was killed."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (found := list(_marked(mark))) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


if __name__ == "__main__":
    _wait_for_driver(int(sys.argv[2]))
    _kill_all(sys.argv[1])
