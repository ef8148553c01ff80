"""What a job says while the cluster has no room for it."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hachimi_ray import Store, extract
from hachimi_ray.batch.export import run_export
from hachimi_ray.cluster.tasks import on_ray
from hachimi_ray.cluster.waiting import Need, explanation
from tests.batch.cluster import Cluster
from tests.batch.fakes import Spelling, numbered
from tests.processes import WITHOUT_REPORTS, quiet_ray_environment, wait_for
from tests.stores import build_store


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One worker node, with one CPU core and a pretended GPU."""
    import ray

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (quiet_ray_environment(tmp_path_factory.mktemp("home")) | WITHOUT_REPORTS).items():
            patch.setenv(name, value)
        cluster = Cluster()
        try:
            ray.init(address=cluster.ray.address, log_to_driver=False)
            cluster.grow(1)
            yield cluster
        finally:
            ray.shutdown()
            cluster.ray.shutdown()


@contextlib.contextmanager
def held_by_another_job(caplog, message):
    """Gives threads to start work in. The node is freed once `message` is logged, and the work must then finish."""
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    caplog.set_level("INFO", "hachimi_ray")
    group = placement_group([{"CPU": 1, "GPU": 1}])
    assert group.wait(60)
    wait_for(lambda: "GPU" not in ray.available_resources())
    with ThreadPoolExecutor() as threads:
        try:
            yield threads
            wait_for(lambda: message in caplog.text, 60)
        finally:
            remove_placement_group(group)


@pytest.mark.ray
def test_a_job_behind_another_says_what_it_needs_and_what_is_free(cluster, tiny_model, tmp_path, caplog):
    with held_by_another_job(caplog, "1 GPU (0 of the cluster's 1 free) to encode on. `ray status`") as threads:
        job = threads.submit(extract, numbered(2), out=tmp_path, model=tiny_model)
    assert len(job.result()) == len(Store(tmp_path)) == 2


@pytest.mark.ray
def test_an_export_behind_another_job_says_so(cluster, tiny_model, tmp_path, caplog):
    build_store(numbered(2), out=tmp_path, model=tiny_model, encode=Spelling())
    with held_by_another_job(caplog, "1 CPU core(s) (0 of the cluster's 1 free) to export on.") as threads:
        export = threads.submit(run_export, str(tmp_path), "files", None, address=cluster.ray.address)
    assert export.result()[0].written == 2


@pytest.mark.ray
def test_planning_says_so_behind_another_job_but_not_behind_its_own_tasks(cluster, caplog):
    with held_by_another_job(caplog, "1 CPU core(s) (0 of the cluster's 1 free) to read and plan") as threads:
        planned = threads.submit(on_ray, abs, [-1, -2], workers=2, environment={})
    assert planned.result() == [1, 2]
    caplog.clear()
    on_ray(time.sleep, [2, 2], workers=2, environment={})
    assert "Waiting" not in caplog.text


def test_the_autoscalers_log_is_named_only_where_nodes_can_join():
    need, nodes, free = Need(cpus=4, memory=4.3e9), [{"CPU": 2, "memory": 8e9}] * 2, {"CPU": 3, "memory": 16e9}
    fixed, growing = (explanation("to encode on", need, nodes, free, can_grow) for can_grow in (False, True))
    assert fixed == (
        "Waiting for a node with 4 CPU core(s) (3 of the cluster's 4 free) and 4.3 GB of memory "
        "(16 of the cluster's 16 free) to encode on. The work continues when one joins."
    )
    assert growing.startswith(fixed) and "ray monitor" in growing and "All G and VT Spot Instance Requests" in growing
