"""A CPU batch divided among single-threaded streams."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hachimi_ray import Encoder
from hachimi_ray.actor import EncoderActor
from hachimi_ray.encoder.backends.cpu_streams import StreamRunner, cpu_runner
from hachimi_ray.encoder.backends.outputs import Outputs
from hachimi_ray.encoder.backends.runners import CpuRunner
from tests.encoder.test_engine import spec_of
from tests.encoder.towers import PROMPTS, some_ids
from tests.reference import worst_row_error

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def submit(runner, first, count):
    """Submits windows that are just their numbers, and returns a function that waits for their outputs."""
    into = Outputs(torch.zeros(count, 1), torch.zeros(count))
    wait = runner.submit(torch.arange(first, first + count)[:, None], into)
    return lambda: wait() or into[0].flatten().tolist()


def recording_streams(count):
    calls = []

    def backend(ids):
        calls.append((len(ids), torch.get_num_threads()))
        return (-ids,)

    return StreamRunner(backend, count), calls


@pytest.mark.parametrize(
    ("windows", "expected"), [(1, [(1, 3)]), (5, [(5, 3)]), (6, [(2, 1)] * 3), (14, [(4, 1)] * 3 + [(2, 3)])]
)
def test_each_stream_takes_an_equal_share_and_all_threads_share_the_rest(windows, expected):
    runner, calls = recording_streams(3)
    assert submit(runner, 1, windows)() == [-n for n in range(1, windows + 1)]
    assert calls == expected


def test_the_streams_run_at_once_and_an_error_in_one_reaches_the_caller():
    both = threading.Barrier(2, timeout=60)

    def backend(ids):
        both.wait()
        if ids[0]:
            raise ValueError("the second stream")
        return (ids,)

    with pytest.raises(ValueError, match="the second stream"):
        submit(StreamRunner(backend, 2), 0, 4)()


def test_an_actors_free_stream_goes_on_with_the_next_call_while_the_other_is_held_up(tiny_model, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_THREADS", "2")
    actor, shares = EncoderActor(spec_of(tiny_model), gpu_share=0), itertools.count()
    ids, backend, last_began = some_ids(tiny_model, 4).numpy(), actor.engine._runner.backend, threading.Event()
    expected = actor.encode(ids)["text_embeds"]

    def first_waits_for_last(ids):
        number = next(shares)
        if number == 3:
            last_began.set()
        assert number or last_began.wait(60)
        return backend(ids)

    actor.engine._runner.backend = first_waits_for_last
    with ThreadPoolExecutor(2) as callers:
        assert all((out["text_embeds"] == expected).all() for out in callers.map(actor.encode, [ids, ids]))


def test_threads_that_start_later_still_get_all_cores():
    recording_streams(3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 3


def test_a_caller_that_lowers_torchs_thread_count_gets_no_streams():
    runner, calls = recording_streams(2)
    torch.set_num_threads(1)
    submit(runner, 0, 8)()
    assert calls == [(8, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "limit"), [({}, 1e-5), ({"quantize": "int8", "backend": "torch"}, 2e-2)])
def test_streams_give_what_one_window_at_a_time_gives(tiny_model, monkeypatch, options, limit):
    monkeypatch.setenv("HACHIMIMT_THREADS", "3")
    encoder = Encoder.load(tiny_model, precision="fp32", **options)
    assert isinstance(encoder._engine._runner, StreamRunner)
    together = encoder.encode(PROMPTS)
    for row, prompt in enumerate(PROMPTS):
        alone = encoder.encode(prompt)
        assert worst_row_error(together.text_embeds[row : row + 1], alone.text_embeds) < limit
        assert worst_row_error(together.pooled_text_embeds[row : row + 1], alone.pooled_text_embeds) < limit


def test_the_default_batch_grows_with_the_threads_and_a_given_one_is_obeyed(tiny_model, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_THREADS", "3")
    monkeypatch.setattr("hachimi_ray.hardware.probe.cuda_device_count", lambda: 0)
    assert Encoder.load(tiny_model)._engine.batch_size == 18
    monkeypatch.setenv("HACHIMIMT_BATCH_SIZE", "4")
    assert Encoder.load(tiny_model)._engine.batch_size == 4
    assert Encoder.load(tiny_model, batch_size=5)._engine.batch_size == 5


def test_if_only_some_threads_can_start_they_end_and_the_plain_back_end_is_used(monkeypatch):
    start, started = threading.Thread.start, []

    def start_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    assert type(cpu_runner(abs, 3)) is CpuRunner
    assert [thread.is_alive() for thread in started] == [False, False]
    assert torch.get_num_threads() == 3


FORK_AND_OUTLIVE = """
import os, signal, sys, threading, torch
from hachimi_ray import Encoder

encoder, prompts = Encoder.load(sys.argv[1], precision="fp32"), [f"{n} foxes" for n in range(8)]
expected = encoder.encode(prompts).text_embeds

def encode(where):
    print(where, torch.allclose(encoder.encode(prompts).text_embeds, expected, atol=1e-3), flush=True)

if not os.fork():
    signal.alarm(60)
    encode("forked")
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), encode("after the main thread"))).start()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("family", ["sdxl", "wan"])  # with streams and without
def test_an_encoder_still_works_after_a_fork_and_after_the_main_thread_has_ended(
    tiny_model, family_model, family, monkeypatch
):
    model = tiny_model if family == "sdxl" else family_model(family)
    monkeypatch.setenv("HACHIMIMT_THREADS", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = subprocess.check_output([sys.executable, "-c", FORK_AND_OUTLIVE, model], text=True)
    assert printed == "forked True\nafter the main thread True\n"
