"""Refusing paths that the workers don't share with the driver."""

import contextlib
import os
import socket
from collections.abc import Sequence
from unittest import mock

from hachimi_ray.batch.scratch import Scratch
from hachimi_ray.cluster.connect import in_submitted_job
from hachimi_ray.cluster.tasks import Outcome, captured
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import ModelOptions

Needed = tuple[Location, str]  # a file, and what the user calls it

_PROBE_SECONDS = 60


def refuse_output_in_job_folder(out: str) -> None:
    if not in_submitted_job() or is_uri(out):
        return
    if not os.path.isabs(os.path.expanduser(out)) or "/runtime_resources/working_dir_files/" in Location(out).path:
        raise InputError(
            f"A Ray job runs in a temporary copy of its folder, so the output {out} would be lost. "
            "Give an absolute path that every node shares, or a URI such as s3://bucket/store."
        )


def needed_paths(root: Location, scratch: Scratch, model: ModelOptions) -> list[Needed]:
    """The store and the local paths that every actor opens. In `model`, what is not absolute is a hub id or a URI."""
    needed = [(scratch.marker, f"the output folder {root}")]
    adapters = [path if os.path.exists(path) else path.rpartition(":")[0] for path in model.lora]
    paths = (model.model, model.tokenizer or "", *adapters, *model.embedding)
    return needed + [(Location(path), path) for path in paths if os.path.isabs(path)]


def require_here(paths: Sequence[Needed]) -> None:
    for file, name in paths:
        unseen = f"The node {socket.gethostname()} can't see {name}"
        try:
            found = os.path.exists(file.path) if file.is_local else file.exists()
        except OSError as error:
            raise HachimiError(
                f"{unseen}: {error}. Once that is put right, run again: finished shards are kept."
            ) from None
        if not found:
            raise InputError(
                f"{unseen}. Put it on a file system that every node mounts at the same path, "
                "or on object storage that they all reach, such as s3://bucket/name."
            )


def require_everywhere(paths: Sequence[Needed], environment: dict[str, str]) -> None:
    """Ask the nodes that are there now. Those that join later check before they work."""
    import ray

    def probe() -> Outcome:
        # Retries must end in time for the answer to be heard.
        with (
            mock.patch.dict(os.environ, environment, HACHIMIMT_RETRY_SECONDS=str(_PROBE_SECONDS / 3)),
            captured() as outcome,
        ):
            require_here(paths)
        return outcome

    here = ray.get_runtime_context().get_node_id()
    probes = [
        ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]})(probe).remote()
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and {"CPU", "GPU"} & node["Resources"].keys()
    ]
    answered, silent = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_SECONDS)
    for reference in silent:
        ray.cancel(reference)
    for reference in answered:
        with contextlib.suppress(ray.exceptions.RayError):  # the node has gone
            ray.get(reference).unwrap()
