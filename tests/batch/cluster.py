"""A Ray cluster on this machine whose worker nodes can be lost."""

import contextlib

import psutil


class Cluster:
    def __init__(self):
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 100 << 20}
        self.ray = Cluster(initialize_head=True, head_node_args=head | {"include_log_monitor": False})
        self.workers = []

    def grow(self, size):
        while len(self.workers) < size:
            self.workers.append(self.ray.add_node(num_cpus=1, num_gpus=1, object_store_memory=100 << 20, wait=False))
        self.ray.wait_for_nodes(timeout=180)

    def lose(self, node):
        self.workers.remove(node)
        processes = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        self.ray.remove_node(node, allow_graceful=False)
        for process in processes:  # they would outlive their raylet for a moment, as none does a lost machine
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
