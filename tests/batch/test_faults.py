"""Faults in the middle of real runs, on a cluster of a head and one or two workers with a pretended GPU each."""

import contextlib
import functools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hachimi_ray import Store, encode_dataset, extract, read_store
from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch import context, scratch
from hachimi_ray.batch.datasets import encode as dataset_stage
from hachimi_ray.batch.export import run_export
from hachimi_ray.batch.steps.encode import encode_on_ray
from hachimi_ray.cluster.shared_paths import require_everywhere
from hachimi_ray.errors import CheckpointError, DamageError, HachimiError, InputError, StoreError
from hachimi_ray.location import Location
from tests.batch.actors import HeldInDataset, Logged, OutOfDisk, Poisoned, events
from tests.batch.cluster import Cluster
from tests.batch.datasets import assert_as_diffusers, hold, losing_a_node
from tests.batch.fakes import Spelling, flip, numbered, shard_files
from tests.exports.test_export import contents
from tests.processes import WITHOUT_REPORTS, quiet_ray_environment, wait_for
from tests.stores import assert_same_rows, build_store

pytestmark = pytest.mark.ray

PROMPTS = numbered(96)
EARLIER = PROMPTS[:4]


@pytest.fixture(scope="module")
def running(tmp_path_factory, s3_server):
    import ray

    with pytest.MonkeyPatch.context() as patch:
        environment = s3_server.environment | quiet_ray_environment(tmp_path_factory.mktemp("home")) | WITHOUT_REPORTS
        for name, value in environment.items():
            patch.setenv(name, value)
        for name, value in {"initial_delay_ms": 0, "period_ms": 300, "timeout_ms": 30_000}.items():
            patch.setenv(f"RAY_health_check_{name}", str(value))  # a lost node is noticed sooner
        cluster = Cluster()
        try:
            ray.init(address=cluster.ray.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.ray.shutdown()


@pytest.fixture
def cluster(running):
    """At least one worker. A node takes seconds to start, so only the tests that need a second one add it."""
    import ray

    running.grow(1)
    yield running
    # However a job ended, it gave its GPUs back.
    wait_for(lambda: ray.available_resources().get("GPU", 0) == len(running.workers), seconds=60)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tiny_model):
    out = tmp_path_factory.mktemp("undisturbed")
    build_store(PROMPTS, out=out, model=tiny_model)
    return Store(out)


class Job:
    """A run over a store of earlier rows, in the background, with a reader that keeps opening the store."""

    def __init__(self, out, model, folder, undisturbed):
        self.out, self.model, self.folder, self.undisturbed = out, model, folder, undisturbed

    def rerun(self):
        return build_store(PROMPTS, out=self.out, model=self.model)

    def held(self):
        wait_for(lambda: events(self.folder, "held") or (self.result.done() and self.result.result()))
        return events(self.folder, "held")

    def release(self):
        (self.folder / "go").touch()

    def _read_until(self, stop):
        # Starting the actors takes most of a run, and little changes in the store until then.
        while not stop.wait(0.3 if any(self.folder.iterdir()) else 1.5):
            store = Store(self.out)
            assert (store.version, len(store)) in [(1, len(EARLIER)), (2, len(PROMPTS))]
            last = len(store) - 1
            assert_same_rows([store[last]], [self.undisturbed[last]])

    @contextlib.contextmanager
    def running(self, actor=Logged, **options):
        build_store(EARLIER, out=self.out, model=self.model)
        encode = functools.partial(encode_on_ray, make_actor=functools.partial(actor, folder=str(self.folder)))
        stop = threading.Event()
        with ThreadPoolExecutor() as threads:
            reader = threads.submit(self._read_until, stop)
            options = {"out": self.out, "model": self.model, "batch_size": 4, "encode": encode, **options}
            try:
                self.result = threads.submit(build_store, PROMPTS, **options)
                yield self.result
            finally:
                self.release()
                stop.set()
            reader.result()

    def assert_whole(self, encoded_by_rerun=0):
        assert_same_rows(Store(self.out), self.undisturbed)
        keys = [key for event in events(self.folder, "wrote") for key in event["keys"]]
        assert len(keys) == len(set(keys)) == len(PROMPTS) - len(EARLIER) - encoded_by_rerun

    def settle(self):
        """Until every call that is under way waits at the gate, so that none dies between its shard and its log."""
        self.held()
        last = None
        while (now := len(list(self.folder.iterdir()))) != last:
            last = now
            time.sleep(1.5)


@pytest.fixture
def job(cluster, out, tiny_model, tmp_path, undisturbed):
    (tmp_path / "log").mkdir()
    return Job(out, tiny_model, tmp_path / "log", undisturbed)


def test_a_killed_actor_is_replaced_and_a_second_writer_is_refused(job):
    with job.running(actors=1) as result:
        job.settle()
        with pytest.raises(StoreError, match="Another run is writing"):
            job.rerun()
        os.kill(job.held()[0]["pid"], signal.SIGKILL)
        job.release()
        assert result.result().encoded == len(PROMPTS) - len(EARLIER)
    job.assert_whole()
    assert len({event["pid"] for event in events(job.folder, "wrote")}) == 2


