"""Times `encode_dataset` in a pipeline that reads a Parquet file and hands the embeddings to the driver.

It runs on the same embedded Ray that `hachimi extract` starts, and writes its figures to a JSON file.
"""

import json
import sys
import time
from pathlib import Path

from hachimi_ray import encode_dataset
from hachimi_ray.cluster.connect import connect

if __name__ == "__main__":
    model, source, result = sys.argv[1:]
    with connect("local"):
        import ray.data

        dataset = encode_dataset(ray.data.read_parquet(source), model=model, actors=1)
        arrivals = [
            (time.perf_counter(), len(batch["text_embeds"]))
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0)
        ]
    Path(result).write_text(json.dumps(arrivals))
