"""Everything that this package takes from Ray's private API, because Ray has no public equivalent.

Any release of Ray may change these, so the dependency is held to one minor version. Each function has a test in
tests/cluster/test_ray_private.py: run it first when you upgrade Ray. Ray is imported inside the functions, because
it reads its settings from the environment on import.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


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
