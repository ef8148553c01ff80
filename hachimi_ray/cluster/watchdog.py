"""A watchdog that ends every process of an embedded Ray when its driver is done or dead.

Ray's agents outlive a killed driver by a minute or more, and `ray.shutdown` knows nothing of the processes of a
`ray.init` that was interrupted. A dead driver cannot clean up, so the watchdog is a process of its own: this file,
run as a script. Orphans have no parent to be found by, so it finds them by a mark in their environment.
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
_PATIENCE_SECONDS = 10  # a process that is stuck in a device driver may never end


@contextlib.contextmanager
def reaper() -> Iterator[dict[str, str]]:
    """Yields the environment in which to start Ray. Its processes end with the block, or with this process."""
    mark = uuid.uuid4().hex
    watchdog = subprocess.Popen(
        [sys.executable, "-P", __file__, mark, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of the signals that end the driver's process group
    )
    try:
        # Without SPT_NOENV, Ray's processes overwrite their environment with their titles.
        yield {_MARK: mark, "SPT_NOENV": "1"}
    finally:
        watchdog.communicate(b"done")


def _wait_for_driver(pid: int) -> None:
    # The pipe alone is not enough: a fork of the driver would keep it open.
    while os.getppid() == pid and not select.select([sys.stdin], [], [], 1)[0]:
        pass


def _marked(mark: str) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            environment = process.environ()
            # What another thread of the caller's program starts meanwhile inherits the mark too, and must be spared.
            if environment.get(_MARK) == mark and (
                "RAY_RAYLET_PID" in environment or process.name() in ("raylet", "gcs_server")
            ):
                yield process


def _reap(mark: str) -> None:
    """Looks again after each round, since a process may have started another before it was killed."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (found := list(_marked(mark))) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


if __name__ == "__main__":
    _wait_for_driver(int(sys.argv[2]))
    _reap(sys.argv[1])
