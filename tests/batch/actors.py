"""Real actors that keep a log and meet a fault on cue. Ray's workers import this module."""

import json
import os
import resource
import signal
import time
import uuid
from pathlib import Path

from hachimi_ray.actor import EncoderActor


class Logged(EncoderActor):
    """Once two shards are written it holds every further one until the file `go` exists."""

    def __init__(self, spec, *, folder, **share):
        super().__init__(spec, **share)
        self.folder = Path(folder)

    def write_shard(self, root, storage, keys, ids, on_batch=None):
        if len(events(self.folder, "wrote")) >= 2:
            self._log("held", keys)
            self.meet_fault()
        size = super().write_shard(root, storage, keys, ids, on_batch)
        self._log("wrote", keys)
        return size

    def meet_fault(self):
        while not (self.folder / "go").exists():
            time.sleep(0.05)

    def _log(self, kind, keys):
        import ray

        entry = {
            "pid": os.getpid(),
            "node": ray.get_runtime_context().get_node_id(),
            "batch_size": self.engine.batch_size,
            "keys": [key.tobytes().hex() for key in keys],
        }
        temporary = self.folder / uuid.uuid4().hex
        temporary.write_text(json.dumps(entry))
        temporary.rename(temporary.with_suffix(f".{kind}"))


class Poisoned(Logged):
    def __init__(self, spec, *, folder, **share):
        if events(folder, "held"):  # its successors need not load torch first
            self.meet_fault()
        super().__init__(spec, folder=folder, **share)

    def meet_fault(self):
        os.kill(os.getpid(), signal.SIGKILL)


class OutOfDisk(Logged):
    def meet_fault(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # a write then fails part of the way through


def events(folder, kind):
    return [json.loads(file.read_text()) for file in Path(folder).glob(f"*.{kind}")]


class HeldInDataset(Logged):
    """For `encode_dataset`. Once two calls are done it holds every further one until the file `go` exists."""

    def encode(self, ids, on_batch=None):
        if len(events(self.folder, "wrote")) >= 2:
            self._log("held", ids)
            self.meet_fault()
        self._log("wrote", ids)
        return super().encode(ids, on_batch)
