"""Helpers for the tests that run `encode_dataset` and `read_store` on a cluster. Ray's workers import this module."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def hold(batch, folder):
    """A stage that lets the first rows pass, and holds the others until the file `go` exists."""
    import ray

    if int(batch["id"][0]) >= 16:
        temporary = folder / uuid.uuid4().hex
        temporary.write_text(json.dumps({"node": ray.get_runtime_context().get_node_id()}))
        temporary.rename(temporary.with_suffix(".held"))
        while not (folder / "go").exists():
            time.sleep(0.05)
    return batch


def losing_a_node(cluster, folder, consume):
    """The result of `consume`. One of the two worker nodes is lost while work is held on both."""
    from tests.batch.actors import events
    from tests.processes import wait_for

    with ThreadPoolExecutor() as threads:
        result = threads.submit(consume)
        try:
            wait_for(lambda: result.done() or len({event["node"] for event in events(folder, "held")}) == 2)
            assert not result.done(), result.result()
            cluster.lose(cluster.workers[0])
        finally:
            (folder / "go").touch()
        return result.result()


def assert_as_diffusers(rows, prompts, model):
    import torch

    from tests.reference import reference_encode, reference_pipeline, worst_row_error

    rows = sorted(rows, key=lambda row: int(row["id"]))
    assert [(int(row["id"]), row["prompt"]) for row in rows] == list(enumerate(prompts))
    expected = reference_encode(reference_pipeline(model), prompts)
    for name, reference in zip(("text_embeds", "pooled_text_embeds"), expected, strict=True):
        assert worst_row_error(torch.from_numpy(np.stack([row[name] for row in rows])), reference) < 1e-3
