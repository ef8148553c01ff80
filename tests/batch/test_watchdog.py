"""No process of an embedded Ray outlives its driver. The tests of each command cover a kill in mid-run."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest

from tests.batch.fakes import write_lines
from tests.processes import frozen_agents, is_alive, none_outlives, wait_for

pytestmark = pytest.mark.ray

# A program that survives the interrupt, as a notebook does, and that starts a process of its own meanwhile.
NOTEBOOK = """
import signal, subprocess, sys, ray
from hachimi_ray.cluster.connect import connect

def init(*arguments, real=ray.init, **keywords):
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(400)"]).pid, flush=True)
    real(*arguments, **keywords)

ray.init = init
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
try:
    with connect(None):
        input()
except KeyboardInterrupt:
    print("interrupted", flush=True)
input()
"""


@contextlib.contextmanager
def starting_ray(*arguments):
    """Python, at the moment that its Ray has started an agent."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes) as process:
        try:
            driver = psutil.Process(process.pid)
            wait_for(lambda: frozen_agents(driver))
            yield process, driver.children(recursive=True)
        finally:
            process.kill()


@pytest.mark.parametrize(("command", "stop"), [("extract", "SIGINT"), ("serve", "SIGTERM"), ("serve", "SIGKILL")])
def test_a_command_that_is_stopped_while_ray_starts_leaves_no_process(command, stop, out, tmp_path, tiny_model):
    job = [write_lines(tmp_path / "p.txt", ["a fox"]), "--out", out, "--address", "local"]
    own = job if command == "extract" else ["--port", 0]
    with (
        starting_ray("-m", "hachimi_ray", command, *own, "--model", tiny_model) as (process, children),
        none_outlives(children),
    ):
        process.send_signal(signal.Signals[stop])
        assert process.wait(120) == (-signal.SIGKILL if stop == "SIGKILL" else 130)
        assert "Traceback" not in process.stderr.read()


def test_a_caller_that_survives_the_interrupt_loses_rays_processes_and_keeps_its_own():
    with starting_ray("-c", NOTEBOOK) as (process, children):
        own = psutil.Process(int(process.stdout.readline()))
        try:
            with none_outlives(set(children) - {own}):
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "interrupted\n"
            assert is_alive(own) and process.poll() is None
        finally:
            own.kill()
