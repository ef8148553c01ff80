"""The command encodes in its own process when Ray would cost more than it gives."""

import threading
from unittest import mock

import pytest

from hachimi_ray import Store
from hachimi_ray.batch.run import run_extract
from hachimi_ray.cluster.sizing import Pool, is_worth_starting
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.errors import HachimiError
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from tests.batch.fakes import numbered, shard_files
from tests.stores import assert_same_rows, build_store

SDXL_FLOPS = 106e9  # of a window


class OnRay(Exception):
    pass


class Here(Exception):
    pass


@pytest.fixture
def command(out, tiny_model, monkeypatch):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", mock.Mock(side_effect=OnRay))
    monkeypatch.setattr("hachimi_ray.cluster.connect._connected", lambda: False)

    def command(count, in_process=True, on_progress=lambda done, total: None, backend="auto", **options):
        model = ModelOptions(model=tiny_model, batch_size=4, precision="fp32", backend=backend)
        groups = model, InputOptions(), RunOptions(**options)
        return run_extract([numbered(count)], out, *groups, in_process=in_process, on_progress=on_progress)

    return command


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.shard_windows", lambda *given: 8)


@pytest.mark.parametrize(
    "options", [{"in_process": False}, {"actors": 1}, {"gpus_per_actor": 0}, {"address": "auto"}, {"address": "local"}]
)
def test_a_library_call_and_options_for_ray_use_ray(command, options):
    with pytest.raises(OnRay):
        command(1, **options)


@pytest.mark.parametrize(
    ("gpus", "variables", "place"),
    [
        (0, {"RAY_ADDRESS": "auto"}, OnRay),
        (0, {}, Here),
        (1, {}, Here),
        (4, {"HACHIMIMT_AUTO_ALL_GPUS": "1"}, Here),
        (4, {"HACHIMIMT_GPU_INDICES": "0,2"}, Here),
        (4, {"HACHIMIMT_GPU_INDICES": "1,2"}, OnRay),
    ],
)
def test_a_small_job_stays_here_unless_it_is_meant_for_a_cluster_or_another_gpu(
    command, monkeypatch, gpus, variables, place
):
    monkeypatch.setattr("hachimi_ray.cluster.connect.cuda_device_count", lambda: gpus)
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.EncoderActor", mock.Mock(side_effect=Here))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(place):
        command(3)


@pytest.mark.parametrize(
    ("gpus", "backend", "place"), [(0, "torch", OnRay), (1, "torch", Here), (1, "ctranslate2", OnRay)]
)
def test_a_job_that_is_long_on_the_cpu_starts_ray_unless_it_gets_a_gpu(command, monkeypatch, gpus, backend, place):
    monkeypatch.setattr("hachimi_ray.cluster.sizing._FLOPS_PER_THREAD", 1e3)
    monkeypatch.setattr("hachimi_ray.cluster.connect.cuda_device_count", lambda: gpus)
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.EncoderActor", mock.Mock(side_effect=Here))
    with pytest.raises(place):
        command(3, backend=backend)


@pytest.mark.parametrize(
    ("actors", "cpus", "gpus", "alone", "on_ray"),
    [(1, 0, 1, 100_000, 1_000_000), (8, 0, 1, 10_000, 50_000), (1, 8, 0, 1000, 2000), (8, 16, 0, 100, 200)],
    ids=["one GPU", "eight GPUs", "8 cores", "128 cores"],
)
def test_the_more_actors_a_machine_holds_the_less_work_makes_ray_worth_starting(actors, cpus, gpus, alone, on_ray):
    pool = Pool(1, actors, actors, cpus, gpus)
    assert not is_worth_starting(pool, alone * SDXL_FLOPS) and is_worth_starting(pool, on_ray * SDXL_FLOPS)


def test_it_encodes_in_the_thread_that_ctrl_c_reaches(command, monkeypatch):
    threads, encode = set(), Engine.encode
    monkeypatch.setattr(Engine, "encode", lambda *given: threads.add(threading.current_thread()) or encode(*given))
    command(2)
    assert threads == {threading.current_thread()}


def test_an_interrupt_keeps_every_encoded_shard_and_the_next_run_resumes(
    command, small_shards, out, tmp_path, tiny_model
):
    def interrupt(done, total):
        if done > 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        command(30, on_progress=interrupt)
    assert len(shard_files(out)) == 2
    before, progress = set(shard_files(out)), []
    summary = command(30, on_progress=lambda *counts: progress.append(counts))
    assert (summary.reused, summary.encoded) == (16, 14)
    assert progress == [(done, 15) for done in (0, 4, 8, 12, 14, 15)]  # with the empty prompt
    assert summary.bytes == sum(file.stat().st_size for file in set(shard_files(out)) - before)
    build_store(numbered(30), out=tmp_path / "fresh", model=tiny_model, precision="fp32")
    assert_same_rows(Store(out), Store(tmp_path / "fresh"))


@pytest.mark.parametrize("count", [2, 300])
def test_a_shard_that_cannot_be_written_stops_the_run_soon(command, small_shards, monkeypatch, count):
    monkeypatch.setattr("hachimi_ray.actor.write_shard", write := mock.Mock(side_effect=OSError("No space left")))
    with pytest.raises(HachimiError, match=r"Can't write a shard.*No space left"):
        command(count)
    assert write.call_count < 8
