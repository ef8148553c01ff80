"""Applications on a cluster whose head has two cores and no GPU, built as a config file builds them."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hachimi_ray import Client
from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.sizing import Pool
from hachimi_ray.errors import InputError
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
        app = build({"model": str(tiny_model), "precision": "fp32", "settle_seconds": 0, **args})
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
                first=deploy("first", cpus_per_replica=1),
                deploy=deploy,
                exported=exported,
                logs=logs,
                nodes=nodes,
                port=port,
            )
            serve.shutdown()
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_a_running_application_takes_the_key_of_a_later_serve_run(cluster, tiny_model, tmp_path, request):
    from ray import serve

    def run(**environment):
        command = [Path(sys.executable).with_name("serve"), "run", "--address", cluster.nodes.address, file]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
        request.addfinalizer(process.kill)
        return process

    def ask(**headers):
        return httpx2.post(f"{url}/v1/encode", json={"prompts": "a red fox"}, headers=headers, timeout=300)

    url, key = f"http://127.0.0.1:{cluster.port}/again", {"Authorization": "Bearer later"}
    args = {"model": str(tiny_model), "precision": "fp32", "cpus_per_replica": 1, "settle_seconds": 0}
    app = {"name": "again", "route_prefix": "/again", "import_path": "hachimi_ray.serve.app:build", "args": args}
    config = {"http_options": {"host": "127.0.0.1", "port": cluster.port}, "applications": [app]}
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    request.addfinalizer(lambda: serve.delete("again"))

    process = run()
    wait_for(lambda: (app := serve.status().applications.get("again")) and app.status == "RUNNING", 300, pause=0.5)
    wait_for(lambda: ask().status_code == 200, pause=0.5)
    process.kill()
    process = run(HACHIMIMT_API_KEY="later")
    wait_for(lambda: ask().status_code == 401, pause=0.5)
    replica = ask(**key).headers["X-Replica"]

    process.kill()  # a replica that starts now has nobody to read the key from
    workers = psutil.Process().children(recursive=True)
    next(each for each in workers if "ServeReplica:again" in " ".join(_command_of(each))).kill()
    wait_for(lambda: ask(**key).headers.get("X-Replica", replica) != replica, pause=0.5)
    assert ask().status_code == 401 and Client(cluster.first).pooled("a red fox").shape == (1, 128)


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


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


def test_the_key_of_serve_run_is_enforced_on_a_gpu_node_that_joins_later(cluster, tiny_model, tmp_path, request):
    import ray
    from ray import serve

    from hachimi_ray.serve.deploy.api_key import deployed_key_digest

    key, url = "only-serve-run-has-it", f"http://127.0.0.1:{cluster.port}/gpu"
    kinds = {"head": {"resources": {"CPU": 2}, "max_workers": 0}, "gpu": {"resources": {"GPU": 1}, "max_workers": 2}}
    autoscaler = Path.home() / "ray_bootstrap_config.yaml"
    autoscaler.write_text(yaml.safe_dump({"head_node_type": "head", "available_node_types": kinds}))
    request.addfinalizer(lambda: autoscaler.write_text("{}"))
    args = {"model": str(tiny_model), "precision": "fp32", "gpus_per_replica": 1, "max_replicas": 2}
    application = {"name": "gpu", "route_prefix": "/gpu", "import_path": "hachimi_ray.serve.app:build", "args": args}
    config = {"http_options": {"host": "127.0.0.1", "port": cluster.port}, "applications": [application]}
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    with (output := tmp_path / "output").open("w") as log:
        command = [Path(sys.executable).with_name("serve"), "run", "--address", cluster.nodes.address, file]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HACHIMIMT_API_KEY": key})
    request.addfinalizer(process.kill)  # after Ctrl-C, it would shut down the other tests' applications
    wait_for(lambda: (app := serve.status().applications.get("gpu")) and app.deployments, pause=0.5)
    with ray_private.with_minimal_agent():  # on a busy machine, the full one takes longer than its node waits
        node = cluster.nodes.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20)
    request.addfinalizer(lambda: (serve.delete("gpu"), cluster.nodes.remove_node(node)))
    wait_for(lambda: serve.status().applications["gpu"].status == "RUNNING", pause=0.5)

    assert Client(url, api_key=key).pooled("a red fox").shape == (1, 128)
    assert httpx2.post(f"{url}/v1/encode", json={"prompts": "a red fox"}, timeout=60).status_code == 401
    logs = [output, *(log for log in cluster.logs.rglob("*") if log.is_file())]
    assert [log for log in logs if key.encode() in log.read_bytes()] == [] and key not in str(serve.status())

    process.kill()
    process.wait()
    with pytest.raises(InputError, match=r"Can't tell whether HACHIMIMT_API_KEY was set for `serve run`"):
        ray.get(ray.remote(num_cpus=0)(deployed_key_digest).remote(no_auth=False))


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
    from hachimi_ray.serve.deploy.head import wait_explanation

    text = wait_explanation("sdxl", Pool(1, 1, 4, cpus=0, gpus=0.5), {"CPU": 8, "GPU": 0.25})
    assert "0.5 GPU (0.25 free in the cluster)." in text and "gpus_per_replica" in text and "CPU" not in text
