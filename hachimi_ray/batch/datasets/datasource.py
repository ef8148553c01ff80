"""Divides a store's rows among Ray Data's read tasks. Importing this module imports Ray."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import pyarrow as pa
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

Blocks = Callable[[int, int, float], Iterator[pa.Table]]  # takes a range of rows, and the bytes of a block

_MOST_TASKS = 10_000  # the driver holds them all; beyond this, each task yields several blocks


class StoreDatasource(Datasource):
    def __init__(self, rows: int, row_bytes: int, schema: pa.Schema, blocks: Blocks) -> None:
        super().__init__()
        self._rows, self._row_bytes, self._schema, self._blocks = rows, row_bytes, schema, blocks

    def estimate_inmemory_data_size(self) -> int:
        return self._rows * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: DataContext | None = None
    ) -> list[ReadTask]:
        block_bytes = (data_context or DataContext.get_current()).target_max_block_size or math.inf
        count = min(parallelism, self._rows, _MOST_TASKS)
        tasks = []
        for start, stop in itertools.pairwise(self._rows * number // count for number in range(count + 1)):
            rows = min(stop - start, per_task_row_limit or stop)
            metadata = BlockMetadata(
                num_rows=rows, size_bytes=rows * self._row_bytes, input_files=None, exec_stats=None
            )
            read = functools.partial(self._blocks, start, start + rows, block_bytes)
            tasks.append(ReadTask(read, metadata, self._schema))
        return tasks
