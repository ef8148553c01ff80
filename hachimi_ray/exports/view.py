"""The store as an export format sees it."""

import bisect
import functools
import itertools
import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.families.family import POOLED, TEXT, TOKEN_IDS
from hachimi_ray.families.registry import family_named
from hachimi_ray.location import Location, is_uri, locate
from hachimi_ray.options import flag_name
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.image_paths import CONFIGS
from hachimi_ray.store.manifest import IN_MEMORY, read_manifest
from hachimi_ray.store.read.rows import Place, Row, RowReader
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.store.record import recorded_run
from hachimi_ray.store.tables import read_table
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS
from hachimi_ray.workers import Workers

log = logging.getLogger(__name__)

TABLES = [kind for kind, format in FORMATS.items() if "id_column" in format.options]  # files with columns
DIFFUSERS_NAMES = {TEXT: "prompt_embeds", POOLED: "pooled_prompt_embeds", TOKEN_IDS: "t5_input_ids"}
_SHARD_BYTES = 128 << 20  # a typical size, for dividing the work


class Output(NamedTuple):
    """One file that the export should contain. It is small, and can be pickled."""

    file: Location
    digest: str  # a hash of everything that its content depends on
    content: Any  # tells the format's write function what to put in it
    size: int  # the bytes of its embeddings, which is nearly that of the file
    shards: set[int]  # that it is copied from
    trainer_rewrites: bool = False  # the trainer writes this file too, and its version is left in place


def command(name: str, argument: Location, /, **options: Any) -> str:
    """One of hachimi's commands as a message shows it, ready to be pasted into a shell."""
    words = ["hachimi", name, str(argument)]
    for option, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            if each not in (None, ""):
                words += [flag_name(option)] if each is True else [flag_name(option), str(each)]
    return f"`{shlex.join(words)}`"


