"""For tests that start processes, such as a Ray of their own."""

import contextlib
import os
import secrets
import time

import psutil

from hachimi_ray.serve.deploy.proxy import reserve_address
from tests.conftest import ROOT
from tests.fast.plugin import STARTUP

# Each process of a cluster would spend time on these, and only dashboards read them.
WITHOUT_REPORTS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}

_RESERVED = contextlib.ExitStack()


def free_port():
    return reserve_address("127.0.0.1", 0, _RESERVED)[1]


def quiet_ray_environment(home):
    # Without this file, Ray asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(map(str, [STARTUP, ROOT])),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def wait_for(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def frozen_agents(driver):
    """Suspends Ray's agents below `driver`. Left alone they give up after a minute, which would hide a leak."""
    agents = []
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(("agent.py", "agent/main.py", "Agent")) for word in process.cmdline()[:3]):
                process.suspend()
                agents.append(process)
    return agents


@contextlib.contextmanager
def none_outlives(processes):
    """Fails unless all of `processes` end after the block, and leaves none of them either way."""
    try:
        yield
        wait_for(lambda: not any(map(is_alive, processes)), 30)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
