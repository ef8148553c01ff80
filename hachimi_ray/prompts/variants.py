"""Making caption variants by shuffling and dropping tags, and adding --prefix and --suffix."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.rows import CAPTIONS


def require_variation(options: InputOptions) -> None:
    """For inputs that, unlike a dataset config, have no settings of their own that make variants."""
    if (options.variants or 1) > options.tag_variants:
        raise InputError("--variants needs --shuffle-tags or --tag-dropout, or all variants would be the same.")


def variants(caption: str, options: InputOptions) -> list[str]:
    """The caption, followed by versions with shuffled or dropped tags. They depend only on the text and options."""
    tags = [tag for part in caption.split(",") if (tag := part.strip())]
    kept, loose = tags[: options.keep_tags], tags[options.keep_tags :]
    if len(tags) < 2 or not loose:
        return [caption] * options.tag_variants
    # Of random's methods, only random() promises the same numbers in every version of Python.
    draw = random.Random(xxhash.xxh3_64_intdigest(f"{options.seed}\0{caption}".encode())).random
    made = [caption]
    for _ in range(options.tag_variants - 1):
        order = sorted(loose, key=lambda _: draw()) if options.shuffle_tags else loose
        left = [tag for tag in order if draw() >= options.tag_dropout] if options.tag_dropout else order
        # Dropping every tag would be caption dropout, which is left to the trainer.
        made.append(", ".join(kept + left or [order[int(draw() * len(order))]]))
    return made


def with_variants(column: pa.Array, options: InputOptions) -> pa.Array:
    """Add the variants to each row: first the original captions, then one variant of each, and so on."""
    if options.tag_variants == 1 or column.null_count == len(column):
        return column
    rows = [
        row and [text for turn in zip(*(variants(caption, options) for caption in row), strict=True) for text in turn]
        for row in column.to_pylist()
    ]
    return pa.array(rows, CAPTIONS)


def with_affixes(column: pa.Array, options: InputOptions, *, keep_empty: bool = False) -> pa.Array:
    """Add --prefix and --suffix, and a space where they would run into the caption."""
    prefix, suffix = options.prefix, options.suffix
    if not (prefix or suffix) or column.null_count == len(column):
        return column
    before = prefix + " " * (bool(prefix) and not prefix[-1].isspace())
    after = " " * (bool(suffix) and not suffix[0].isspace() and suffix[0] not in ",.;") + suffix
    alone = "" if keep_empty else (before + suffix.lstrip(" ,") if prefix else suffix).strip(" ,")
    column = pa.concat_arrays([column])  # from_arrays does not accept a sliced array
    joined = pc.binary_join_element_wise(before, column.values, after, "")
    texts = pc.if_else(pc.equal(column.values, ""), alone, joined)
    return pa.ListArray.from_arrays(column.offsets, texts, CAPTIONS, mask=column.is_null())
