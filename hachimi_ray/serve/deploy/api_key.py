"""Finds the API key of an application that Serve builds from a config file.

Serve builds it in a worker, which has the environment of `ray start` and not that of `serve run`. Nothing in a config
can carry a key either, because Serve logs and shows all of it. And Serve does not build an unchanged config again, so
a running application has to look out for a later `serve run` itself.
"""

import subprocess
from dataclasses import dataclass

import psutil
import ray
from ray import serve

from hachimi_ray.client import API_KEY_VARIABLE
from hachimi_ray.cluster import ray_private
from hachimi_ray.errors import InputError
from hachimi_ray.serve.http.gate import UNKNOWN_KEY, api_key_digest

_READ_SECONDS = 120  # a task would wait forever for a node that has gone


def deployed_key_digest(no_auth: bool) -> bytes | None:
    """The hash of the key that was set for `serve run`, or else of the one that this process has."""
    own, driver = api_key_digest(), ray_private.serve_run_driver()
    if driver is None:
        return own
    digest = _key_digest_of(driver)
    if digest == UNKNOWN_KEY and own is None and not no_auth:
        raise InputError(
            f"Can't tell whether {API_KEY_VARIABLE} was set for `serve run`, because that command has ended or belongs "
            "to another user. Run it without --non-blocking as the user of `ray start`, or set the key for "
            "`ray start`. To serve without a key, put `no_auth: true` in the config's args."
        )
    return updated_key(own, digest, no_auth)


def updated_key(digest: bytes | None, later: bytes | None, no_auth: bool = False) -> bytes | None:
    """A later key replaces an earlier one, and nothing else does: a server that had a key never becomes open."""
    if later not in (None, UNKNOWN_KEY):
        return later
    if digest not in (None, UNKNOWN_KEY):
        return digest
    return None if no_auth else later


@dataclass
class LaterKey:
    """Follows the `serve run` commands that submit an application's config again."""

    submitted: float  # by the clock of Serve's controller
    driver: ray_private.Driver | None
    digest: bytes | None = None

    @classmethod
    def from_now(cls) -> "LaterKey | None":
        """None if a program builds the application, and not Serve from a config."""
        if ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
            return None
        times = (application.last_deployed_time_s for application in serve.status().applications.values())
        return cls(max(times, default=0), ray_private.serve_run_driver())

    def notice(self, submitted: float) -> None:
        """A `serve run` of another application leaves this one's time as it was, and `serve deploy` has no driver."""
        if submitted > self.submitted:
            if (driver := ray_private.serve_run_driver()) and driver != self.driver:
                try:
                    later = _key_digest_of(driver)
                except (InputError, ray.exceptions.RayError):  # the key is not valid, or its node has gone
                    later = UNKNOWN_KEY
                self.digest = updated_key(self.digest, later)
            self.submitted, self.driver = submitted, driver


def _key_digest_of(driver: ray_private.Driver) -> bytes | None:
    """Only the hash leaves the driver's node."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == driver.address]
    if not nodes:
        return UNKNOWN_KEY
    task = ray.remote(num_cpus=0, max_calls=1, label_selector={"ray.io/node-id": nodes[0]})(_read_key_digest)
    digest: bytes | None = ray.get(task.remote(driver), timeout=_READ_SECONDS)
    return digest


def _read_key_digest(driver: ray_private.Driver) -> bytes | None:
    try:
        process = psutil.Process(driver.pid)
        environment = process.environ()
        is_driver = subprocess.list2cmdline(process.cmdline()) == driver.command  # process ids are reused
    except psutil.Error:
        return UNKNOWN_KEY
    return api_key_digest(environment) if is_driver else UNKNOWN_KEY
