"""How the time and memory of reading an input grow, from a tenth of --rows to all of them.

The captions are synthetic, and no model runs. It takes about three minutes and 300 MB of disk.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.processes import in_fresh_process, peak_host_bytes
from benchmarks.report import print_hardware, print_table
from hachimi_ray.errors import HachimiError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.sources import find_sources

COCO_CAPTIONS = 5  # per image

Made = tuple[Path, dict[str, Any]]  # an input and its options


def caption(row: int) -> str:
    return f"a photograph of lighthouse {row} on a rocky coast at dusk, with gulls overhead"


def entry(row: int) -> dict[str, str]:
    return {"caption": caption(row), "tags": "sea, rocks, outdoors"}


def save(file: Path, *parts: Iterable[str]) -> Path:
    with file.open("w") as stream:
        for part in parts:
            stream.writelines(part)
    return file


def with_commas(texts: Iterable[str]) -> Iterator[str]:
    return ("," * bool(number) + text for number, text in enumerate(texts))


def plain_lines(folder: Path, rows: int) -> Made:
    lines = (json.dumps({"file_name": f"{row}.jpg", **entry(row)}) + "\n" for row in range(rows))
    return save(folder / "p.jsonl", lines), {}


def kohya_lines(folder: Path, rows: int) -> Made:
    lines = (json.dumps({"image_path": f"{row}.jpg", **entry(row)}) + "\n" for row in range(rows))
    return save(folder / "m.jsonl", lines), {}


def kohya_keyed(folder: Path, rows: int) -> Made:
    members = (f'"{row}.jpg": {json.dumps(entry(row))}' for row in range(rows))
    return save(folder / "m.json", "{", with_commas(members), "}"), {}


def kohya_config(folder: Path, rows: int) -> Made:
    subset = f'image_dir = "images"\nmetadata_file = "{kohya_keyed(folder, rows)[0]}"\ncaption_prefix = "ohwx,"'
    return save(folder / "dataset.toml", ["[[datasets]]\n[[datasets.subsets]]\n", subset]), {}


def coco(folder: Path, rows: int) -> Made:
    """Each image's captions are spread over the whole file."""
    count = rows // COCO_CAPTIONS
    images = (json.dumps({"id": row, "file_name": f"{row}.jpg"}) for row in range(count))
    notes = (json.dumps({"id": row, "image_id": row * 7919 % count, "caption": caption(row)}) for row in range(rows))
    parts = ['{"images": ['], with_commas(images), ['], "annotations": ['], with_commas(notes), "]}"
    return save(folder / "c.json", *parts), {}


def headerless(folder: Path, rows: int) -> Made:
    lines = (f"{caption(row)}\thttps://example.com/{row}.jpg\n" for row in range(rows))
    return save(folder / "p.tsv", lines), {"no_header": True, "column": "1"}


def named_txt(folder: Path, rows: int) -> Made:
    lines = (f'{row}.jpg,"{caption(row)}"\n' for row in range(rows))
    return save(folder / "p.txt", ["image,caption\n"], lines), {"column": "caption"}


def saved_to_disk(folder: Path, rows: int) -> Made:
    with pa.ipc.new_stream(str(folder / "data.arrow"), pa.schema({"text": pa.string()})) as writer:
        for start in range(0, rows, 1000):
            writer.write_table(pa.table({"text": list(map(caption, range(start, min(start + 1000, rows))))}))
    save(folder / "state.json", [json.dumps({"_data_files": [{"filename": "data.arrow"}]})])
    return folder, {}


INPUTS: dict[str, Callable[[Path, int], Made]] = {
    "JSON Lines": plain_lines,
    "kohya's metadata as JSON Lines": kohya_lines,
    "kohya's metadata keyed by image": kohya_keyed,
    "kohya's dataset config with a metadata file": kohya_config,
    "COCO's annotations": coco,
    "TSV without a header": headerless,
    "CSV named `.txt`": named_txt,
    "`save_to_disk` folder": saved_to_disk,
}


def measure(path: Path, given: dict[str, Any], expected: int) -> tuple[float, int]:
    """The CPU seconds of reading the input, and the peak memory of the process."""
    options, start = InputOptions(**given), time.process_time()
    batches = (batch for source in find_sources([path], options) for batch in read_source(source, options))
    if (found := sum(len(batch["prompts"].flatten()) for batch in batches)) != expected:
        raise HachimiError(f"{path} gave {found:,} captions, not {expected:,}.")
    return time.process_time() - start, peak_host_bytes()


def run(*, rows: int = 1_000_000, scratch: Path) -> None:
    sizes, table = (rows // 10, rows), []
    print_hardware("Data: synthetic captions; no weights")
    for name, make in INPUTS.items():
        results = []
        for size in sizes:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                results.append(in_fresh_process(measure, *make(Path(folder), size), size))
        (short, low), (long, high) = results
        table.append([name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}", f"{low >> 20}", f"{high >> 20}"])
    seconds, memory = ([f"{unit}, {size:,}" for size in sizes] for unit in ("CPU seconds", "Peak MB"))
    print_table(["Input", *seconds, "Ratio", *memory], table)
