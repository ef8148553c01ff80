"""Warning that rows share an id, which look-ups and most exports will refuse later."""

import logging
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

COMPARED_IDS = 200_000  # per run, so that the check needs the same memory for any input


def warn_of_repeated_ids(names: Sequence[str], ids: Sequence[pa.Array]) -> None:
    """`ids` holds the first ids of each of the named inputs."""
    counts = pc.value_counts(pa.chunked_array(ids, pa.string()))
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return
    first, *others = (name for name, own in zip(names, ids, strict=True) if pc.index(own, repeated[0]).as_py() >= 0)
    logger.warning(
        "Several rows have the id %r, in %s%s. They are all stored, but looking up a repeated id is an error, and so "
        "is an export that names files by id. %s",
        repeated[0].as_py(),
        " and ".join([first, *others[:1]]),
        f", and at least {len(repeated) - 1:,} more id(s) are repeated" if len(repeated) > 1 else "",
        "Extract each input into a store of its own to avoid that."
        if others
        else "To avoid that, pass another --id-column, or give each image one row with a list of captions.",
    )
