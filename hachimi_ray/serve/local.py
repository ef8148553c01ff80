"""A server on this machine: an embedded Ray, from start-up to a drained stop."""

import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import httpx2

from hachimi_ray import errors
from hachimi_ray.cluster.connect import connect
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.deploy.proxy import LOOPBACK, find_haproxy, haproxy_environment, reserve_address
from hachimi_ray.serve.http.gate import api_key_digest, warn_if_exposed
from hachimi_ray.serve.options import DRAIN_SECONDS, ServeOptions

logger = logging.getLogger(__name__)

_NAME = "hachimi"
_ROUTING_SECONDS = 60
_SETTINGS = {
    "RAY_worker_niceness": "0",  # Ray would put its workers behind every other program
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # a busy machine needs more than 5
    # Ray's housekeeping interrupts the encoder's threads, and nobody can scrape a private Ray.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_enable_metrics_collection": "0",
}


def serve_until_stopped(
    model: ModelOptions, options: ServeOptions, host: str, port: int, on_ready: Callable[[str], None]
) -> None:
    """A KeyboardInterrupt stops it. Call from a process that has not imported Ray Serve."""
    with contextlib.ExitStack() as stack:
        # What can be refused is refused before Ray's seconds of start-up.
        api_key_digest()
        host, port = reserve_address(host, port, stack)
        open_checkpoint(model)
        warn_if_exposed(host)
        reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"

        stdout = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # where Ray prints notices, such as a death
        serve_host = _choose_proxy(host, port, stack)
        stack.enter_context(_serving())
        _deploy(model, options, serve_host, port)
        _wait_until_routed(url)
        try:
            with contextlib.redirect_stdout(stdout):
                on_ready(url)
            threading.Event().wait()
        except KeyboardInterrupt:
            logger.info("Stopping once the accepted requests are answered. Interrupt again to stop now.")
        _drain()


def _choose_proxy(host: str, port: int, until: contextlib.ExitStack) -> str:
    """Sets the environment that chooses the proxy, and returns the host that Serve is to be given."""
    until.enter_context(mock.patch.dict(os.environ, _SETTINGS | dict(os.environ)))
    if not (haproxy := find_haproxy()):
        os.environ["RAY_SERVE_ENABLE_HA_PROXY"] = "0"
        return host
    # Not under TMPDIR: the path of a Unix socket has about 100 characters, and Ray adds 70.
    folder = until.enter_context(tempfile.TemporaryDirectory(prefix="hachimi-", dir="/tmp", ignore_cleanup_errors=True))
    os.environ.update(haproxy_environment(haproxy, Path(folder), host, port, until))
    return LOOPBACK


@contextlib.contextmanager
def _serving() -> Iterator[None]:
    logger.info("Starting Ray.")
    with contextlib.ExitStack() as silence, connect("local"):
        from ray import serve

        logging.getLogger("ray.serve").disabled = True
        try:
            yield
        finally:
            silence.enter_context(contextlib.redirect_stdout(io.StringIO()))  # Ray reports each actor that it ends
            serve.shutdown()


def _deploy(model: ModelOptions, options: ServeOptions, host: str, port: int) -> None:
    from ray import serve
    from ray.exceptions import RayError

    from hachimi_ray.serve.app import application

    app = application(model, options, embedded=True)
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
        logger.info("Loading the encoders. Logs are in %s", _log_folder())
        serve.run(app, name=_NAME)
    except (RuntimeError, RayError, TimeoutError) as error:
        if "failed to start their listeners" in str(error):  # HAProxy's words
            raise InputError(f"Another program took port {port} while Ray started. Choose another --port.") from None
        raise _unwrap(error) from None


def _wait_until_routed(url: str) -> None:
    """Serve calls an application ready a moment before its proxy knows of it."""
    deadline = time.monotonic() + _ROUTING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError):
            if httpx2.get(f"{url}/health", timeout=_ROUTING_SECONDS, trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise HachimiError(f"The encoders loaded, but {url} does not answer. See the logs in {_log_folder()}")


def _drain() -> None:
    """Deleting an application waits for its requests; shutting Serve down would drop them."""
    from ray import serve

    serve.delete(_NAME, _blocking=False)  # blocking gives up after a minute
    deadline = time.monotonic() + DRAIN_SECONDS
    while _NAME in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.2)


def _unwrap(error: Exception) -> HachimiError:
    """Serve reports a replica's failure as the text of a traceback."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    if found := re.findall(r"^hachimi_ray\.errors\.(\w+): (.+)$", text, re.MULTILINE):
        kind, message = found[-1]
        return getattr(errors, kind)(message)
    cause = text.rpartition("\n")[2]
    return HachimiError(f"Ray Serve did not start: {cause} See the logs in {_log_folder()}")


def _log_folder() -> str:
    import ray

    return ray._private.worker._global_node.get_logs_dir_path()
