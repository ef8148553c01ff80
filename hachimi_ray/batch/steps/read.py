"""The read step: files, Python lists and Ray Datasets become parts, each small enough for one task and index file."""

import dataclasses
import functools
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import BAD_RECORDS, PART_ROWS, Scratch
from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, redact
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.checks import skip_refused
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.image_paths import CONFIGS
from hachimi_ray.prompts.kept import KeptError, join_batches
from hachimi_ray.prompts.listing import STORE_FILE
from hachimi_ray.prompts.notices import COMPARED_IDS, warn_of_repeated_ids
from hachimi_ray.prompts.read import read_list, read_source, read_table
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.prompts.sources import Source, find_sources
from hachimi_ray.store.kept import KeptType, as_text, choose_types, types_of
from hachimi_ray.store.manifest import Manifest, SourceRecord, TableFile
from hachimi_ray.store.record import flattened, read_recipe
from hachimi_ray.text.dialects.dialect import Dialect, Loaded

logger = logging.getLogger(__name__)

PART_PROMPTS = 100_000
PART_BYTES = 32 << 20
_PART_IDS = 32 << 20  # a part has fewer prompts if their first windows have more ids than this
# These are recorded only if they are set, so that a source's record equals the one that an earlier release wrote.
_LATER_OPTIONS = ("keep_column", "no_header", "base_dir", "caption_extension")


@dataclass(frozen=True)
class Input:
    kind: str
    read: Callable[[], Iterator[pa.RecordBatch]]
    options: InputOptions
    name: str | None = None  # None for a list or Dataset, which is named by its content after it is read
    size: int = 0
    stamp: str = ""
    location: Location | None = None
    subsets: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    source: Source | None = None


@dataclass(frozen=True)
class Part:
    name: str  # of its scratch files
    rows: int
    prompts: int  # including variants
    skipped: int = 0
    source: int = 0
    first_row: int = 0
    earlier_index: TableFile | None = None  # with --append, the previous version's file that it was read from
    column_types: dict[str, KeptType] = dataclasses.field(default_factory=dict)  # of the columns of --keep-column


SourceParts = tuple[SourceRecord, list[Part]]


@dataclass(frozen=True)
class Rows:
    """The rows of the version that this run will commit."""

    sources: list[SourceRecord]
    parts: list[Part]
    earlier_skipped: list[TableFile]  # with --append, the previous version's tables of skipped records
    kept_columns: pa.Schema  # those of --keep-column
    extended: Manifest | None = None  # with --append, a version whose index comes before `parts` and stays as it is

    @property
    def count(self) -> int:
        return self.earlier_count("rows") + sum(part.rows for part in self.parts)

    def earlier_count(self, name: str) -> int:
        return self.extended.counts.get(name, 0) if self.extended else 0

    @property
    def prompts(self) -> int:
        return sum(part.prompts for part in self.parts)

    @property
    def skipped(self) -> int:
        return sum(part.skipped for part in self.parts) + sum(table.rows for table in self.earlier_skipped)


def collect_inputs(given: Sequence[Any], options: InputOptions, store: Location) -> list[Input]:
    """Expand folders and globs, and describe every input in the same way. No rows are read yet."""
    groups = [list(group) for _, group in itertools.groupby(flattened(given), _is_path)]
    inputs: list[Input] = []
    for group in groups:
        if _is_path(group[0]):
            sources = find_sources(group, options, whole_run=len(groups) == 1)
            inputs += [file_input(source, options) for source in sources]
        else:
            inputs += [_memory_input(item, options) for item in group]
    inputs = [found for found in inputs if not is_own_file(store, found.name or "")]
    if not inputs:
        raise InputError("There is nothing to read. Name a prompt file, a folder of captioned images or a glob.")
    return inputs


def is_own_file(store: Location, name: str) -> bool:
    """The store's own files are never inputs, even if a shell pattern matched them."""
    return bool(re.fullmatch(f"{re.escape(str(store))}/(?:{STORE_FILE})", name))


def file_input(source: Source, options: InputOptions) -> Input:
    read = functools.partial(read_source, source, options)
    options = source.own_options(options)
    return Input(
        source.kind, read, options, source.name, source.size, source.signature, source.location, source.subsets, source
    )


