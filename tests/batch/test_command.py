"""`hachimi extract` as a user runs it, on an embedded Ray and in its own process."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from hachimi_ray import Encoder, Store
from hachimi_ray.exports.export import export
from tests.batch.fakes import Spelling, captioned, numbered, shard_files, swap, write_lines
from tests.processes import frozen_agents, none_outlives, wait_for
from tests.stores import assert_same_rows, build_store

pytestmark = pytest.mark.ray

PROMPTS = numbered(800)
INTERRUPTED_IN_AN_ENDLESS_BATCH = """
import signal, threading
from hachimi_ray.cli import main
from hachimi_ray.models.encoders import Encoders

def forward(*arguments, is_first=threading.Lock().acquire):
    assert threading.current_thread() is not threading.main_thread()
    if is_first(blocking=False):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait()

Encoders.forward = forward
main()
"""


def reported(result, name):
    return int(re.search(rf"^  {name} +([\d,]+)", result.stdout, re.MULTILINE)[1].replace(",", ""))


@contextlib.contextmanager
def in_mid_run(*arguments, out):
    """The command once it has written a shard; afterwards none of its processes may be left."""
    before = len(shard_files(out))
    command = [sys.executable, "-m", "hachimi_ray", "extract", *map(str, arguments), "--out", str(out)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_for(lambda: len(shard_files(out)) > before or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            with none_outlives(children):
                yield process, children
        finally:
            process.kill()


def test_a_run_that_is_interrupted_and_then_killed_resumes(hachimi, out, tmp_path, tiny_model, other_model):
    arguments = (write_lines(tmp_path / "p.txt", PROMPTS), "--model", tiny_model)
    with in_mid_run(*arguments, "--address", "local", out=out) as (process, children):
        listening, commands = [], []
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers
                listening += [link for link in child.net_connections() if link.status == "LISTEN"]
                commands += child.cmdline()
        assert listening and all(link.laddr.ip.endswith("127.0.0.1") for link in listening)
        assert commands and "dashboard.py" not in " ".join(commands)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        assert process.wait(60) == 130
        *progress, last = process.stderr.read().splitlines()
        assert "Run the same command to resume" in last
        assert all(line.startswith("Encoding: ") for line in progress)
    with in_mid_run(*arguments, "--address", "local", out=out) as (process, _):
        assert frozen_agents(psutil.Process(process.pid))
        process.kill()
    finished = {file: file.stat().st_mtime_ns for file in shard_files(out)}
    assert build_store(PROMPTS, out=out, model=other_model, dry_run=True, encode=Spelling()).reused == 0

    result = hachimi("extract", *arguments, "--out", out, "--address", "local")
    assert result.returncode == 0, result.stderr
    assert all(line.startswith("Encoding: ") for line in result.stderr.splitlines())
    assert 0 < reported(result, "encoded") == len(PROMPTS) - reported(result, "reused") < len(PROMPTS)
    assert {file: file.stat().st_mtime_ns for file in finished} == finished
    store, expected = Store(out), Encoder.load(tiny_model).encode(PROMPTS[::25]).text_embeds
    stored = torch.stack([store[row]["text_embeds"] for row in range(0, len(PROMPTS), 25)])
    assert (stored - expected).norm(dim=-1).le(0.02 * expected.norm(dim=-1)).all()

    again = hachimi("extract", *arguments, "--out", out, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "unchanged" in again.stdout and reported(again, "reused") == len(PROMPTS)
    assert not re.search(r"\| +(ray|torch)$", again.stderr, re.MULTILINE)


@pytest.mark.parametrize("place", [["--address", "local"], []], ids=["on Ray", "in its own process"])
def test_sigterm_stops_a_run_as_ctrl_c_does(out, tmp_path, tiny_model, place):
    file = write_lines(tmp_path / "p.txt", PROMPTS if place else numbered(20_000))  # whose shards are larger
    with in_mid_run(file, "--model", tiny_model, *place, out=out) as (process, children):
        assert bool(children) == bool(place)
        process.terminate()  # as `ray job stop` does
        assert process.wait(60) == 130
        *progress, last = process.stderr.read().splitlines()
        assert "to resume" in last and all(line.startswith("Encoding: ") for line in progress)


def test_ctrl_c_does_not_wait_for_the_encoders_threads(out, tmp_path, tiny_model):
    arguments = "extract", write_lines(tmp_path / "p.txt", numbered(12)), "--out", out, "--model", tiny_model
    command = [sys.executable, "-c", INTERRUPTED_IN_AN_ENDLESS_BATCH, *arguments]
    environment = os.environ | {"HACHIMIMT_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 130 and result.stderr.endswith("to resume.\n"), result.stderr
    assert [path.name for path in out.iterdir()] == ["shards"]  # without the lock and the scratch files


def test_a_small_job_imports_no_ray_and_an_unchanged_update_no_torch_either(hachimi, out, tmp_path, tiny_model):
    def run(*arguments):
        result = hachimi(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        return reported(result, "encoded"), re.findall(r"\| +(ray|torch)$", result.stderr, re.MULTILINE)

    images = captioned(tmp_path / "images", {"a": "a fox", "b": "a hen"})
    assert run("extract", images, "--out", out, "--model", tiny_model, "--precision", "fp32") == (2, ["torch"])
    build_store(images, out=tmp_path / "fresh", model=tiny_model, precision="fp32")
    assert_same_rows(Store(out), Store(tmp_path / "fresh"))
    export(out, "kohya")
    assert run("update", out) == (0, [])
    swap(images / "a.txt", images / "b.txt")  # which keeps their sizes and times
    assert run("update", out)[0] == 0 and [row["prompt"] for row in Store(out)] == ["a hen", "a fox"]


def test_a_dry_run_prints_counts_and_the_disk_needed(hachimi, out, tmp_path, tiny_model):
    file = write_lines(tmp_path / "p.txt", ["a fox", "a fox", "a " * 99])
    result = hachimi("extract", file, "--out", out, "--model", tiny_model, "--dry-run")
    assert [reported(result, name) for name in ("to encode", "duplicate", "truncated")] == [2, 1, 1]
    assert "disk needed" in result.stdout and not out.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "absent.txt"),
        (["empty.txt"], "empty.txt"),
        (["p.csv", "--column", "words"], "words"),
        (["p.csv", "--model", "p.csv"], "p.csv"),
        (["p.csv", "--model", "nobody/nothing"], "nobody/nothing"),
        (["p.csv", "--out", "p.csv/store"], "Can't write to"),
        (["p.csv", "--out", "ftp2://host/store"], "Can't use"),
        (["p.csv", "--layer", "0"], "--layer must be at most -1"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_before_ray_starts(hachimi, tmp_path, tiny_model, arguments, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "p.csv").write_text("prompt\na fox\n")
    environment = {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    result = hachimi("extract", "--out", "store", "--model", tiny_model, *arguments, cwd=tmp_path, env=environment)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert result.returncode == 2 and line.startswith("Error: ") and message in line
    assert not re.search(r"\| +ray$", result.stderr, re.MULTILINE)
    assert not (tmp_path / "store").exists()


def test_an_address_where_nothing_listens_is_named_at_once(hachimi, out, tmp_path, tiny_model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        arguments = (write_lines(tmp_path / "p.txt", ["a fox"]), "--model", tiny_model, "--address", address)
        result = hachimi("extract", *arguments, "--out", out)
    assert result.returncode == 1 and result.stderr.startswith(f"Error: Can't join the Ray cluster at {address}")
