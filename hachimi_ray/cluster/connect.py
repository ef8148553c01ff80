"""Joins a Ray cluster, or starts an embedded one: a private Ray on this machine that lasts as long as the job."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.watchdog import watchdog
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.hardware import auto_all_gpus_by_default, resolve_gpu_indices
from hachimi_ray.hardware.probe import available_cpus, cuda_device_count, unusable_gpu_advice
from hachimi_ray.location import redact

logger = logging.getLogger(__name__)

# Ray reads these when it is imported or started.
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on every system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy program starves the actors
    # These reports only serve dashboards and other nodes, and each one stalls all threads of a CPU encoder.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers already use this interpreter
}
# Credentials are left out: a runtime environment is shown to everyone who can see the cluster.
_FORWARDED = ("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_REGION", "HF_ENDPOINT", "HF_HUB_OFFLINE")
_PER_NODE = ("HACHIMIMT_CACHE", "HACHIMIMT_API_KEY")


def forwarded_environment(*, cpu_only: bool) -> dict[str, str]:
    """The variables to copy from the driver to its workers. An existing cluster's workers don't inherit them."""
    values = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith("HACHIMIMT_") and name not in _PER_NODE) or name in _FORWARDED
    }
    if cpu_only:
        values["CUDA_VISIBLE_DEVICES"] = ""  # Ray does not hide GPUs from a worker that requests none
    # When torch can't use a GPU, CTranslate2 uses it only if the user made it visible, not if Ray did.
    set_by_user = os.environ.get("CUDA_VISIBLE_DEVICES") and not in_submitted_job()
    return values | {"HACHIMIMT_GPUS_FROM_RAY": "0" if set_by_user else "1"}


def adopt_environment(environment: Mapping[str, str]) -> None:
    """In a worker, take on `forwarded_environment`. A runtime environment would cost each task a new process."""
    os.environ.update(environment)


def in_submitted_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def _connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def uses_existing_cluster(address: str | None) -> bool:
    return (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or _connected()


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[bool]:
    """Yields whether Ray is embedded. A connection that the caller already has is used and left open."""
    if _connected():
        yield False
        return
    embedded = not uses_existing_cluster(address)
    # Ray's core writes warnings about Ray Data's internals directly to the driver's terminal.
    quiet = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    settings = quiet | (_EMBEDDED | _visible_gpus() if embedded else {})
    with temporary_environment(settings), contextlib.ExitStack() as stack:
        with _own_sigterm_handler(), _without_stderr(), ray_private.without_error_printer():
            import ray

            if embedded:
                stack.enter_context(_own_token())
                marked = stack.enter_context(watchdog())
                stack.callback(ray.shutdown)
                with temporary_environment(marked):
                    _start()
            else:
                stack.callback(ray.shutdown)
                _join(address or os.environ["RAY_ADDRESS"])
        yield embedded


def log_folder() -> str:
    """Ray's, on this node."""
    import ray

    context = ray.get_runtime_context()
    return os.path.join(context.get_temp_dir(), context.get_session_name(), "logs")


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """Ray installs a SIGTERM handler that exits silently. Restore the caller's, and pass it any signal missed."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        yield
    except SystemExit as stop:
        if stop.code == signal.SIGTERM and signal.getsignal(signal.SIGTERM) is not handler:
            handler(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Ray's core prints its settings directly to file descriptor 2, bypassing `sys.stderr`."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Use a one-off authentication token. Otherwise Ray would save one in the user's home folder."""
    with temporary_environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        ray_private.forget_auth_token()
        try:
            yield
        finally:
            ray_private.forget_auth_token()


def _start() -> None:
    import ray

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with (
        ray_private.without_api_server(),
        ray_private.without_monitors(),
        ray_private.with_minimal_agent(),
        ray_private.on_loopback(),
    ):
        try:
            ray.init(
                address="local",
                num_cpus=available_cpus(),
                num_gpus=len(visible.split(",")) if visible and cuda_device_count() else 0,
                object_store_memory=1 << 30,  # tensors never pass through it
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as error:  # Ray raises the base class when a node does not come up
            raise HachimiError(f"Ray did not start on this machine: {error}") from error


def _join(address: str) -> None:
    import ray

    if "://" in address or "@" in address:
        shown = redact(address).rpartition("@")[2]
        raise InputError(
            f"--address takes only a Ray head's HOST:PORT, or `auto` on a cluster's node, not a URL like {shown}. "
            "From outside the cluster, use `ray job submit`."
        )
    try:
        if address != "auto":  # Ray would keep trying for minutes
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise HachimiError(
            f"Can't join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Check the address, or leave it out to run on this machine."
        ) from None


def chosen_gpus() -> list[int]:
    """The indices of the GPUs that a job on this machine uses."""
    asked = os.environ.get("HACHIMIMT_GPU_INDICES")
    count = cuda_device_count()
    return resolve_gpu_indices(count, asked, auto_all=auto_all_gpus_by_default()) if count else []


def report_unchosen_gpus() -> None:
    if (used := len(chosen_gpus())) < (count := cuda_device_count()):
        asked = os.environ.get("HACHIMIMT_GPU_INDICES", "").strip()
        fix = "change HACHIMIMT_GPU_INDICES" if asked else "set HACHIMIMT_AUTO_ALL_GPUS=1"
        logger.info(f"Using {used} of this machine's {count} GPUs; {fix} to use them all.")


def _visible_gpus() -> dict[str, str]:
    if not (chosen := chosen_gpus()):
        if advice := unusable_gpu_advice():
            logger.warning(advice)
        return {}
    report_unchosen_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(cuda_device_count())]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[index] for index in chosen)}


@contextlib.contextmanager
def temporary_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
