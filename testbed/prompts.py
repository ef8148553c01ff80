"""Real prompts from a file, and generated ones for a machine that has none."""

import itertools
import random
import re
from pathlib import Path

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions

DATA = Path(__file__).parents[2] / "shared" / "data"  # real tokenizers and prompt sets, if they are beside the checkout
# Short enough to fit one window even at a token per character.
CAPTION_PARTS = (
    ("a red fox", "two sailors", "an old robot", "a tall giraffe", "a young baker", "three geese", "a grey horse"),
    ("waits", "sleeps", "dances", "eats lunch", "looks up", "takes shelter", "plays chess", "paints"),
    ("in the snow", "on a pier", "by a barn", "under a bridge", "in a kitchen", "at a station", "on the moon"),
    ("at dawn", "in the rain", "as an etching", "on 35mm film", "in soft light"),
)


def read_prompts(file: Path) -> list[str]:
    from hachimi_ray.prompts.read import read_source
    from hachimi_ray.prompts.sources import find_sources

    if not file.exists():
        raise InputError(f"There is no {file}. Name a file of captions with --prompts FILE.")
    options = InputOptions()
    batches = (batch for source in find_sources([file], options) for batch in read_source(source, options))
    return [variants[0] for batch in batches for variants in batch["prompts"].to_pylist()]


def _generated_captions() -> list[str]:
    made = [" ".join(parts) for parts in itertools.product(*CAPTION_PARTS)]
    # Without the numbers, these would share far longer prefixes than real captions do.
    return [f"{n}: {line}" for n, line in enumerate(random.Random(0).sample(made, len(made)))]


def captions(file: Path | None, count: int) -> list[str]:
    """`count` one-line captions that differ even after tokenizing, so that deduplication gains nothing.

    Without a file, they are generated.
    """
    lines = (" ".join(prompt.split()) for prompt in (read_prompts(file) if file else _generated_captions()))
    distinct = {re.sub(r"\s", "", line.lower()): line for line in lines if line}.values()
    if not distinct:
        raise InputError(f"{file} holds no captions. Name another file with --prompts FILE.")
    rounds = (f"{n}) {line}" if n else line for n in itertools.count() for line in distinct)
    return list(itertools.islice(rounds, count))


def write_captions(source: Path, count: int, file: Path) -> Path:
    """Real captions, repeated with a different number in front each time."""
    lines = captions(source, 4000)
    with file.open("w") as out:
        for start in range(0, count, len(lines)):
            out.writelines(f"{start // len(lines)}) {line}\n" for line in lines[: count - start])
    return file
