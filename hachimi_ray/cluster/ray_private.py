"""Everything that this package takes from Ray's private API, because Ray has no public equivalent.

Any release of Ray may change these, so the dependency is held to one minor version. Each function has a test in
tests/cluster/test_ray_private.py: run it first when you upgrade Ray. Ray is imported inside the functions, because
it reads its settings from the environment on import.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

HEAD_NODE_RESOURCE = "node:__internal_head__"  # a resource that only the head node has

# Runs the script that follows it on the command line. The agent chooses its modules by trying this import.
_WITHOUT_DASHBOARD = (
    "import runpy, sys; sys.modules['ray.dashboard.optional_deps'] = None; del sys.argv[0], sys.path[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # raises if Ray has renamed it
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*arguments: object, **keywords: object) -> None:
    pass


def without_api_server() -> contextlib.AbstractContextManager[None]:
    """In this block, `ray.init` does not start the dashboard's API server.

    That server takes seconds to start, and it queries cloud metadata addresses to find out where it runs, even when
    the dashboard and usage statistics are turned off.
    """
    from ray._private.node import Node

    return _replaced(Node, "start_api_server", _do_nothing)


@contextlib.contextmanager
def without_monitors() -> Iterator[None]:
    """In this block, `ray.init` starts neither the autoscaler nor the process that copies logs to the driver.

    An embedded Ray uses neither, and together they take about 2.5 s of CPU time and 160 MB.
    """
    from ray._private.node import Node

    with _replaced(Node, "start_monitor", _do_nothing), _replaced(Node, "start_log_monitor", _do_nothing):
        yield


@contextlib.contextmanager
def with_minimal_agent() -> Iterator[None]:
    """In this block, `ray.init` starts the node's agent as if Ray had been installed without its dashboard.

    The full agent takes a fixed port, without which another cluster on this machine can't accept jobs, and it logs a
    traceback every second while there is no API server.
    """
    from ray._private import ray_constants, services, utils

    python_for = services._build_python_executable_command_memory_profileable

    def command(component: str, *arguments: Any, **keywords: Any) -> list[str]:
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return [*python_for(component, *arguments, **keywords), *(["-c", _WITHOUT_DASHBOARD] if is_agent else [])]

    with (
        _replaced(utils, "get_dashboard_dependency_error", ImportError),
        _replaced(services, "_build_python_executable_command_memory_profileable", command),
    ):
        yield


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """In this block, `ray.init` binds to loopback even if Ray was imported before the environment asked for that."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_error_printer() -> contextlib.AbstractContextManager[None]:
    """In this block, `ray.init` does not start the thread that reports every lost worker on standard output."""
    from ray._private import worker

    return _replaced(worker, "listen_error_messages", _do_nothing)


def forget_auth_token() -> None:
    """Make Ray read its token from the environment again. It caches the first one for the life of the process."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def set_blocks_ahead(context: Any, blocks: int) -> None:
    """Set how many blocks a Ray Data task may yield before it waits for the driver to collect them."""
    context._max_num_blocks_in_streaming_gen_buffer = blocks


def serve_http_host() -> str | None:
    """The host that the cluster's Serve instance listens on, or None if Serve is not running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client.http_config.host if client else None


class Driver(NamedTuple):
    address: str
    pid: int
    command: str


def serve_run_driver() -> Driver | None:
    """In a worker, the latest `serve run` on this cluster, which may have ended. A driver deploys for itself."""
    from ray._private import state, worker

    if worker.global_worker.mode != worker.WORKER_MODE:
        return None
    jobs = [job for job in state.jobs() if re.search(r"\bserve(\.scripts)?\"? run ", job["Entrypoint"])]
    job = max(jobs, key=lambda job: job["StartTime"], default=None)
    return job and Driver(job["DriverIPAddress"], job["DriverPid"], job["Entrypoint"])


def keep_replica_grpc_on(host: str) -> None:
    """Bind this replica's gRPC port to `host`. Serve opens it on every interface, even if Ray is on loopback."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))


def haproxy_config_edits(loopback: str, host: str, port: int) -> str:
    """A `sed -E` script that corrects the HAProxy configuration that Serve writes when it is told to use `loopback`.

    Serve has no setting for the address of HAProxy's metrics and status pages, and it binds the replicas to the same
    host as the public port. It also answers 404 while the application starts or drains, which clients do not retry.
    After these edits only `port` listens on `host`, and those answers are 503.
    """
    unavailable = "status 503 content-type text/plain string Unavailable hdr Retry-After 1"
    # Serve's own proxy, behind HAProxy, also answers 404. The API's 404s differ from those by being JSON.
    from_serve = "{ status 404 } !{ res.hdr(content-type) -m sub json }"
    edits = [
        rf"s/^( *bind) \*?:/\1 {loopback}:/",
        rf"s|^( *)bind {loopback}:{port}$|\1bind {host}:{port}\n\1http-response return {unavailable} if {from_serve}|",
        rf"s|^( *http-request return) status 404 .*|\1 {unavailable}|",
    ]
    return "; ".join(edits)