class StoreView:
    """One version of a store, opened without torch.

    It is `fresh` if the run that made it has just read the inputs. With `replaces`, it is exported by `hachimi cache`.
    """

    def __init__(
        self,
        root: Location,
        version: int | None = None,
        *,
        out: Location | None = None,
        fresh: bool = False,
        replaces: bool = False,
    ) -> None:
        self.root, self.manifest, self.is_fresh, self.replaces = root, read_manifest(root, version), fresh, replaces
        self.rows, self.windows = RowReader(root, self.manifest), WindowReader(root, self.manifest)
        self.family, self.layout = self.manifest.encoder.family_name, self.windows.layout
        self.first_rows = [0, *itertools.accumulate(source.rows for source in self.manifest.sources)]
        self._index_starts = [0, *itertools.accumulate(table.rows for table in self.manifest.index)]
        self._given = [root, out] if out else [root]
        # The end of a fix. A config says where its trainer looks, so those files can't go elsewhere.
        is_placed = not out and any(source.kind in CONFIGS for source in self.manifest.sources)
        self.or_elsewhere = "" if is_placed else ", or choose another folder with --out"
        self._token_counts: tuple[int, list[int]] = -1, []  # of one file of the index

    def source_batches(self, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Streams the index rows of source `number`."""
        row, end = self.first_rows[number : number + 2]
        while row < end:
            part = bisect.bisect_right(self._index_starts, row) - 1
            table = read_table(self.root, self.manifest.index[part], columns)
            yield from table.slice(row - self._index_starts[part], end - row).to_batches()
            row = self._index_starts[part + 1]

    @functools.cached_property
    def reachable_sources(self) -> dict[int, Location]:
        """By number, the sources that are still where they were read.

        A URI is recorded without its credentials and settings. Those of the store or of `out` are used if it is in the
        same bucket, and otherwise the environment's, unless the URI is known to need its own.
        """
        found, unreachable = {}, set()
        for number, source in enumerate(self.manifest.sources):
            bucket = tuple(source.name.split("/")[:3])
            if source.kind in IN_MEMORY or bucket in unreachable:
                continue
            if source.has_settings and not is_uri(source.name):  # a dataset config whose --base-dir had them
                continue
            try:
                location = locate(source.name, self._given) or (None if source.has_settings else Location(source.name))
                if location and location.exists():
                    found[number] = location
            except (OSError, InputError, pa.ArrowException):
                if is_uri(source.name):
                    unreachable.add(bucket)  # every further attempt would take as long to fail
        return found

    @functools.cached_property
    def model_options(self) -> dict[str, Any]:
        """Those of the run that made this version. One that was left out is None, or absent."""
        recorded = (recorded_run(self.root, self.manifest) or {}).get("model", {})
        return {"model": self.manifest.encoder.model, **recorded}

    def repair(self, **options: Any) -> str:
        """Says how to repeat the last run with these options changed, as in "Run `hachimi update STORE`"."""
        # `update` keeps the rows that it can't read again, so it can't apply another option to them.
        if options and any(source.kind in IN_MEMORY for source in self.manifest.sources):
            return "Call `extract()` again with " + ", ".join(f"{name}={value!r}" for name, value in options.items())
        if recorded_run(self.root, self.manifest) is None:
            added = " ".join(f"{flag_name(name)} {value}" for name, value in options.items())
            return "Run the store's `hachimi extract` command again" + (added and f" with {added}")
        return f"Run {command('update', self.root, **options)}"

    def tokens(self, row: Row) -> int:
        """The token count of the row's unchanged caption, before truncation. It is fast for rows in their order."""
        part = bisect.bisect_right(self._index_starts, row.number) - 1
        if (held := self._token_counts)[0] != part:
            column = read_table(self.root, self.manifest.index[part], ["tokens"])["tokens"]
            held = self._token_counts = part, pc.list_element(column, 0).to_pylist()
        return held[1][row.number - self._index_starts[part]]

    def real_rows(self, row: Row) -> int:
        """The length of the row's `text_embeds` in a family that stores no padding."""
        return int(self.layout.rows_for(np.array(self.tokens(row))))

    def places(self, row: Row, max_tokens: int | None, variant: int = 0) -> list[Place]:
        """The positions of a caption's windows. With `max_tokens`, they are cut or padded with the empty window."""
        places = row.places[variant]
        if max_tokens is None:
            return places
        count = max_tokens // WINDOW_TOKENS
        if len(places) < count and row.truncated[variant]:
            raise InputError(
                f"The store cut {row.id!r} off at {len(places) * WINDOW_TOKENS} tokens, so --max-tokens {max_tokens} "
                f"would train on half a caption. {self.repair(max_windows=count)}, which encodes only the missing "
                "windows, and export again."
            )
        return places[:count] + [self.windows.empty] * (count - len(places))

    def read(self, places: Sequence[Place]) -> tuple[np.ndarray, np.ndarray]:
        """A caption's joined hidden states and its pooled vector, in a family that has one."""
        outputs = self.windows.read(places)
        return outputs[TEXT], outputs[POOLED]

    def digest(self, places: Iterable[Place], *texts: str) -> str:
        named = [self.windows.content(place) for place in places]
        return xxhash.xxh3_128_hexdigest(ascii((named, texts)).encode())

    def output(
        self, file: Location, places: list[Place], *texts: str, rows: Iterable[Row], content: Any = None
    ) -> Output:
        """The file of these windows, which belong to `rows`.

        `texts` are whatever else the file depends on. `content` defaults to the places.
        """
        shards = {
            used.shard for place in places for used in ((place, self.windows.empty) if place.weights else [place])
        }
        if self.layout.trimmed:
            size = sum(self._bytes(self.real_rows(row)) for row in rows)
        else:
            size = len(places) * self._bytes(self.layout.rows)
        return Output(file, self.digest(places, *texts), places if content is None else content, size, shards)

    def rows_per_file(self, most: int, most_bytes: int) -> int:
        """`most`, or fewer if the family pads its windows so much that they would exceed `most_bytes`."""
        return most if self.layout.trimmed else max(1, min(most, most_bytes // self._bytes(self.layout.rows)))

    def _bytes(self, text_rows: int) -> int:
        return np.dtype(self.layout.dtype).itemsize * (text_rows * self.layout.width + self.layout.pooled_width)

    def verify(self, shards: Iterable[int], workers: Workers) -> None:
        """Raises unless these shards match their checksums."""
        places = ([Place(shard, 0)] for shard in sorted(shards))
        for _ in workers(self.windows.verify, places, size=lambda _: _SHARD_BYTES):
            pass

    def leave_to_trainer(self, problem: str, fix: str) -> None:
        """Reports captions that the trainer will encode itself, which is harmless if it has the store's encoder."""
        for part in ("lora", "embedding"):
            if self.manifest.encoder.parts.get(part):
                raise InputError(f"{problem} Its encoder lacks this store's --{part}, so the two would differ. {fix}")
        log.warning("%s %s", problem, fix)

    def require_default_layer(self, trainer: str) -> None:
        family = family_named(self.family)
        usual = family.slots[0].layer
        if (layer := self.manifest.encoder.parts.get("layer", usual)) != usual:
            raise InputError(
                f"The store holds layer {layer}, but {trainer} always conditions {family.title} on layer {usual} and "
                "would not notice the difference. Extract another store without --layer."
            )
