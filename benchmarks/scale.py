"""How planning grows with the input, and how encoding grows with the pool.

planning  `hachimi extract --dry-run` on 1 and 10 million distinct captions: reading, tokenizing and placing.
pool      The whole job on 1 and 8 pretended GPUs, with encoding replaced by a wait and one-value tensors.
"""

import argparse
import functools
import tempfile
import threading
import time
import uuid
from pathlib import Path

import numpy as np

from benchmarks.processes import in_fresh_process, peak_host_bytes
from benchmarks.setup import DATA, captions, generated_model, hardware_line, print_table
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.shard import write_shard


def write_captions(source: Path, count: int, file: Path) -> Path:
    """Real captions, each round of them with another suffix."""
    lines = captions(source, 4000)
    with file.open("w") as out:
        for start in range(0, count, len(lines)):
            out.writelines(f"{line} #{start // len(lines)}\n" for line in lines[: count - start])
    return file


def plan(file: Path, model: Path) -> tuple[float, int, int]:
    from hachimi_ray.batch.run import run_extract

    start = time.perf_counter()
    options = ModelOptions(model=str(model)), InputOptions(), RunOptions(dry_run=True)
    summary = run_extract([file], file.with_suffix(""), *options)
    return time.perf_counter() - start, peak_host_bytes(), summary.encoded


class Waiting:
    """Stands in for an EncoderActor on a device that does `rate` windows a second."""

    hardware = "a wait"

    def __init__(self, spec, *, rate: int, actors: int, folder: Path, **share) -> None:
        self.identity, self.rate, self.device = spec.identity, rate, threading.Lock()
        # Actors that share a few cores start one after another, so the clock starts when all are up.
        (folder / uuid.uuid4().hex).touch()
        while len(list(folder.iterdir())) < actors:
            time.sleep(0.02)

    def write_shard(self, root, storage, keys, ids, on_batch) -> int:
        with self.device:
            time.sleep(len(keys) / self.rate)
        on_batch(len(keys))
        text, pooled = np.zeros((len(keys), 77, 1), np.float16), np.zeros((len(keys), 1), np.float16)
        return write_shard(root, self.identity, "fp16", storage, keys, text, pooled)


def pool_rate(source: Path, model: Path, rate: int, actors: int, seconds: int) -> float:
    from unittest import mock

    from benchmarks.scale import Waiting  # under the name by which workers import it
    from hachimi_ray.batch import cluster, run
    from hachimi_ray.batch.pool import encode_on_ray

    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(
            "os.environ", CUDA_VISIBLE_DEVICES=",".join(map(str, range(actors))), HACHIMIMT_AUTO_ALL_GPUS="1"
        ),
        mock.patch.object(cluster, "cuda_device_count", lambda: actors),
        mock.patch.object(run, "window_bytes", lambda *sizes: 172),
    ):
        folder = Path(name)
        (folder / "up").mkdir()
        file = write_captions(source, rate * actors * seconds, folder / "captions.txt")
        actor = functools.partial(Waiting, rate=rate, actors=actors, folder=folder / "up")
        options = ModelOptions(model=str(model)), InputOptions(), RunOptions(actors=str(actors))
        encode = functools.partial(encode_on_ray, make_actor=actor)
        return run.run_extract([file], folder / "store", *options, encode=encode).steady_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, default=DATA / "prompts" / "coco.tsv", metavar="FILE")
    parser.add_argument("--only", choices=("planning", "pool"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="Of the smaller plan; the larger has ten times it.")
    parser.add_argument("--seconds", type=int, default=25, help="Of waiting, for each actor.")
    arguments = parser.parse_args()
    model = generated_model("tiny")
    print(f"Hardware: {hardware_line()}.\n")
    if arguments.only != "pool":
        rows, times = [], []
        for count in (arguments.rows, 10 * arguments.rows):
            with tempfile.TemporaryDirectory() as folder:
                file = write_captions(arguments.prompts, count, Path(folder) / "captions.txt")
                seconds, peak, windows = in_fresh_process(plan, file, model)
            times.append(seconds)
            rows.append(
                [f"{count:,}", f"{windows:,}", f"{seconds:.0f} s", f"{seconds / times[0]:.1f}", f"{peak / 1e6:.0f} MB"]
            )
        print_table(["prompts", "windows to encode", "time", "ratio", "driver's peak memory"], rows)
    if arguments.only != "planning":
        rows = []
        for rate in (1000, 4900):
            one, eight = (
                in_fresh_process(pool_rate, arguments.prompts, model, rate, n, arguments.seconds) for n in (1, 8)
            )
            rows.append([f"{rate:,}", f"{one:,.0f}", f"{eight:,.0f}", f"{eight / one / 8:.0%}"])
        print_table(["each device's windows a second", "1 actor", "8 actors", "scaling"], rows)


if __name__ == "__main__":
    run_guarded(main)
