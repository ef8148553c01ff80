"""Each private name of Ray's that the package uses still does what it is used for. Run this after upgrading Ray."""

import inspect
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hachimi_ray.cluster import connect, ray_private
from hachimi_ray.errors import HachimiError

pytestmark = pytest.mark.ray

# Ray is imported first and without the loopback setting, as in a program that calls `extract()` later.
EMBEDDED = """
import json, os, pathlib, threading, time
os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
import psutil, ray
from hachimi_ray.cluster.connect import connect

with connect(None):
    context = ray.get_runtime_context()
    agent_log = pathlib.Path(context.get_temp_dir(), context.get_session_name(), "logs", "dashboard_agent.log")
    while "check_parent" not in agent_log.read_text():  # the last thing that the agent starts
        time.sleep(0.1)
    time.sleep(1.5)
    children = psutil.Process().children(recursive=True)
    print(json.dumps({
        "node": ray.util.get_node_ip_address(),
        "resources": list(ray.cluster_resources()),
        "commands": [" ".join(child.cmdline()) for child in children],
        "listening": [each.laddr.ip for p in children for each in p.net_connections() if each.status == "LISTEN"],
        "ports": [each.laddr.port for p in children for each in p.net_connections() if each.status == "LISTEN"],
        "agent": agent_log.read_text(),
        "threads": [thread.name for thread in threading.enumerate()],
    }))
"""


class TestEmbeddedRay:
    @pytest.fixture(scope="class")
    @staticmethod
    def seen(tmp_path_factory):
        home = tmp_path_factory.mktemp("home")
        # If the API server did start, this file would keep it from querying cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(home))
            return json.loads(subprocess.check_output([sys.executable, "-c", EMBEDDED], timeout=300))

    def test_it_starts_no_api_server(self, seen):
        assert any("gcs_server" in command for command in seen["commands"])
        assert not any("dashboard.py" in command for command in seen["commands"])

    def test_it_starts_no_monitors(self, seen):
        assert not any("monitor.py" in command for command in seen["commands"])

    def test_it_leaves_the_port_for_submitting_jobs_to_other_clusters(self, seen):
        from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT

        assert DEFAULT_DASHBOARD_AGENT_LISTEN_PORT not in seen["ports"]
        assert "http server" not in seen["agent"].lower()  # it would say so if another Ray had the port

    def test_its_agent_logs_no_traceback(self, seen):
        assert "Traceback" not in seen["agent"]

    def test_its_head_has_the_resource_that_names_it(self, seen):
        assert ray_private.HEAD_NODE_RESOURCE in seen["resources"]

    def test_it_is_on_loopback_even_if_ray_was_imported_earlier(self, seen):
        assert seen["node"] == "127.0.0.1"
        assert {address.removeprefix("::ffff:") for address in seen["listening"]} == {"127.0.0.1"}

    def test_it_has_no_thread_that_prints_lost_workers(self, seen):
        from ray._private import worker

        assert '"ray_listen_error_messages"' in inspect.getsource(worker.connect)
        assert "ray_listen_error_messages" not in seen["threads"]


def test_a_forgotten_token_is_read_from_the_environment_again(monkeypatch):
    from ray._raylet import AuthenticationTokenLoader

    def header_with(token):
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        return str(AuthenticationTokenLoader.instance().get_token_for_http_header(ignore_auth_mode=True))

    ray_private.forget_auth_token()
    try:
        assert "first" in header_with("first") and "first" in header_with("second")
        ray_private.forget_auth_token()
        assert "second" in header_with("second")
    finally:
        ray_private.forget_auth_token()


def test_the_blocks_ahead_are_a_setting_that_ray_data_reads():
    from ray.data import DataContext
    from ray.data._internal.execution.operators import task_pool_map_operator

    context = DataContext.get_current().copy()
    before = dict(vars(context))
    ray_private.set_blocks_ahead(context, 32)
    (name,) = [name for name, value in before.items() if vars(context)[name] is not value]
    assert getattr(context, name) == 32 and f"data_context.{name}" in inspect.getsource(task_pool_map_operator)


def test_the_host_of_serve_comes_from_its_client(monkeypatch):
    from ray.serve import HTTPOptions, context
    from ray.serve._private.client import ServeControllerClient

    client = ServeControllerClient.__new__(ServeControllerClient)
    client._http_config = HTTPOptions(host="127.0.0.9")
    for running, host in ((client, "127.0.0.9"), (None, None)):
        # The real function would join any Ray that it finds on this machine.
        monkeypatch.setattr(context, "_connect", lambda *arguments, running=running: running)
        assert ray_private.serve_http_host() == host


def test_the_latest_serve_run_comes_from_the_table_of_jobs(monkeypatch):
    from ray._private import state, worker

    commands = ["python /bin/serve run a.yaml", 'python "/my venv/serve" run b.yaml', "python observe run c.yaml"]
    jobs = [
        {"Entrypoint": command, "StartTime": number, "DriverIPAddress": "127.0.0.1", "DriverPid": number}
        for number, command in enumerate(commands)
    ]
    assert all(f'"{name}"' in inspect.getsource(state.GlobalState.job_table) for name in jobs[0])
    monkeypatch.setattr(state, "jobs", lambda: jobs)
    monkeypatch.setattr(worker.global_worker, "mode", worker.WORKER_MODE)
    assert ray_private.serve_run_driver() == ("127.0.0.1", 1, commands[1])
    monkeypatch.setattr(worker.global_worker, "mode", worker.SCRIPT_MODE)
    assert ray_private.serve_run_driver() is None


def test_a_replicas_grpc_port_takes_the_given_host(monkeypatch):
    from ray.serve._private import replica

    (address,) = re.findall(r'add_port_to_grpc_server\(self._server, "(.*)"\)', inspect.getsource(replica))
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)  # restores it afterwards
    ray_private.keep_replica_grpc_on("127.0.0.1")
    server = SimpleNamespace(add_insecure_port=lambda address: address)
    assert replica.add_port_to_grpc_server(server, address) == "127.0.0.1:0"


@pytest.mark.skipif(sys.platform != "linux", reason="Ray brings HAProxy on Linux only")
def test_the_edits_of_serves_haproxy_template_leave_one_public_port_and_no_404():
    from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE

    config = HAPROXY_CONFIG_TEMPLATE
    for name, value in {"frontend_host": "127.0.0.1", "frontend_port": "8000"}.items():
        config = config.replace(f"{{{{ config.{name} }}}}", value)
    script = ray_private.haproxy_config_edits("127.0.0.1", "0.0.0.0", 8000)
    edited = subprocess.check_output(["sed", "-E", script], input=config, text=True)
    binds = re.findall(r"^ *bind (.*)$", edited, re.MULTILINE)
    # The gRPC front end is only written when Serve's gRPC proxy is turned on.
    assert [bind for bind in binds if not re.match(r"127\.0\.0\.1:|unix@|\{\{ config.grpc", bind)] == ["0.0.0.0:8000"]
    assert "return status 404" in config and "return status 404" not in edited


@pytest.mark.parametrize("address", ["ray://me:s3cret@127.0.0.1:10001", "me:s3cret@127.0.0.1:no-port"])
def test_a_refused_address_is_shown_without_its_secret(address):
    with pytest.raises(HachimiError, match=r"127\.0\.0\.1") as caught:
        connect._join(address)
    assert "s3cret" not in str(caught.value)
