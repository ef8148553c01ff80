"""Runs `hachimi serve` on an embedded Ray: start-up, serving, and a graceful stop."""

import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2

from hachimi_ray import errors
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import connect, log_folder, temporary_environment
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.deploy.proxy import LOOPBACK, find_haproxy, haproxy_environment, reserve_address
from hachimi_ray.serve.http.gate import api_key_digest, refuse_open_server
from hachimi_ray.serve.models.files import checked_lora_dir
from hachimi_ray.serve.options import DRAIN_SECONDS, ServeOptions, named_models

logger = logging.getLogger(__name__)

_NAME = "hachimi"
_ROUTING_SECONDS = 60
_WATCH_SECONDS = 2
_SETTINGS = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # a busy machine needs more than the default 5 s
    # Serve's housekeeping interrupts the encoder's threads, and nobody can scrape a private Ray.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}


def serve_until_stopped(
    model: ModelOptions, options: ServeOptions, host: str, port: int, on_ready: Callable[[str, str], None]
) -> None:
    """Serve until a KeyboardInterrupt, or until no replica can start. This process must not have imported Ray Serve.

    `on_ready` is given the URL, and the default model with its family.
    """
    with contextlib.ExitStack() as stack:
        # Check the arguments first, because Ray takes seconds to start.
        refuse_open_server(host, api_key_digest(), options.no_auth)
        host, port = reserve_address(host, port, stack)
        checked_lora_dir(options.lora_dir)
        served = []
        for name, each in named_models(model, options).items():
            served.append(f"{redact(each.model)} ({open_checkpoint(each).family.name})")
            logger.info("The model %s is %s.", name, served[-1])
        reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"

        stdout = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints notices to standard output
        serve_host = _choose_proxy(host, port, stack)
        stack.enter_context(_serving())
        _deploy(model, options, serve_host, port)
        _wait_until_routed(url)
        try:
            with contextlib.redirect_stdout(stdout):
                on_ready(url, served[0])
            _watch_replicas()
        except KeyboardInterrupt:
            logger.info("Stopping once the accepted requests are answered. Interrupt again to stop now.")
        _drain()


def _choose_proxy(host: str, port: int, until: contextlib.ExitStack) -> str:
    """Sets the environment that chooses the proxy, and returns the host that Serve is to be given."""
    until.enter_context(temporary_environment({name: os.environ.get(name, value) for name, value in _SETTINGS.items()}))
    if not (haproxy := find_haproxy()):
        until.enter_context(temporary_environment({"RAY_SERVE_ENABLE_HA_PROXY": "0"}))
        return host
    # Not under TMPDIR: the path of a Unix socket is limited to about 100 characters, and Ray adds 70.
    folder = until.enter_context(tempfile.TemporaryDirectory(prefix="hachimi-", dir="/tmp", ignore_cleanup_errors=True))
    until.enter_context(temporary_environment(haproxy_environment(haproxy, Path(folder), host, port, until)))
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

    app = application(model, options, embedded=True, key_digest=api_key_digest())
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
        logger.info("Loading the encoders. Logs are in %s", log_folder())
        serve.run(app, name=_NAME)
    except (RuntimeError, RayError, TimeoutError) as error:
        if "failed to start their listeners" in str(error):  # HAProxy's message
            raise InputError(f"Another program took port {port} while Ray started. Choose another --port.") from None
        raise _unwrap(error) from None


def _wait_until_routed(url: str) -> None:
    """Serve reports an application as ready shortly before its proxy can route to it."""
    deadline = time.monotonic() + _ROUTING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError):
            if httpx2.get(f"{url}/health", timeout=_ROUTING_SECONDS, trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise HachimiError(f"The encoders loaded, but {url} does not answer. See the logs in {log_folder()}")


def _watch_replicas() -> None:
    """Serve would go on starting replicas that fail, forever and in silence."""
    from ray import serve
    from ray.exceptions import RayError

    said = None
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            (deployment,) = serve.status().applications[_NAME].deployments.values()
        except (RayError, KeyError):
            raise HachimiError(f"Ray Serve has stopped. See the logs in {log_folder()}") from None
        if "failed to start" not in deployment.message:
            continue
        cause = _unwrap(deployment.message)
        if "times in a row" in deployment.message and not deployment.replica_states.get("RUNNING"):
            raise HachimiError(f"The server has no replica left, and no new one starts. {cause}")
        if str(cause) != said:
            logger.warning("A replica did not start. %s", said := str(cause))


def _drain() -> None:
    """Deleting an application waits for its requests; shutting Serve down would drop them."""
    from ray import serve

    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError):  # each call waits for one minute
            serve.delete(_NAME)
            return


def _unwrap(error: Exception | str) -> HachimiError:
    """Serve reports a replica's failure as the text of a traceback."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    if found := re.findall(r"^hachimi_ray\.errors\.(\w+): (.+)$", text, re.MULTILINE):
        kind, message = found[-1]
        return getattr(errors, kind)(message)
    cause = text.rpartition("\n")[2].removeprefix("hachimi_ray.serve.refusal.Refusal: ")
    return HachimiError(f"Ray Serve did not start: {cause} See the logs in {log_folder()}")
