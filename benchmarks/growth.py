"""Costs that must not grow faster than the job. Stores are built with one-value tensors, on the tiny model.

append    100 rows appended to a store of 100,000 rows and to one of 10 million, in turns.
sources   100 rows appended to stores of 20, 200 and 1,000 input files.
requests  The requests that planning sends to a local S3 server, for 1 and 10 million rows (needs the dev packages).
"""

import argparse
import contextlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.processes import in_fresh_process
from benchmarks.report import generated_model, hardware_line, print_table
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.shard import write_shard
from testbed.prompts import DATA, write_captions

SECTIONS = ("append", "sources", "requests")


class Planned(Exception):
    pass


def write_blanks(work, session):
    from hachimi_ray.batch.steps.encode import encode_in_process

    def write(root, storage, keys, ids, on_batch) -> int:
        text, pooled = np.zeros((len(keys), 77, 1), np.float16), np.zeros((len(keys), 1), np.float16)
        outputs = {"text_embeds": text, "pooled_text_embeds": pooled}
        return write_shard(root, work.spec.identity, "fp32", storage, keys, outputs)

    return encode_in_process(work, SimpleNamespace(hardware="none", write_shard=write), 768)


def only_fetch_work(work, session):
    for part in np.flatnonzero(work.missing):
        next(work.batches(int(part), 768))
    raise Planned


def extract(inputs: list[Path], out: Path | str, model: Path, append: bool = False, encode=write_blanks) -> float:
    """The seconds that a run takes without its imports and without an encoder."""
    from hachimi_ray.batch.run import run_extract

    logging.disable()
    with (
        mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode),
        mock.patch("hachimi_ray.batch.steps.plan.window_bytes", lambda *sizes: 172),
        contextlib.suppress(Planned),
    ):
        start = time.perf_counter()
        run_extract(inputs, out, ModelOptions(model=str(model)), InputOptions(), RunOptions(append=append))
    return time.perf_counter() - start


def new_rows(folder: Path) -> Path:
    file = folder / f"{uuid.uuid4().hex}.txt"
    file.write_text("".join(f"a photo of {file.stem}, number {number}\n" for number in range(100)))
    return file


def append_without_encoder(store: Path, model: Path) -> float:
    return in_fresh_process(extract, [new_rows(store.parent)], store, model, True)


def append_as_command(store: Path, model: Path) -> float:
    arguments = ["extract", new_rows(store.parent), "--out", store, "--model", model, "--append"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hachimi_ray", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def append(source: Path, model: Path, folder: Path, largest: int) -> None:
    stores = {count: folder / f"store-{count}" for count in (largest // 100, largest)}
    for count, store in stores.items():
        in_fresh_process(extract, [write_captions(source, count, folder / f"{count}.txt")], store, model)
    rows = []
    for name, timed in (
        ("`hachimi extract --append`", append_as_command),
        ("planning and commit", append_without_encoder),
    ):
        rounds = [[timed(store, model) for store in stores.values()] for _ in range(3)]
        small, large = (f"{statistics.median(each):.2f} s" for each in zip(*rounds, strict=True))
        rows.append([name, small, large, f"{statistics.median(large / small for small, large in rounds):.2f}"])
    print_table(["appending 100 rows", *(f"to {count:,}" for count in stores), "ratio"], rows)


def sources(model: Path, folder: Path) -> None:
    rows = []
    for count in (20, 200, 1000):
        in_fresh_process(extract, [new_rows(folder) for _ in range(count)], store := folder / f"sources-{count}", model)
        rows.append(
            [f"{count:,}", f"{statistics.median(append_without_encoder(store, model) for _ in range(3)):.2f} s"]
        )
    print_table(["earlier inputs", "planning and commit of an append"], rows)


def requests(source: Path, model: Path, folder: Path, largest: int) -> None:
    from testbed.s3_proxy import FlakyProxy
    from testbed.s3_server import running_server

    counts = {}
    with (
        running_server(folder) as server,
        FlakyProxy(server.port) as proxy,
        mock.patch.dict(os.environ, server.environment, AWS_ENDPOINT_URL=proxy.endpoint),
    ):
        for count in (largest // 10, largest):
            file, out = write_captions(source, count, folder / f"{count}.txt"), f"s3://{server.new_bucket()}/store"
            proxy.requests.clear()
            in_fresh_process(extract, [file], out, model, False, only_fetch_work)
            counts[count] = len(proxy.requests)
    rows = [[f"{rows:,}", f"{sent:,}", f"{sent / counts[largest // 10]:.1f}"] for rows, sent in counts.items()]
    print_table(["rows", f"requests to {server.kind}", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, default=DATA / "prompts" / "coco.tsv", metavar="FILE")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", type=int, default=10_000_000, help="Rows in the largest store.")
    arguments = parser.parse_args()
    model = generated_model("tiny")
    print(f"Hardware: {hardware_line()}.\n")
    with tempfile.TemporaryDirectory() as name:
        if "append" in arguments.only:
            append(arguments.prompts, model, Path(name), arguments.rows)
        if "sources" in arguments.only:
            sources(model, Path(name))
        if "requests" in arguments.only:
            requests(arguments.prompts, model, Path(name), arguments.rows)


if __name__ == "__main__":
    run_guarded(main)
