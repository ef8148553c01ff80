"""Finds the API key of an application that Serve builds from a config file.

Serve builds it in a worker, which has the environment of `ray start` and not that of `serve run`. Nothing in a config
can carry a key either, because Serve logs and shows all of it.
"""

import subprocess

import psutil
import ray

from hachimi_ray.client import API_KEY_VARIABLE
from hachimi_ray.cluster import ray_private
from hachimi_ray.errors import InputError
from hachimi_ray.serve.http.gate import api_key_digest


def deployed_key_digest(no_auth: bool) -> bytes | None:
    """The hash of the key that was set for `serve run`, or else of the one that this process has."""
    own, driver = api_key_digest(), ray_private.serve_run_driver()
    if driver is None:
        return own
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == driver.address]
    is_read, digest = False, None
    if nodes:
        task = ray.remote(num_cpus=0, max_calls=1, label_selector={"ray.io/node-id": nodes[0]})(_key_digest_of)
        is_read, digest = ray.get(task.remote(driver))
    if not is_read and own is None and not no_auth:
        raise InputError(
            f"Can't tell whether {API_KEY_VARIABLE} was set for `serve run`, because that command has ended or belongs "
            "to another user. Run it without --non-blocking as the user of `ray start`, or set the key for "
            "`ray start`. To serve without a key, put `no_auth: true` in the config's args."
        )
    return digest or own


def _key_digest_of(driver: ray_private.Driver) -> tuple[bool, bytes | None]:
    """Whether the driver's environment could be read, and the hash of its key. Only the hash leaves its node."""
    try:
        process = psutil.Process(driver.pid)
        environment = process.environ()
        is_driver = subprocess.list2cmdline(process.cmdline()) == driver.command  # process ids are reused
    except psutil.Error:
        return False, None
    return is_driver, api_key_digest(environment) if is_driver else None
