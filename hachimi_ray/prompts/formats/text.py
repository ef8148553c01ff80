"""Plain text: one prompt per line."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.csv_header import refuse_table
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import (
    MAX_PROMPT_BYTES,
    PROMPT_TOO_LONG,
    bad_record,
    batches,
    numbered,
    singletons,
)
from hachimi_ray.prompts.streams import line_blocks, text_chunks


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    line, blocks = 1, line_blocks(text_chunks(location, options.encoding), MAX_PROMPT_BYTES)
    head = list(itertools.islice(blocks, 1))
    if any(head) and not options.no_header:
        head += itertools.islice(blocks, 1)  # a last line without a newline is a block of its own
        refuse_table("\n".join(filter(None, head)), notices.source)
    for block in itertools.chain(head, blocks):
        if block is None:
            yield from batches([bad_record(line, PROMPT_TOO_LONG)])
            line += 1
            continue
        prompts = pc.split_pattern(pa.array([block], pa.string()), "\n").flatten()
        yield numbered(line, singletons(prompts))
        line += len(prompts)
