"""The nodes that a cluster has, and those that it may gain."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from hachimi_ray.cluster.sizing import Nodes

# A new account's quota is 0, and Ray's autoscaler then retries for ever without telling the job.
GPU_QUOTA_HINT = (
    'If no node comes on AWS, check the EC2 quota "All G and VT Spot Instance Requests", which is 0 in a new account.'
)


def cluster_nodes() -> tuple[list[Nodes], list[Nodes] | None]:
    """Those that are alive, and what `possible_nodes` says."""
    import ray

    return [_shape(node["Resources"], 1) for node in ray.nodes() if node["Alive"]], possible_nodes()


def possible_nodes() -> list[Nodes] | None:
    """The most that the autoscaler may bring: none without one, and None where its limits can't be read.

    Ray has no call for this. `ray up` leaves its configuration on the head, and both it and KubeRay
    name each node's type in the environment.
    """
    file = Path.home() / "ray_bootstrap_config.yaml"
    config = yaml.safe_load(file.read_text()) if file.is_file() else None
    if config and "available_node_types" in config:
        most = config.get("max_workers", math.inf)
        return [
            _shape(
                kind.get("resources", {}), min(kind.get("max_workers", most), most) + (name == config["head_node_type"])
            )
            for name, kind in config["available_node_types"].items()
        ]
    return None if {"RAY_NODE_TYPE_NAME", "RAY_CLOUD_INSTANCE_ID"} & os.environ.keys() else []


def _shape(resources: dict[str, Any], count: float) -> Nodes:
    return Nodes(resources.get("CPU", 0), resources.get("GPU", 0), resources.get("memory") or math.inf, count)