def with_input_defaults(inputs: Sequence[Input], reading: InputOptions) -> InputOptions:
    """Fill in what a trainer's config decides, so that the options repeat this run from any folder."""
    configs = [found for found in inputs if found.kind in CONFIGS]
    if len(folders := {found.options.base_dir for found in configs} - {None}) == 1:
        reading = dataclasses.replace(reading, base_dir=folders.pop())
    return reading


def default_dialect(inputs: Sequence[Input]) -> str | None:
    return "kohya" if any(found.kind == "kohya" for found in inputs) else None


def with_config_windows(run: Run, inputs: Sequence[Input], explicit: Collection[str]) -> tuple[Run, Collection[str]]:
    """Without --max-windows, a training config decides it. That is not recorded, so an update follows the config."""
    configs = [config for found in inputs if (config := found.source and found.source.config) and config.settings]
    if run.model.max_windows or not configs or run.checkpoint.family.language:
        return run, explicit
    last = run.previous and read_recipe(run.root, run.previous)
    if not (last and last.model.get("max_windows")):  # or the user has left the option out
        explicit = {*explicit, "max_windows"}
    windows = max(config.max_windows or 0 for config in configs) or None
    return dataclasses.replace(run, model=dataclasses.replace(run.model, max_windows=windows)), explicit


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _memory_input(item: Any, options: InputOptions) -> Input:
    own = dataclasses.replace(options, variants=options.tag_variants)
    if "ray.data" in sys.modules and isinstance(item, sys.modules["ray.data"].Dataset):
        return Input("dataset", functools.partial(_read_dataset, item, options), own)
    if not isinstance(item, list | tuple):
        raise InputError(f"An input is a path, a list of prompts or a Ray Dataset, not {type(item).__name__!r}.")
    if item and all(isinstance(text, str) and "." in text and os.path.isfile(text) for text in item):
        raise InputError(
            f"A list of strings is taken as prompts, but these name files ({item[0]}). "
            "Pass files as separate arguments, extract(*paths, out=...), or as pathlib.Path objects."
        )
    return Input("list", functools.partial(read_list, item, options), own)


def _read_dataset(dataset: Any, options: InputOptions) -> Iterator[pa.RecordBatch]:
    execution = dataset.context.execution_options
    ordered, execution.preserve_order = execution.preserve_order, True
    try:
        row = 0
        for table in dataset.iter_batches(batch_size=20_000, batch_format="pyarrow"):
            yield from read_table(table, options, "the Ray Dataset", first_row=row)
            row += table.num_rows
    finally:
        execution.preserve_order = ordered


def read_rows(run: Run, inputs: list[Input]) -> Rows:
    """Read the inputs, which replace the store's rows."""
    rows = number_rows(read_parts(run, inputs))
    names = {source.name for source in rows.sources}
    earlier = run.previous.sources if run.previous and "append" not in run.options.without else []
    if dropped := [source.name for source in earlier if source.name not in names]:
        more = f" and {len(dropped) - 1} more" if dropped[1:] else ""
        logger.warning(
            f"The store will no longer list the rows of {dropped[0]}{more}, since its index describes this "
            "run's inputs. Pass --append to keep them."
        )
    return rows


