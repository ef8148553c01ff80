"""What a change of LoRA or layer costs a loaded encoder, beside loading the model.

The first use of a file also hashes it, for a model as for a LoRA, so the two are compared both with and without that
step. All files are in the page cache. The LoRAs are random, and change every linear layer of both encoders.
"""

import gc
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from benchmarks.cache import model_of
from benchmarks.report import print_heading, print_table
from benchmarks.targets import Target, at_most
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.adapters.lora import _recently_placed
from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import temporary_environment
from hachimi_ray.encoder.adaptation import Adaptation, Adaptations
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.models.clip import LAYERS
from hachimi_ray.options import ModelOptions
from testbed.prompts import captions

FIRST_LOAD, LOAD = "Hash and load the model", "Load the model"
FIRST_CHANGE, CHANGE = "Hash a LoRA and change to it", "Change to a LoRA"
UNET_MODULES = 722  # as in kohya's SDXL LoRAs. They are never read, but they lengthen the header.
WINDOWS = 8


def write_lora(path: Path, checkpoint: Checkpoint, rank: int, seed: int, *, dora: bool = False) -> Path:
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"lora_unet_block_{n}": (8, 8) for n in range(UNET_MODULES)}
    for tower in checkpoint.towers:
        table = KeyTable("clip", f"lora_te{tower.slot.number}.text_model.")
        for name, shape in tower.config.tensor_shapes().items():
            if name.endswith(tuple(f".{layer}.weight" for layer in LAYERS)):
                for key in (keys := table.keys(name)):
                    shapes[key.removesuffix(".weight").replace(".", "_")] = shape[0] // len(keys), shape[1]
    tensors = {}
    for name, (rows, columns) in shapes.items():
        tensors[f"{name}.lora_down.weight"] = torch.randn(rank, columns, generator=generator) / columns**0.5
        tensors[f"{name}.lora_up.weight"] = 0.05 * torch.randn(rows, rank, generator=generator) / rank**0.5
        tensors[f"{name}.alpha"] = torch.tensor(float(rank))
        if dora:
            tensors[f"{name}.dora_scale"] = torch.full((rows, 1), 0.3)
    save_file({key: tensor.half() for key, tensor in tensors.items()}, path)
    return path


class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)  # elapsed, and of the CPU

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        elapsed, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds[name].append((time.perf_counter() - elapsed, time.process_time() - cpu))

    def ratio(self, name: str, other: str, kind: int = 0) -> float:
        rounds = zip(self.seconds[name], self.seconds[other], strict=False)
        return statistics.median(ours[kind] / theirs[kind] for ours, theirs in rounds)

    def row(self, name: str, other: str) -> list[str]:
        elapsed = statistics.median(seconds for seconds, _ in self.seconds[name])
        return [name, f"{elapsed:.3f}", *(f"{self.ratio(name, other, kind):.3f}" for kind in (0, 1))]


def load(options: ModelOptions) -> EncoderActor:
    return EncoderActor(resolve_spec(options, open_checkpoint(options)))


def change(actor: EncoderActor, adaptation: Adaptation) -> Adaptation:
    """Prepare the adaptation without encoding anything."""
    actor.encode(actor.engine.windower.empty[None][:0], adaptation=adaptation)
    if actor.engine.device.type == "cuda":
        torch.cuda.synchronize()
    return adaptation


def time_round(options: ModelOptions, lora: Path, dora: Path, steps: Timings, batches: Timings) -> None:
    with steps.of(FIRST_LOAD):
        actor = load(options)
    del actor
    gc.collect()
    with steps.of(LOAD):
        actor = load(options)
    adaptations, ids = (
        Adaptations(actor.spec, open_checkpoint(options)),
        actor.engine.windower(captions(None, WINDOWS)).ids,
    )
    with steps.of(FIRST_CHANGE):
        first = change(actor, adaptations.resolve([(lora, 0.8)]))
    _recently_placed.cache_clear()  # so that only the file's hash is known, as for one that was last used long ago
    with steps.of(CHANGE):
        change(actor, adaptations.resolve([(lora, 0.5)]))
    with steps.of("Change back to a LoRA that is still prepared"):
        change(actor, adaptations.resolve([(lora, 0.8)]))
    with steps.of("Change to layer -1"):
        change(actor, adaptations.resolve(layer=-1))
    for name, adaptation in (("Without a LoRA", None), ("With a LoRA", first)):
        actor.encode(ids, adaptation=adaptation)
        with batches.of(name):
            actor.encode(ids, adaptation=adaptation)
    with steps.of("Change to a DoRA, which is merged"):
        change(actor, adaptations.resolve([(dora, 0.8)]))


def report_drift(options: ModelOptions, loras: list[Path], count: int) -> None:
    actor = load(options)
    adaptations, ids = Adaptations(actor.spec, open_checkpoint(options)), actor.engine.windower(captions(None, 1)).ids
    before, memory = actor.encode(ids), []
    for n in range(count):
        actor.encode(ids, adaptation=adaptations.resolve([(loras[n % len(loras)], 1 + n / count)]))
        memory.append(psutil.Process().memory_info().rss >> 20)
    same = all(np.array_equal(output, before[name]) for name, output in actor.encode(ids).items())
    print(f"After {count} changes the model's own output is {'bit-identical' if same else 'DIFFERENT'}.")
    peaks = ", ".join(f"{quarter.max():,}" for quarter in np.array_split(memory, 4))
    print(f"The process's peak memory in each quarter of them was {peaks} MiB.")
    outputs = [actor.encode(ids, adaptation=adaptations.resolve([(loras[0], 1)]))]
    precision = actor.engine.precision
    del actor
    outputs += [
        load(replace(options, lora=(str(loras[0]),), precision=each)).encode(ids) for each in (precision, "fp32")
    ]
    ours, merged, exact = (each["text_embeds"][:, 1:].astype(np.float32) for each in outputs)
    errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in (ours, merged)]
    print(
        f"In {precision}, the error against fp32 is {errors[0]:.2e} after a change, and {errors[1]:.2e} with --lora.\n"
    )


def run(
    *, model: str | None = None, size: str = "full", rank: int = 32, rounds: int = 5, changes: int = 60, scratch: Path
) -> Iterator[Target]:
    options = ModelOptions(model=model_of(model, size))
    print_heading(options.model)
    checkpoint, steps, batches = open_checkpoint(options), Timings(), Timings()
    assert isinstance(checkpoint, Checkpoint)
    loras = [write_lora(scratch / str(n), checkpoint, rank, n) for n in range(rounds)]
    dora = write_lora(scratch / "dora", checkpoint, rank, 0, dora=True)
    load(options)  # imports the libraries and fills the page cache
    for lora in loras:
        gc.collect()
        with tempfile.TemporaryDirectory() as cache, temporary_environment({"HACHIMIMT_CACHE": cache}):
            time_round(options, lora, dora, steps, batches)
    ratios = ["seconds", "ratio", "ratio of CPU time"]
    print_table([f"Rank {rank}", *ratios], [steps.row(name, LOAD) for name in steps.seconds])
    print_table([f"{WINDOWS} windows", *ratios], [batches.row(name, "Without a LoRA") for name in batches.seconds])
    report_drift(options, loras, max(4, changes))
    for when, ours, theirs in (("both hashed", CHANGE, LOAD), ("neither hashed", FIRST_CHANGE, FIRST_LOAD)):
        yield at_most(f"A change of LoRA over loading the model, {when}", 0.1, steps.ratio(ours, theirs))
