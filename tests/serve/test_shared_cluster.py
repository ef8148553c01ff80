"""Two applications on a cluster with two cores, built as a config file builds them."""

from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hachimi_ray import Client
from hachimi_ray.cluster.sizing import Pool
from tests.processes import free_port, quiet_ray_environment, wait_for

pytestmark = pytest.mark.ray

SOONER = {
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "1",
    "RAY_SERVE_SLOW_STARTUP_WARNING_PERIOD_S": "1",
    "RAY_metrics_report_interval_ms": "2000",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    """The application `first` is running, on one core."""
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from hachimi_ray.serve.app import build

    def deploy(name, wait=True, **args):
        app = build({"model": str(tiny_model), "precision": "fp32", **args})
        serve.run_many([serve.RunTarget(app, name, f"/{name}")], wait_for_applications_running=wait)
        return f"http://127.0.0.1:{port}/{name}"

    def exported():
        token = {"Authorization": f"Bearer {environment['RAY_AUTH_TOKEN']}"}
        return httpx2.get(f"http://127.0.0.1:{exporter}/metrics", headers=token, timeout=60).text

    port, exporter = free_port(), free_port()
    environment = quiet_ray_environment(tmp_path_factory.mktemp("home"))
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 << 20}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | SOONER | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120"}).items():
            patch.setenv(name, value)
        nodes = Cluster(initialize_head=True, head_node_args=head | {"metrics_export_port": exporter})
        try:
            ray.init(address=nodes.address, log_to_driver=False)
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            logs = Path(nodes.head_node.get_logs_dir_path())
            yield SimpleNamespace(
                first=deploy("first", cpus_per_replica=1), deploy=deploy, exported=exported, logs=logs
            )
            serve.shutdown()
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_a_second_application_says_what_it_waits_for_and_starts_once_it_has_a_share_of_the_cores(cluster):
    def warnings():
        lines = (line for log in cluster.logs.glob("worker-*.err") for line in log.read_text().splitlines())
        return [line for line in lines if "application 'second' is waiting" in line]

    cluster.deploy("second", wait=False)
    warning = wait_for(warnings)[0]
    assert "2 CPU cores (1 free in the cluster)" in warning and "set cpus_per_replica" in warning

    for url in (cluster.deploy("second", cpus_per_replica=1), cluster.first):
        assert Client(url).pooled("a red fox").shape == (1, 128)
        assert Client(url).info()["hardware"]["ct2_threads"] == 1


def counts(page, prefix, **labels):
    """The counters and histogram buckets that are above zero, apart from those that a scrape changes."""
    return {
        (sample.name.removeprefix(prefix), sample.labels.get("status"), float(sample.labels.get("le", 0))): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name.startswith(prefix) and sample.name.endswith(("_total", "_bucket", "_count", "cache_bytes"))
        if sample.value and labels.items() <= sample.labels.items()
        if sample.labels.get("route", "/v1/encode") == "/v1/encode"
    }


def test_rays_exporter_has_the_counts_of_the_servers_own_metrics(cluster):
    client = Client(cluster.first)
    for prompts in (["a fox", "a boat", "a cat"], ["a fox"]):  # in two rounds, so that nothing may be counted twice
        client.encode(prompts)
        assert httpx2.post(f"{cluster.first}/v1/encode", json={}, timeout=60).status_code == 422
        own = counts(httpx2.get(f"{cluster.first}/metrics", timeout=60).text, "hachimi_")
        wait_for(lambda own=own: counts(cluster.exported(), "ray_hachimi_", application="first") == own, 90)
    assert own["requests_total", "422", 0] == 2
    assert {"cache_hits_total", "cache_bytes", "batch_windows_bucket"} <= {name for name, _, _ in own}


def test_a_wait_for_a_gpu_names_the_setting_that_shares_one():
    from hachimi_ray.serve.deploy.waiting import explanation

    text = explanation("sdxl", Pool(1, 1, 4, cpus=0, gpus=0.5), {"CPU": 8, "GPU": 0.25})
    assert "0.5 GPU (0.25 free in the cluster)." in text and "gpus_per_replica" in text and "CPU" not in text
