import math
import shutil

import pytest

from hachimi_ray.batch import tracker
from hachimi_ray.checkpoint.checkpoint import model_size
from hachimi_ray.checkpoint.configs import TowerConfig
from hachimi_ray.cluster.connect import forwarded_environment
from hachimi_ray.cluster.sizing import (
    Nodes,
    Pool,
    WindowCost,
    cpu_actor_bytes,
    possible_nodes,
    reserved_cpus,
    shard_windows,
    size_pool,
)
from hachimi_ray.errors import InputError
from tests.conftest import ROOT

GB = 1 << 30
SDXL = model_size(
    [
        TowerConfig("clip_l", 768, 12, 3072, 12, "quick_gelu", 1e-5, 49408, None),
        TowerConfig("clip_g", 1280, 20, 5120, 32, "gelu", 1e-5, 49408, 1280),
    ]
)


def test_the_default_is_one_actor_a_gpu():
    assert size_pool([Nodes(8, 0), Nodes(32, 4), Nodes(4, 1)], [], embedded=True) == Pool(1, 5, 5, 0, 1)


@pytest.mark.parametrize(("cores", "reserved"), [([1, 1], 0), ([0, 8], 0), ([16], 12), ([64, 64], 15), ([32, 48], 14)])
def test_the_actors_of_a_pipelines_stage_leave_cpus_on_every_node(cores, reserved):
    nodes = [Nodes(each, 0) for each in cores]
    assert reserved_cpus(size_pool(nodes, []), nodes, []) == reserved


@pytest.mark.parametrize(("count", "reserved"), [(1, 0), (3, 4)])
def test_on_small_nodes_they_request_cpus_only_if_the_cluster_can_grow_past_them(count, reserved):
    present, possible = [Nodes(0, 0)], [Nodes(0, 0), Nodes(4, 0, count=count)]
    assert reserved_cpus(size_pool(present, possible), present, possible) == reserved


def test_a_gpu_can_be_shared():
    assert size_pool([Nodes(8, 2)], [], gpus_per_actor=0.3, embedded=True).maximum == 6


@pytest.mark.parametrize(
    ("cores", "memory", "actors", "threads"), [(2, 16, 1, 2), (64, 256, 4, 16), (64, 9, 2, 16), (4, 2, 1, 4)]
)
def test_cpu_actors_are_as_many_as_cores_and_memory_allow(cores, memory, actors, threads):
    pool = size_pool([Nodes(cores, 0, memory * GB)], [], actor_bytes=cpu_actor_bytes(SDXL), embedded=True)
    assert (pool.initial, pool.maximum, pool.cpus) == (actors, actors, threads)


def test_more_cpu_actors_get_fewer_threads():
    assert size_pool([Nodes(8, 0)], [], actors=(3, 3)).cpus == 2


def test_a_cluster_that_can_grow_is_waited_for():
    pool = size_pool([Nodes(0, 0)], [Nodes(4, 1, count=8), Nodes(0, 0, count=math.inf)], actors=(2, 8))
    assert pool == Pool(2, 2, 8, 0, 1)


@pytest.mark.parametrize(
    ("possible", "options", "message"),
    [
        ([], {"gpus_per_actor": 1}, "--gpus-per-actor 0"),
        ([], {"actors": (3, 3)}, "room for 2"),
        ([Nodes(4, 1, count=8)], {"actors": (9, 9)}, "room for 8"),
    ],
)
def test_a_request_that_can_never_be_met_is_refused(possible, options, message):
    with pytest.raises(InputError, match=message):
        size_pool([Nodes(2, 0)], possible, **options)


def test_shards_are_large_on_a_gpu_and_small_where_the_encoder_is_slow():
    sdxl = WindowCost(77, SDXL.window_flops, 2 * (77 * 2048 + 1280))
    assert shard_windows(Pool(1, 1, 1, 0, 1), sdxl, 10**6, None) == 768
    assert shard_windows(Pool(1, 8, 8, 0, 1), sdxl, 5000, None) == 96
    assert shard_windows(Pool(1, 1, 1, 2, 0), sdxl, 10**6, None) == 12


@pytest.mark.parametrize("rows", [15, 512])
def test_a_shard_of_a_wide_model_has_about_the_usual_size(rows):
    cost = WindowCost(rows, rows * 9e9, rows * 8192)
    assert 200e6 < shard_windows(Pool(1, 1, 1, 0, 1), cost, 10**6, None) * cost.bytes < 250e6


def test_a_lost_node_never_counts_against_a_batch(monkeypatch):
    monkeypatch.setattr(tracker, "alive_nodes", lambda: {"alive"})
    batches = tracker.BatchTracker()
    assert {batches.begin(b"batch", f"lost {number}") for number in range(20)} == {"go"}
    assert [batches.begin(b"batch", "alive") for _ in range(4)] == ["go", "go", "go", "fatal"]


def test_a_retried_batch_is_counted_and_written_once():
    batches = tracker.BatchTracker()
    for _ in range(2):
        assert batches.begin(b"batch", "node") == "go"
        batches.advance(b"batch", 3)
    batches.finish(b"batch", 8, 100)
    assert (batches.begin(b"batch", "node"), batches.stats().windows, batches.stats().bytes) == ("done", 8, 100)


def test_the_shipped_aws_cluster_is_known_to_bring_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert possible_nodes() == []
    shutil.copy(ROOT / "cluster.yaml", tmp_path / "ray_bootstrap_config.yaml")
    assert size_pool([Nodes(8, 0)], possible_nodes(), actors=(1, 16)) == Pool(1, 1, 16, 0, 1)
    with pytest.raises(InputError, match="can never hold 99"):
        size_pool([Nodes(8, 0)], possible_nodes(), actors=(99, 99))


def test_a_cluster_of_unknown_limits_is_waited_for_and_never_silently_run_on_its_head(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "headgroup")
    assert size_pool([Nodes(0, 0)], possible_nodes(), actors=(1, 16), gpus_per_actor=1) == Pool(1, 1, 16, 0, 1)
    assert size_pool([Nodes(4, 0)], possible_nodes(), gpus_per_actor=0).cpus == 4
    assert size_pool([Nodes(4, 0)], possible_nodes(), embedded=True).gpus == 0
    with pytest.raises(InputError, match="--gpus-per-actor 1 to wait"):
        size_pool([Nodes(4, 0)], possible_nodes())


def test_cpu_actors_are_shown_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert forwarded_environment(cpu_only=True)["CUDA_VISIBLE_DEVICES"] == ""
    assert "HACHIMIMT_FORCE_CT2_CUDA" not in forwarded_environment(cpu_only=True)
