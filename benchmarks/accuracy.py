"""Our encoder in fp32 against diffusers' `encode_prompt`, row by row, from a folder and from a single file.

The sample is spread over --prompts and the other prompt files beside it. Exits with 1 if a row is too far off.
"""

from pathlib import Path

import torch

from benchmarks.report import generated_model, make_parser, print_heading, print_table
from hachimi_ray import Encoder
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.encoder.check.comparison import FP32_LIMIT, worst_row_error
from hachimi_ray.encoder.check.diffusers_reference import DiffusersReference
from hachimi_ray.errors import HachimiError
from hachimi_ray.options import ModelOptions
from testbed.prompts import read_prompts


def sample(file: Path, count: int) -> list[str]:
    """From each file in turn: its longest prompt, then its first ones."""
    beside = sorted(other for other in file.parent.glob("*") if other.suffix in (".tsv", ".jsonl") and other != file)
    sets = [[max(prompts, key=len), *prompts[:count]] for prompts in map(read_prompts, [file, *beside])]
    return [prompts[n] for n in range(count) for prompts in sets if n < len(prompts)][:count]


def worst_errors(model: str, tokenizer: str | None, prompts: list[str]) -> list[float]:
    ours = Encoder.load(model, tokenizer=tokenizer, precision="fp32").encode(prompts)
    theirs = DiffusersReference(ModelOptions(model=model, tokenizer=tokenizer), torch.float32, "cpu").encode(prompts)
    return list(map(worst_row_error, (ours.text_embeds, ours.pooled_text_embeds), theirs))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokenizer", help="For a single file given as --model.")
    parser.add_argument("--count", type=int, default=12, help="Prompts in the sample.")
    arguments = parser.parse_args()
    prompts = sample(arguments.prompts, arguments.count)
    models = {arguments.model: (arguments.model, arguments.tokenizer)}
    if not arguments.model:
        folder, single = generated_model(arguments.size), generated_model(arguments.size, "single")
        models = {"diffusers folder": (str(folder), None), "single file": (str(single), str(single.parent))}
    print_heading(*next(iter(models.values())))
    errors = {name: worst_errors(*model, prompts) for name, model in models.items()}
    print_table(
        [f"Relative L2 of the worst row, {len(prompts)} prompts", "text_embeds", "pooled_text_embeds"],
        [(name, *(f"{error:.1e}" for error in pair)) for name, pair in errors.items()],
    )
    if max(map(max, errors.values())) > FP32_LIMIT:
        raise HachimiError(f"A row differs by more than {FP32_LIMIT:g}.")


if __name__ == "__main__":
    run_guarded(main)
