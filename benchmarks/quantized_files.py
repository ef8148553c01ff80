"""The memory and time of loading T5 from a Q8_0 GGUF file, beside its fp16 file.

The weights are random, with T5-XXL's width and token table. Each load is in a fresh process, on the CPU, from the page
cache. The peak counts mapped files, and includes Python, its libraries and hashing the weights.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.processes import in_fresh_process, peak_host_bytes
from benchmarks.report import megabytes, print_hardware, print_table
from benchmarks.targets import Target, at_most
from hachimi_ray.checkpoint.generate import small_tokenizers
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.checkpoint.tokenizer_files import write_tokenizer
from hachimi_ray.cluster.connect import temporary_environment
from hachimi_ray.models.loading import load_model
from hachimi_ray.options import ModelOptions

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def write_files(scratch: Path, size: str, layers: int) -> tuple[Path, dict[str, Path]]:
    """A FLUX.1 folder, and its T5 in each form."""
    from transformers import T5Tokenizer

    from testbed.gguf_files import write_gguf
    from testbed.random_models import generate_family

    # With tokenizers given, the token table has its real size.
    write_tokenizer(small_tokenizers()[0], scratch / "tokenizer")
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{n}" for n in range(32_000))]
    T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(scratch / "tokenizer_2")
    model = generate_family(scratch / "model", "flux1", tokenizers=scratch, size=size, layers=layers)
    shards = (model / "text_encoder_2").glob("*.safetensors")
    save_file({key: each.half() for file in shards for key, each in load_file(file).items()}, scratch / "fp16")
    return model, {"fp16": scratch / "fp16", "Q8_0": write_gguf(model / "text_encoder_2", scratch / "Q8_0", "Q8_0")}


def measure(model: Path, file: Path, precision: str) -> tuple[float, float, int]:
    """The seconds of opening and of loading, and the peak in bytes."""
    began = time.perf_counter()
    stored = open_checkpoint(ModelOptions(model=str(model), encoder_file=(str(file),))).encoders[-1]
    opened = time.perf_counter()
    load_model(stored, PRECISIONS[precision], torch.device("cpu"))
    return opened - began, time.perf_counter() - opened, peak_host_bytes()


def run(*, size: str = "full", layers: int = 3, rounds: int = 2, scratch: Path) -> Iterator[Target]:
    print_hardware(f"T5 with random weights, {size} size, {layers} layers")
    model, files = in_fresh_process(write_files, scratch, size, layers)
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as cache, temporary_environment({"HACHIMIMT_CACHE": cache}):
        open_checkpoint(ModelOptions(model=str(model)))  # caches CLIP-L's hash and the tokenizers
        for precision in rounds * list(PRECISIONS):
            for name, file in files.items():
                file.touch()  # so that it is hashed again
                results[precision, name].append(in_fresh_process(measure, model, file, precision))
    medians = {case: [statistics.median(each) for each in zip(*runs, strict=True)] for case, runs in results.items()}
    print_table(
        ["Precision", "File", "Its size", "Hashing, s", "Loading, s", "Peak memory"],
        [
            [precision, name, megabytes(files[name].stat().st_size), f"{first:.1f}", f"{load:.1f}", megabytes(peak)]
            for (precision, name), (first, load, peak) in medians.items()
        ],
    )
    for precision in PRECISIONS:
        share = medians[precision, "Q8_0"][-1] / medians[precision, "fp16"][-1]
        yield at_most(f"Peak memory of a Q8_0 T5 over its fp16 file's, in {precision}", 1, share)