def test_the_job_outlives_one_of_three_nodes(job, cluster):
    cluster.grow(2)
    with job.running() as result:
        wait_for(lambda: len({event["node"] for event in job.held()}) == 2)
        job.settle()
        cluster.lose(cluster.workers[0])
        job.release()
        result.result()
    job.assert_whole()


def test_the_job_waits_and_says_so_when_every_worker_is_lost_until_others_join(job, cluster, caplog):
    caplog.set_level("INFO", "hachimi_ray")
    with job.running(actors=1) as result:
        job.settle()
        for node in list(cluster.workers):
            cluster.lose(node)
        job.release()
        wait_for(lambda: "Waiting for a node with 1 GPU (0 of the cluster's 0 free) to encode on." in caplog.text)
        cluster.grow(1)
        result.result()
    job.assert_whole()


def test_a_batch_that_keeps_killing_its_actor_stops_the_job(job):
    with job.running(Poisoned, actors=1) as result, pytest.raises(HachimiError, match="killed its actor 3 times"):
        result.result()
    assert job.rerun().reused >= len(EARLIER) + 4
    assert_same_rows(Store(job.out), job.undisturbed)


def test_a_full_disk_stops_the_job_and_loses_nothing(job):
    with (
        job.running(OutOfDisk, actors=1) as result,
        pytest.raises(HachimiError, match=r"Can't write a shard.*Make room"),
    ):
        result.result()
    assert job.rerun().reused >= len(EARLIER) + 8
    assert_same_rows(Store(job.out), job.undisturbed)


def test_a_shard_cut_short_during_the_run_is_never_committed(job):
    with job.running(actors=1) as result:
        job.settle()
        newest = max(shard_files(job.out), key=lambda file: file.stat().st_mtime_ns)
        os.truncate(newest, 1000)
        job.release()
        with pytest.raises(HachimiError, match="run again"):
            result.result()
    assert 0 < job.rerun().encoded <= 8
    job.assert_whole()


def test_passing_errors_from_s3_cost_nothing(job, s3, flaky_s3):
    job.out = f"{s3}/store"
    with job.running(actors=1) as result:
        job.held()
        flaky_s3.fail_every(4)
        job.release()
        result.result()
    assert flaky_s3.failures > 10
    flaky_s3.heal()
    job.assert_whole()


