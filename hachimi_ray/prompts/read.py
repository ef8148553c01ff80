"""Reading any input as batches of checked rows, in the schema `ROW_SCHEMA`."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.checks import checked
from hachimi_ray.prompts.columns import COLUMN_OPTIONS
from hachimi_ray.prompts.formats import arrow, objects
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.markup import note_doubtful
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import batches, printable, with_columns
from hachimi_ray.prompts.sizes import oversized, slices
from hachimi_ray.prompts.sources import Source, refuse_unused_options
from hachimi_ray.prompts.streams import check_encoding, error_text
from hachimi_ray.prompts.variants import require_variation, with_affixes, with_variants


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
        yield from _finished(arrow.read(table, first_row + 1, options, notices), options, notices, "row {row}")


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
    def place(row: int, id: str | None) -> str:
        return f"{notices.source}, {unit.format(row=row, id=id)}"

    check_encoding(options.encoding)
    affixes = options.prefix + options.suffix
    if "\0" in affixes or printable(affixes) != affixes:
        raise InputError("--prefix and --suffix must be valid Unicode text without NUL characters.")
    for whole in found:
        for batch in slices(whole, options):
            batch = checked(batch, place, oversized(batch, options), skip=options.on_error == "skip")
            if note:
                note_doubtful(batch, notices, unit)
            yield with_columns(
                batch,
                prompts=with_affixes(with_variants(batch["prompts"], options), options),
                prompts_2=with_affixes(with_variants(batch["prompts_2"], options), options, keep_empty=True),
            )
    notices.flush()
