"""Reading any input as batches of checked rows in `ROW_SCHEMA`, with their variants, prefix and suffix."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.checks import checked, slices
from hachimi_ray.prompts.columns import COLUMN_OPTIONS
from hachimi_ray.prompts.formats import arrow, objects
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.notices import Notices, note_doubtful
from hachimi_ray.prompts.rows import CAPTIONS, batches, printable, with_columns
from hachimi_ray.prompts.sources import Source, refuse_unused_options, require_variation
from hachimi_ray.prompts.streams import check_encoding, error_text


def read_source(source: Source, options: InputOptions, *, quiet: bool = False) -> Iterator[pa.RecordBatch]:
    format, options = FORMATS[source.kind], source.own_options(options)
    notices = Notices(source.name, quiet=quiet)
    found = format.read(source.location, options, notices) if source.size else iter(())
    rows = 0
    try:
        for batch in _finished(found, options, notices, format.record, note=not quiet):
            rows += len(batch)
            yield batch
    except OSError as error:
        raise InputError(f"Can't read {source.name}: {error_text(error)}.") from None
    if not rows and not source.part:
        raise InputError(f"{source.name} holds no prompts.")
    if not rows:
        notices.say("it holds no prompts.")


def read_table(table: pa.Table, options: InputOptions, name: str, first_row: int = 0) -> Iterator[pa.RecordBatch]:
    """Read one block of a larger table. `first_row` is the number of rows before the block."""
    refuse_unused_options(options, COLUMN_OPTIONS, name)
    require_variation(options)
    if len(table):
        notices = Notices(name)
        yield from _finished(arrow.table_rows(table, first_row + 1, options, notices), options, notices, "row {row}")


def read_list(prompts: Iterable[Any], options: InputOptions) -> Iterator[pa.RecordBatch]:
    """Each item is a prompt, a list of one row's captions, or a dict of columns."""
    notices = Notices("The list of prompts")
    refuse_unused_options(options, COLUMN_OPTIONS, "a list of prompts")
    require_variation(options)
    items = ((number, value, 0) for number, value in enumerate(prompts, 1))
    yield from _finished(batches(objects.records(items, options, notices, "item")), options, notices, "item {row}")


def _finished(
    found: Iterator[pa.RecordBatch], options: InputOptions, notices: Notices, unit: str, note: bool = False
) -> Iterator[pa.RecordBatch]:
    check_encoding(options.encoding)
    affixes = options.prefix + options.suffix
    if "\0" in affixes or printable(affixes) != affixes:
        raise InputError("--prefix and --suffix must be valid Unicode text without NUL characters.")
    for whole in found:
        for batch in slices(whole, options):
            batch = checked(batch, options, notices.source, unit)
            if note:
                note_doubtful(batch, notices, unit)
            yield with_columns(
                batch,
                prompts=_with_affixes(_with_variants(batch["prompts"], options), options),
                prompts_2=_with_affixes(_with_variants(batch["prompts_2"], options), options, keep_empty=True),
            )
    notices.flush()


def _variants(caption: str, options: InputOptions) -> list[str]:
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


def _with_variants(column: pa.Array, options: InputOptions) -> pa.Array:
    """Add the variants to each row: first the original captions, then one variant of each, and so on."""
    if options.tag_variants == 1 or column.null_count == len(column):
        return column
    rows = [
        row and [text for turn in zip(*(_variants(caption, options) for caption in row), strict=True) for text in turn]
        for row in column.to_pylist()
    ]
    return pa.array(rows, CAPTIONS)


def _with_affixes(column: pa.Array, options: InputOptions, *, keep_empty: bool = False) -> pa.Array:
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
