"""Checks that the workers can see the same files as the driver."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Sequence

from hachimi_ray.checkpoint.adapters.inversion_file import split_token
from hachimi_ray.checkpoint.adapters.lora_file import split_scale
from hachimi_ray.cluster.connect import in_submitted_job, temporary_environment
from hachimi_ray.cluster.tasks import TaskResult, captured
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import ModelOptions

SharedPath = tuple[Location, str]  # a file, and its name in error messages

_PROBE_SECONDS = 60


def refuse_output_in_job_folder(out: str) -> None:
    if not in_submitted_job() or is_uri(out):
        return
    if not os.path.isabs(os.path.expanduser(out)) or "/runtime_resources/working_dir_files/" in Location(out).path:
        raise InputError(
            f"A Ray job runs in a temporary copy of its folder, so the output {out} would be lost. "
            "Give an absolute path that every node shares, or a URI such as s3://bucket/store."
        )


def with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """Make the model's local paths absolute, because a worker's working directory differs from the driver's."""

    def absolute(text: str) -> str:
        return text if is_uri(text) else os.path.abspath(os.path.expanduser(text))

    def unless_hub_id(text: str) -> str:
        return absolute(text) if os.path.exists(os.path.expanduser(text)) else text

    def before_token(text: str) -> str:
        path, token = split_token(text)
        return absolute(path) if token is None else f"{absolute(path)}:{token}"

    return dataclasses.replace(
        options,
        model=unless_hub_id(options.model),
        tokenizer=options.tokenizer and unless_hub_id(options.tokenizer),
        encoder_file=tuple(map(absolute, options.encoder_file)),
        lora=tuple(map(absolute, options.lora)),
        embedding=tuple(map(before_token, options.embedding)),
    )


def model_paths(model: ModelOptions) -> list[SharedPath]:
    """The local paths that every actor opens. After `with_absolute_paths`, all else is a hub id or a URI."""
    adapters = [split_scale(lora)[0] for lora in model.lora] + [split_token(each)[0] for each in model.embedding]
    paths = (model.model, model.tokenizer or "", *model.encoder_file, *adapters)
    return [(Location(path), path) for path in paths if os.path.isabs(path)]


def require_here(paths: Sequence[SharedPath]) -> None:
    for file, name in paths:
        unseen = f"The node {socket.gethostname()} can't see {name}"
        try:
            found = os.path.exists(file.path) if file.is_local else file.exists()
        except OSError as error:
            raise HachimiError(f"{unseen}: {error}. Once that is fixed, run again: finished shards are kept.") from None
        if not found:
            raise InputError(
                f"{unseen}. Put it on a file system that every node mounts at the same path, "
                "or on object storage that they all reach, such as s3://bucket/name."
            )


def require_everywhere(paths: Sequence[SharedPath], environment: dict[str, str]) -> None:
    """Check on every node that is alive now. A node that joins later checks before it does any work."""
    import ray

    def probe() -> TaskResult:
        # Retries must end before the driver stops waiting for the answer.
        short_retries = {"HACHIMIMT_RETRY_SECONDS": str(_PROBE_SECONDS / 3)}
        with temporary_environment(environment | short_retries), captured() as result:
            require_here(paths)
        return result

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
        with contextlib.suppress(ray.exceptions.RayError):  # the node was lost
            ray.get(reference).unwrap()
