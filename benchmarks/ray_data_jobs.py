"""Ray Data programs that `jobs` times as whole processes, on the embedded Ray that `hachimi extract` starts.

python -m benchmarks.ray_data_jobs empty | dataset MODEL SOURCE RESULT

The empty one is the baseline of start-up time, so this file imports as little as it can.
"""

import json
import sys
import time
from pathlib import Path

from hachimi_ray.cluster.connect import connect


class Nothing:
    def __call__(self, batch: dict) -> dict:
        return batch


def empty() -> None:
    """The least that a job with one actor can do."""
    with connect("local"):
        import ray.data

        pool = ray.data.ActorPoolStrategy(size=1)
        ray.data.from_items([0]).map_batches(Nothing, compute=pool, num_cpus=0).take_all()


def dataset(model: str, source: str, result: str) -> None:
    """Encode a Parquet file, and write to `result` when each block reached the driver, and its rows."""
    from hachimi_ray import encode_dataset

    with connect("local"):
        import ray.data

        encoded = encode_dataset(ray.data.read_parquet(source), model=model, actors=1)
        arrivals = [
            (time.perf_counter(), len(batch["text_embeds"]))
            for batch in encoded.iter_batches(batch_size=None, prefetch_batches=0)
        ]
    Path(result).write_text(json.dumps(arrivals))


if __name__ == "__main__":
    {"empty": empty, "dataset": dataset}[sys.argv[1]](*sys.argv[2:])
