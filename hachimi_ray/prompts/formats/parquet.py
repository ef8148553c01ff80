"""Parquet. Only the columns in use are read, so images in the same file cost nothing."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import Columns, choose_kept
from hachimi_ray.prompts.formats import arrow
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import rows_per_batch
from hachimi_ray.prompts.streams import CHUNK_BYTES, error_text


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    try:
        with location.open() as stream:
            file = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True)
            columns = arrow.choose_columns(file.schema_arrow, options, notices.source)
            names = [None if i is None else file.schema_arrow.names[i] for i in columns]
            kept = choose_kept(every := file.schema_arrow.names, options, notices.source).values()
            used = list(dict.fromkeys(name for name in (*names, *(every[i] for i in kept)) if name is not None))
            first = 1
            for group in range(file.num_row_groups):
                # This uses the size of all columns: asking for one column's aborts the process on damaged metadata.
                metadata = file.metadata.row_group(group)
                size = rows_per_batch(metadata.num_rows, metadata.total_byte_size)
                for batch in file.iter_batches(size, row_groups=[group], columns=used, use_threads=False):
                    positions: list[Any] = [None if name is None else batch.schema.names.index(name) for name in names]
                    yield arrow.rows(batch, Columns(*positions), first, options, notices)
                    first += len(batch)
    except MemoryError:  # Arrow's MemoryError is also an ArrowException, but the file is not at fault
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(
            f"Can't read {location} as Parquet: {error_text(error)}. Is it a whole Parquet file?"
        ) from None