def test_an_outage_of_s3_stops_the_job_and_loses_nothing(job, s3, flaky_s3, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_RETRY_SECONDS", "1")
    job.out = f"{s3}/store"
    with job.running(actors=1) as result:
        job.settle()
        flaky_s3.fail_all(method="PUT", path="shards/")
        job.release()
        with pytest.raises(HachimiError, match="finished shards are kept"):
            result.result()
    flaky_s3.heal()
    assert job.rerun().reused >= len(EARLIER) + 8
    assert_same_rows(Store(job.out), job.undisturbed)


def test_an_actor_that_holds_other_weights_refuses_to_work(cluster, out, tiny_model, other_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def swap_then_encode(work, session):
        shutil.copytree(other_model, model, dirs_exist_ok=True)
        return encode_on_ray(work, session)

    with pytest.raises(CheckpointError, match=r"On the node .* differs in weights"):
        build_store(PROMPTS, out=out, model=model, actors=1, encode=swap_then_encode)
    assert not shard_files(out)


def test_a_quantized_encoder_is_calibrated_on_a_worker_and_rebuilt_by_the_actors(
    cluster, out, tiny_model, undisturbed, caplog
):
    caplog.set_level("INFO", "hachimi_ray")
    store = extract(PROMPTS[:8], out=out, model=tiny_model, quantize="int8", backend="torch", actors=1)
    ours, exact = (each[7]["text_embeds"].float() for each in (store, undisturbed))
    assert 0.001 < (ours - exact).norm() / exact.norm() < 0.05
    assert store.identity != undisturbed.identity and "relative L2" in caplog.text


def test_ctranslate2_leaves_gpus_that_it_cannot_use_free(cluster, out, tiny_model, caplog):
    import ray

    def make_actor(spec, cpus, gpu_share):
        assert (cpus, gpu_share, ray.get_gpu_ids()) == (1, 0, [])
        return EncoderActor(spec, cpus=cpus, gpu_share=gpu_share)

    encode = functools.partial(encode_on_ray, make_actor=make_actor)
    assert build_store(EARLIER, out=out, model=tiny_model, backend="ctranslate2", actors=1, encode=encode).encoded
    assert "CTranslate2 runs on CPUs and leaves the GPUs free" in caplog.text


def test_a_request_for_more_gpus_than_there_can_be_fails_at_once(cluster, out, tiny_model):
    too_many = len(cluster.workers) + 1
    with pytest.raises(InputError, match=f"can never hold {too_many} actors"):
        extract(PROMPTS, out=out, model=tiny_model, actors=too_many)


def test_a_path_that_the_workers_do_not_share_is_refused(cluster, tmp_path):
    require_everywhere([(Location(tmp_path), "the output folder")], {})
    with pytest.raises(InputError, match=r"can't see the output folder.*every node"):
        # Only this process has it.
        require_everywhere([(Location(f"/proc/self/task/{os.getpid()}"), "the output folder")], {})


def test_an_export_outlives_a_node_and_keeps_its_checks(cluster, out, tiny_model, tmp_path, monkeypatch):
    cluster.grow(2)
    monkeypatch.setattr("hachimi_ray.batch.export.TASK_ITEMS", 2)
    build_store(PROMPTS, out=out, model=tiny_model, encode=Spelling(32))
    on_cluster = functools.partial(run_export, str(out), "files", address=cluster.ray.address)
    doomed = cluster.workers[:1]
    result, _ = on_cluster(str(tmp_path / "there"), progress=lambda *_: doomed and cluster.lose(doomed.pop()))
    assert (result.written, len(cluster.workers)) == (len(PROMPTS), 1)
    assert on_cluster(str(tmp_path / "there"))[0].unchanged == len(PROMPTS)  # it also clears a killed task's leftovers
    run_export(str(out), "files", str(tmp_path / "here"), address=None)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="can't see the output folder"):
        patch.setattr(Location, "write", lambda *_, **__: None)  # as if the driver wrote to a disk of its own
        on_cluster(str(tmp_path / "unshared"))
    flip(max(shard_files(out), key=os.path.getsize))  # no row uses the smallest, which holds the empty prompt
    with pytest.raises(DamageError, match="does not match its checksum"):
        on_cluster(str(tmp_path / "damaged"))
    assert not (tmp_path / "unshared").exists() and not (tmp_path / "damaged").exists()


def test_a_bucket_that_refuses_the_workers_is_named_with_the_node_and_the_fix(cluster, s3, flaky_s3):
    (marker := Location(s3) / "marker").write(b"")
    needed, environment = [(marker, "the output folder")], {"AWS_ENDPOINT_URL": flaky_s3.endpoint}
    require_everywhere(needed, environment)
    flaky_s3.fail_all(status=403)
    with pytest.raises(HachimiError, match=r"The node .* can't see the output folder: ACCESS_DENIED.*credentials"):
        require_everywhere(needed, environment)


def test_a_dataset_is_planned_on_ray_and_encoded_on_shared_gpus_with_the_drivers_settings(job, cluster, monkeypatch):
    import ray.data

    monkeypatch.setattr(context, "SMALL_PROMPTS", 0)
    monkeypatch.setattr(scratch, "BUCKET_KEYS", 50)
    monkeypatch.setenv("HACHIMIMT_BATCH_SIZE", "12")
    for node in cluster.workers[1:]:
        cluster.lose(node)
    dataset = ray.data.from_items([{"caption": prompt} for prompt in PROMPTS], override_num_blocks=5)
    encode = functools.partial(encode_on_ray, make_actor=functools.partial(Logged, folder=str(job.folder)))
    job.release()
    options = {"out": job.out, "model": job.model, "encode": encode}
    build_store(dataset, actors=2, gpus_per_actor=0.5, **options)
    assert_same_rows(Store(job.out), job.undisturbed)
    assert {event["batch_size"] for event in events(job.folder, "wrote")} == {12}


def test_read_store_gives_every_row_once_when_a_node_is_lost(cluster, out, tiny_model, tmp_path):
    cluster.grow(2)
    build_store(PROMPTS, out=out, model=tiny_model, precision="fp32")
    dataset = read_store(out)
    assert (dataset.count(), dataset.columns()[2]) == (len(PROMPTS), "text_embeds")
    dataset.context.target_max_block_size = 300_000
    # Ray runs this stage inside the read tasks, so they are under way when the node goes.
    dataset = dataset.map_batches(hold, fn_args=[tmp_path])
    assert_as_diffusers(losing_a_node(cluster, tmp_path, dataset.take_all), PROMPTS, tiny_model)


def test_encode_dataset_gives_every_row_once_when_a_node_is_lost(cluster, tiny_model, tmp_path, monkeypatch):
    import ray.data

    cluster.grow(2)
    held = functools.partial(dataset_stage.Stage, make_actor=functools.partial(HeldInDataset, folder=str(tmp_path)))
    monkeypatch.setattr(dataset_stage, "Stage", held)
    source = ray.data.from_items([{"id": n, "prompt": text} for n, text in enumerate(PROMPTS)], override_num_blocks=1)
    # About 20 blocks. If the first actor could accept them all, Ray Data would never start a second one.
    source.context.target_max_block_size = 150_000
    with pytest.raises(InputError, match="has no column 'text'"):
        encode_dataset(source, model=tiny_model, column="text")
    with pytest.raises(CheckpointError):
        encode_dataset(source, model=tmp_path)
    dataset = encode_dataset(source, model=tiny_model, precision="fp32")
    assert not events(tmp_path, "wrote")
    assert_as_diffusers(losing_a_node(cluster, tmp_path, dataset.take_all), PROMPTS, tiny_model)
