"""Runs Ray's autoscaler as the head node would, until one worker of each named GPU type is set up.

python autoscaler.py HEAD_INSTANCE_ID GPU_TYPE...

Only Ray's control store is a stand-in: it reports an idle head, and one waiting request for each GPU type.
"""

import logging
import os
import sys
import time

from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply, NodeStatus

HEAD_ADDRESS = "head.invalid"


class ControlStore:
    address = f"{HEAD_ADDRESS}:6379"

    def __init__(self, head, gpu_types):
        self.reply = GetClusterResourceStateReply()
        state, cores = self.reply.cluster_resource_state, {"CPU": 8, "node:__internal_head__": 1}
        node = state.node_states.add(node_id=b"h" * 28, instance_id=head, ray_node_type_name="head")
        node.status = NodeStatus.RUNNING
        node.total_resources.update(cores)
        node.available_resources.update(cores)
        for name in gpu_types:
            request = state.pending_resource_requests.add(count=1).request
            request.resources_bundle.update({"GPU": 1, f"accelerator_type:{name}": 0.001})

    def get_cluster_resource_state(self):
        return self.reply.SerializeToString()


class StopAtFailure(logging.Handler):
    """The autoscaler only logs its failures, and tries again for ever."""

    def emit(self, record):
        if record.levelno >= logging.ERROR or "failed" in record.getMessage().lower():
            print(self.format(record), flush=True)
            os._exit(1)


def main(head, *gpu_types):
    logger = logging.getLogger("ray.autoscaler")
    logger.setLevel(logging.INFO)
    logger.addHandler(StopAtFailure())
    reader = FileConfigReader(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    autoscaler = Autoscaler("test", reader, ControlStore(head, gpu_types))
    provider = autoscaler._cloud_instance_provider.v1_provider
    while len(provider.non_terminated_nodes({"ray-node-status": "up-to-date"})) <= len(gpu_types):
        autoscaler.update_autoscaling_state()
        time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