def read_parts(run: Run, inputs: list[Input]) -> list[SourceParts]:
    """Write each input's rows to scratch files, with one task per input."""
    # Lists and Datasets can only be read in the driver.
    size = sum(found.size for found in inputs) if all(found.name for found in inputs) else 0
    files = [(found.location, found.name or "") for found in inputs if found.location and found.location.is_local]
    mapper = run.session.mapper(size=size, reads=files)
    windower, most_ids = run.windower, COMPARED_IDS // max(len(inputs), 1) + 1
    most_prompts = min(PART_PROMPTS, _PART_IDS // windower.empty.size)
    read = functools.partial(
        _read_input, run.scratch, run.base.image_ids, windower.dialect, windower.loaded, most_ids, most_prompts
    )
    results = mapper(read, list(enumerate(inputs)))
    sources = [
        (_record(found, digest, parts), parts) for found, (digest, parts, _) in zip(inputs, results, strict=True)
    ]
    warn_of_repeated_ids([source.name for source, _ in sources], [ids for _, _, ids in results])
    return sources


def _record(found: Input, digest: str, parts: list[Part]) -> SourceRecord:
    name, rows = found.name or f"{found.kind}:{digest[:12]}", sum(part.rows for part in parts)
    options = dataclasses.asdict(found.options) | {"keep_column": list(found.options.keep_column)}  # as JSON has it
    options = {option: value for option, value in options.items() if value or option not in _LATER_OPTIONS}
    has_settings = bool(found.location and found.location.has_settings)
    if base_dir := found.options.base_dir:
        options["base_dir"] = redact(base_dir)
        has_settings |= options["base_dir"] != base_dir
    return SourceRecord(name, found.kind, rows, digest, found.stamp, options, has_settings, found.subsets)


def number_rows(sources: list[SourceParts], earlier_skipped: Sequence[TableFile] = ()) -> Rows:
    """Give each part the number of its source and of its first row."""
    parts, rows = [], 0
    for number, (_, of_source) in enumerate(sources):
        for part in of_source:
            parts.append(dataclasses.replace(part, source=number, first_row=rows))
            rows += part.rows
    if not rows:
        raise InputError("The inputs hold no usable prompt. Run with --on-error stop to see the first bad record.")
    types = [(sources[part.source][0].name, part.column_types) for part in parts if part.rows]
    kept_columns = choose_types(types, appending=any(part.earlier_index for part in parts))
    return Rows([source for source, _ in sources], parts, list(earlier_skipped), kept_columns)


def _read_input(
    scratch: Scratch,
    image_ids: bool,
    dialect: Dialect,
    loaded: Loaded,
    most_ids: int,
    most_prompts: int,
    item: tuple[int, Input],
) -> tuple[str, list[Part], pa.Array]:
    """Returns the digest of the input's rows, its parts, and its first ids."""
    number, found = item
    digest, infer = xxhash.xxh3_128(), found.kind in FORMATS and not FORMATS[found.kind].has_types
    parts: list[Part] = []
    ids, batches = pa.array([], pa.string()), found.read()
    if dialect.syntax and found.options.on_error == "skip":
        batches = skip_refused(batches, found.name, found.kind, found.options.tag_variants, dialect.syntax, loaded)
    for table in _tables(found, batches, image_ids, most_prompts):
        name = f"{number}-{len(parts)}"
        good, bad = table.filter(table["error"].is_null()), table.filter(table["error"].is_valid())
        digest.update(_content(good))
        ids = pa.concat_arrays([ids, *good["id"].drop_null()[: most_ids - len(ids)].chunks])
        if bad.num_rows:
            scratch.put(BAD_RECORDS, name, [bad])
        parts.append(dataclasses.replace(write_part(scratch, name, good, infer=infer), skipped=bad.num_rows))
    return digest.hexdigest(), parts, ids


def _tables(found: Input, batches: Iterator[pa.RecordBatch], image_ids: bool, most_prompts: int) -> Iterator[pa.Table]:
    try:
        yield from _part_sized(map(with_image_ids, batches) if image_ids else batches, most_prompts)
    except KeptError as error:
        raise InputError(f"In {found.name or f'the {found.kind}'}, {error}") from None


def write_part(scratch: Scratch, name: str, table: pa.Table, *, infer: bool = False) -> Part:
    scratch.put(PART_ROWS, name, [table])
    return Part(name, table.num_rows, len(pc.list_flatten(table["prompts"])), column_types=types_of(table, infer=infer))


def _part_sized(batches: Iterator[pa.RecordBatch], most_prompts: int) -> Iterator[pa.Table]:
    held, prompts, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        prompts += max(batch.num_rows, len(batch["prompts"].flatten()))
        size += batch.nbytes
        if prompts >= most_prompts or size >= PART_BYTES:
            yield join_batches(held)
            held, prompts, size = [], 0, 0
    if held:
        yield join_batches(held)


def _content(table: pa.Table) -> pa.Buffer:
    """The rows' ids, texts and kept values, as bytes that don't depend on the boundaries between batches."""
    texts = [table["id"], *(pc.binary_join(table[name], "\x1f") for name in ("prompts", "prompts_2"))]
    if "kept" in table.column_names:
        texts.append(pa.array(map(as_text, table["kept"].to_pylist()), pa.string()))
    lines = pc.binary_join_element_wise(*texts, "", "\x1e", null_handling="replace").combine_chunks()
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()
