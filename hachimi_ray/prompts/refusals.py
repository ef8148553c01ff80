"""With `--on-error skip`, a prompt that its dialect refuses is a bad record."""

from collections.abc import Iterator

import pyarrow as pa

from hachimi_ray.errors import PromptError
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.rows import with_errors
from hachimi_ray.text.dialects.dialect import Loaded, Syntax


def refusal(name: str | None, kind: str, source_row: int, id: str | None, error: PromptError) -> str:
    """Names the record as its reader does. A list or a Ray Dataset has no format, and no name of its own."""
    name, record = (name, FORMATS[kind].record) if kind in FORMATS else (f"The {kind} of prompts", "item {row}")
    return f"{name}, {record.format(row=source_row, id=id)}: {error}"


def skip_refused(
    batches: Iterator[pa.RecordBatch], name: str | None, kind: str, variants: int, syntax: Syntax, loaded: Loaded
) -> Iterator[pa.RecordBatch]:
    """Only a row's original captions count, so an export finds the same rows without making their variants again."""
    for batch in batches:
        errors = batch["error"].to_pylist()
        columns = batch.select(["source_row", "id", "prompts", "prompts_2"]).to_pydict().values()
        for row, (source_row, id, *sides) in enumerate(zip(*columns, strict=True)):
            try:
                for prompts in filter(None, sides):
                    for prompt in prompts[: len(prompts) // variants]:
                        syntax.pieces(prompt, loaded)
            except PromptError as error:
                errors[row] = refusal(name, kind, source_row, id, error)
        yield with_errors(batch, errors)
