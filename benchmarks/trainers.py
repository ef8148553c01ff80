"""The whole `hachimi cache` command against the trainer's own caching script, both from no caches and no store.

The models are tiny and both compute in fp32, so this measures start-up, reading and writing, which is most of the
time on a GPU. Set KOHYA_DIR and KOHYA_PYTHON, or MUSUBI_DIR and MUSUBI_PYTHON, to a checkout and its Python.
--tokenizer is a folder with those of the real models in flux1/, wan/, z-image/ and qwen-image/. By default, they come
from the data that the tests use.
"""

import contextlib
import os
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from benchmarks.cache import CAPTIONS
from benchmarks.processes import run_python
from benchmarks.report import print_hardware, print_table
from benchmarks.targets import Target, at_least
from hachimi_ray.errors import HachimiError, InputError
from testbed.prompts import DATA, write_captions
from testbed.random_models import unpack_tokenizers
from testbed.trainers import cases

SECTIONS = ("sdxl", "flux1", "sd3", "chroma", "anima", "wan", "z-image", "qwen-image", "flux2-klein", "krea2")
# The batch size is the most that a trainer encodes at once.
_DATASETS = {
    "kohya": 'batch_size = 8\n[[datasets.subsets]]\nimage_dir = "images"',
    "musubi": 'batch_size = 8\nimage_directory = "images"',
}


def write_config(case: cases.Case) -> Path:
    datasets, training = Path("datasets.toml"), Path("train.toml")
    datasets.write_text(f'[[datasets]]\nresolution = 64\ncaption_extension = ".txt"\n{_DATASETS[case.trainer]}')
    training.write_text(cases.as_toml(case.settings | {"dataset_config": str(datasets)}))
    return training if case.trainer == "kohya" else datasets


def seconds(case: cases.Case, config: Path, count: int, *, ours: bool) -> float:
    start = time.perf_counter()
    if ours:
        run_python("-m", "hachimi_ray", *case.our_command(config), "--out=store")
    else:
        cases.run(case.trainer, Path(), *[["skip-logits"]] * (case.trainer == "musubi"), case.own_command(config))
    elapsed, caches = time.perf_counter() - start, list(Path("images").glob("*_te*"))
    if len(caches) != count:
        raise HachimiError(f"{'hachimi' if ours else case.script} wrote {len(caches)} caches for {count} captions.")
    for cache in caches:
        cache.unlink()
    shutil.rmtree("store", ignore_errors=True)
    return elapsed


def run(
    *,
    only: Sequence[str] = ("sdxl", "flux1", "wan", "z-image"),
    tokenizer: str | None = None,
    prompts: Path = CAPTIONS,
    count: int = 200,
    rounds: int = 3,
    scratch: Path,
) -> Iterator[Target]:
    trainers = {cases.CASES[name].trainer for name in only}
    variables = [f"{trainer.upper()}_{part}" for trainer in sorted(trainers) for part in ("DIR", "PYTHON")]
    if not all(map(os.environ.get, variables)):
        raise InputError(f"Set {', '.join(variables)} to absolute paths. See --help.")
    if not (tokenizer or (archive := DATA / "families.tar.xz").exists()):
        raise InputError("Pass --tokenizer. See --help.")
    print_hardware(f"Models: tiny, with random weights; {count:,} captions")
    cases.link_tokenizers(scratch, Path(tokenizer) if tokenizer else unpack_tokenizers(archive, scratch))
    (scratch / "images").mkdir()
    for number, caption in enumerate(write_captions(prompts, count, scratch / "all.txt").read_text().splitlines()):
        Image.new("RGB", (64, 64)).save(scratch / f"images/{number}.png")
        (scratch / f"images/{number}.txt").write_text(caption)
    for trainer in trainers:
        cases.run(trainer, scratch, ["make", "models"])
    rows, leads = [], {}
    with contextlib.chdir(scratch):
        for name in only:
            case, times = cases.CASES[name], {True: [], False: []}
            config = write_config(case)
            for turn in range(rounds):
                for ours in (turn % 2 == 0, turn % 2 == 1):
                    times[ours].append(seconds(case, config, count, ours=ours))
            leads[name] = statistics.median(own / our for own, our in zip(times[False], times[True], strict=True))
            medians = [f"{statistics.median(times[ours]):.1f}" for ours in (False, True)]
            rows.append([name, case.script, *medians, f"{leads[name]:.2f}"])
    print_table(["family", "script", "its seconds", "`hachimi cache`", "speed-up"], rows)
    for name, lead in leads.items():
        yield at_least(f"{name}, `hachimi cache` over the trainer's script", 1, lead)
