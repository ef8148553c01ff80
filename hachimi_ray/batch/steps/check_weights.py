"""Part of the commit step: finding a weight that overflows now, and not when a trainer reads its row."""

from collections.abc import Iterable

import numpy as np

from hachimi_ray.errors import WeightError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.read.rows import RowReader
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.store.weights import WeightRanges

# Up to this weight, a token's hidden state would have to reach 1,000 to overflow fp16. Reading every weighted
# window back would make each edit cost as much as reading the store. Readers check every result anyway.
_HARMLESS = 32


def risky_rows(ranges: WeightRanges) -> np.ndarray:
    return ranges.rows[np.maximum(-ranges.lowest, ranges.highest) > _HARMLESS]


def check_weights(root: Location, manifest: Manifest, numbers: Iterable[int]) -> None:
    """Apply the weights of these rows of a version that is about to be committed."""
    rows, windows = RowReader(root, manifest), WindowReader(root, manifest)
    for row in map(rows.__getitem__, numbers):
        try:
            for places in row.places:
                windows.read(places)
        except WeightError as error:
            raise WeightError(f"{manifest.sources[row.source].name}, row {row.id!r}: {error}") from None
