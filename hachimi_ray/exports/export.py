"""The entry point of an export, and the checks that all formats share."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import pyarrow.compute as pc

from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.exports.caption_check import check_captions
from hachimi_ray.exports.formats import ai_toolkit, files, kohya, musubi, parquet, simpletuner, webdataset
from hachimi_ray.exports.plan import ExportPlan, Tally
from hachimi_ray.exports.sync import ExportResult, ProgressCallback, carry_out, find_changes
from hachimi_ray.exports.view import StoreView, command
from hachimi_ray.families.registry import family_named
from hachimi_ray.location import Location, is_uri
from hachimi_ray.prompts.image_paths import CONFIGS
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.record import ExportRecord, record_export, recorded_exports
from hachimi_ray.store.write.lock import CheckLock, export_lock
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS
from hachimi_ray.text.dialects.kohya import differs_from_plain
from hachimi_ray.workers import Workers, in_threads

log = logging.getLogger(__name__)


class _Format(NamedTuple):
    module: ModuleType  # has a function `plan`, and the names of the `FAMILIES` that it is for, where None means all
    trainer: str | None = None  # that reads the files in place of encoding, and writes such files itself
    dialect: str | None = None  # in which that trainer gives captions to CLIP
    checks_captions: bool = False  # its `plan` compares more than the inputs as they were read
    ordered: bool = False  # its rows are paired with images by position


FORMATS = {
    "files": _Format(files),
    "kohya": _Format(kohya, "kohya", "kohya", checks_captions=True),
    "musubi": _Format(musubi, "musubi-tuner", checks_captions=True),
    "ai-toolkit": _Format(ai_toolkit, "ai-toolkit", "plain", checks_captions=True),
    "simpletuner": _Format(simpletuner, "SimpleTuner", "plain"),
    "webdataset": _Format(webdataset, ordered=True),
    "parquet": _Format(parquet, ordered=True),
}
MAX_TOKENS = (75, 150, 225)
BESIDE_IMAGES = ("kohya", "ai-toolkit")  # where their files go by default
_SYNTAX = re.compile(r"[()[\]]|\bBREAK\b|<lora:|embedding:")


def export(
    store: str | os.PathLike[str] | Location,
    format: str,
    out: str | os.PathLike[str] | Location | None = None,
    *,
    max_tokens: int | None = None,
    overwrite: bool = False,
    as_stored: bool = False,
    replace: bool = False,
    progress: ProgressCallback | None = None,
    workers: Workers = in_threads,
    address: str | None = None,
    check_lock: CheckLock | None = None,
) -> tuple[ExportResult, ExportPlan]:
    """All checks precede the first change. `address` is that of the workers' cluster, and is only recorded.

    `replace` is `overwrite` that keeps the files that are up to date, and takes the store's length as it is.
    A run that already holds the store's lock passes its `check_lock`.
    """
    if format not in FORMATS:
        raise InputError(f"--format takes one of {', '.join(FORMATS)}, not {format!r}.")
    if max_tokens not in (None, *MAX_TOKENS):
        raise InputError(f"--max-tokens takes 75, 150 or 225, not {max_tokens}.")
    if out == "":  # probably an unset shell variable; it would otherwise mean the working folder
        raise InputError("--out is empty. Name a folder, or leave the option out.")
    root, folder = _location(store), None if out is None else _location(out)
    manifest = read_manifest(root)  # check that this is a store before creating a lock in it
    names_its_folders = all(source.kind == format for source in manifest.sources) and format in CONFIGS
    if folder is None and format not in BESIDE_IMAGES and not names_its_folders:
        folder = root / "exports" / format
    with contextlib.nullcontext() if check_lock else export_lock(root, format, folder):
        stored = StoreView(root, out=folder, fresh=bool(check_lock), replaces=replace)
        record = _own_record(stored, format, folder)
        if record and _has_windows(stored):
            max_tokens = max_tokens or record.max_tokens
        plan = _plan(stored, format, folder, max_tokens, as_stored=as_stored)
        dialect = stored.manifest.dialect
        wants_weights = stored.manifest.has_weights and (as_stored or bool(record and record.dialect == dialect))
        _check_dialect(stored, format, folder, wants_weights=wants_weights)
        # Between two exports, a trainer caches the captions that it does not find.
        adopt = bool(record and FORMATS[format].trainer)
        changes = find_changes(
            plan, stored, workers, overwrite=overwrite or replace, keep_current=not overwrite, adopt=adopt
        )
        if check_lock:
            check_lock()
        # It is recorded first, so that `hachimi update` also finishes an export that was interrupted.
        record_export(root, stored.manifest, format, folder, max_tokens, address, dialect if wants_weights else None)
        result = carry_out(changes, plan, stored, workers, progress)
        if read_manifest(root) != stored.manifest:  # a read-only store has no lock, and a lease can be lost
            raise StoreError(f"A run changed {root} during this export, so its files may be outdated. Export again.")
    return result, plan


def _own_record(stored: StoreView, format: str, folder: Location | None) -> ExportRecord | None:
    """The record of this store's earlier export of the format to the folder, unless that folder was deleted."""
    with contextlib.suppress(NotADirectoryError):
        for record in recorded_exports(stored.root):
            is_ours = record.is_inside or record.store_id == stored.manifest.store_id
            if is_ours and (record.format, record.folder(stored.root)) == (format, folder and str(folder)):
                return record if folder is None or folder.exists() else None
    return None


def _plan(
    stored: StoreView, format: str, folder: Location | None, max_tokens: int | None, *, as_stored: bool
) -> ExportPlan:
    _refuse_what_does_not_apply(stored, format, max_tokens)
    if absent := stored.windows.absent():
        raise stored.windows.error(absent[0])
    stored.rows.verify()
    if folder is not None and folder.info().is_file:
        raise InputError(f"{folder} is a file. --out takes a folder.")
    chosen = FORMATS[format]
    if chosen.checks_captions:
        plan = chosen.module.plan(stored, folder, max_tokens, as_stored=as_stored)
    else:
        if not as_stored:
            check_captions(stored, stored.reachable_sources, ordered=chosen.ordered)
        plan = chosen.module.plan(stored, folder, max_tokens)
    _protect_originals(stored, plan)
    _log_notices(stored, format, plan.max_tokens or max_tokens or (WINDOW_TOKENS if chosen.dialect else None))
    return plan


def _has_windows(stored: StoreView) -> bool:
    """Whether a caption's length is counted in CLIP's windows, as --max-tokens does."""
    return not stored.layout.max_length and stored.layout.tokens == WINDOW_TOKENS


def _refuse_what_does_not_apply(stored: StoreView, format: str, max_tokens: int | None) -> None:
    family = stored.family
    usable = [name for name, each in FORMATS.items() if family in (each.module.FAMILIES or [family])]
    if format not in usable:
        raise InputError(
            f"--format {format} is for {_listed(FORMATS[format].module.FAMILIES, 'and')}, and this store holds "
            f"{family} embeddings. Export it with --format {_listed(usable, 'or')}."
        )
    if max_tokens and not _has_windows(stored):
        fix = " `hachimi extract --max-length` sets the length." if stored.layout.max_length else ""
        raise InputError(
            f"--max-tokens counts CLIP's windows, so it does not apply to {family} embeddings. Leave it out.{fix}"
        )


def _listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _location(where: str | os.PathLike[str] | Location) -> Location:
    return where if isinstance(where, Location) else Location(where)


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else str(location)


def _protect_originals(stored: StoreView, plan: ExportPlan) -> None:
    """Never replace an input or the store's own files. A WebDataset export has the same name as its input."""
    real_folder = functools.lru_cache(1024)(os.path.realpath)

    def entry(path: str) -> str:
        """Replacing a file that is a link replaces the link, so only its folder is resolved."""
        return path if is_uri(path) else os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path))

    names = [source.name for source in stored.manifest.sources if source.kind != "images"]
    inputs = {*map(entry, names), *(os.path.realpath(name) for name in names if not is_uri(name))}
    own = tuple(_real(stored.root / name) + "/" for name in ("index", "keys", "manifests", "shards"))
    for output in plan.outputs.values():
        path = entry(str(output.file))
        if path in inputs:
            raise InputError(f"The export would replace its input {output.file}. Choose another folder with --out.")
        if path.startswith(own):
            raise InputError(f"{output.file.parent} holds the store's own files. Choose another folder with --out.")


def _log_notices(stored: StoreView, format: str, max_tokens: int | None) -> None:
    if stored.manifest.encoder.random_weights:
        log.warning("This store was made with random weights, so its embeddings are meaningless.")
    varied = longer = 0
    for table in stored.rows.tables(["places"]):
        varied += pc.sum(pc.greater(pc.list_value_length(table["places"]), 1)).as_py()
        if max_tokens:
            windows = pc.list_value_length(pc.list_element(table["places"], 0))
            longer += pc.sum(pc.greater(windows, max_tokens // WINDOW_TOKENS)).as_py()
    if varied and format != "simpletuner":
        log.info(
            "This format holds one embedding per row, that of the unchanged caption. Use `Store` for the variants."
        )
    if longer:
        is_longest = format in ("simpletuner", "ai-toolkit") or max_tokens == MAX_TOKENS[-1]
        fix = "" if is_longest else " A higher --max-tokens keeps more."
        log.warning(
            "%s caption(s) are cut at %d tokens, though the store holds more.%s", f"{longer:,}", max_tokens, fix
        )


def _check_dialect(stored: StoreView, format: str, out: Location | None, *, wants_weights: bool) -> None:
    """Refuses a cache that would hold other tokens than its trainer makes of the same caption.

    With `wants_weights`, the user has chosen to train on the prompt weights of the store's dialect.
    """
    dialect, has_weights = stored.manifest.dialect, stored.manifest.has_weights
    trainer, own = FORMATS[format].trainer, FORMATS[format].dialect
    if own in (None, dialect):
        return
    encoders = family_named(stored.family).encoders

    def differs(caption: str, windows: int) -> bool:
        # A dialect with weights also takes brackets and BREAK out of the text, and ends its windows at other places.
        has_syntax = has_weights and (windows > 1 or bool(_SYNTAX.search(caption)))
        return has_syntax or differs_from_plain(caption, encoders)

    exported = slice(None if format == "simpletuner" else 1)
    rows = (row for row in stored.rows if any(map(differs, row.prompts[exported], map(len, row.places))))
    if not (differing := Tally(row.id for row in rows)):
        return
    if wants_weights:
        log.info("%s caption(s) are exported as --dialect %s reads them.", f"{len(differing):,}", dialect)
        return
    keep = command("export", stored.root, format=format, out=out, as_stored=True)
    other = f" To train on the store's prompt weights instead, run {keep}."
    raise InputError(
        f"{trainer} would tokenize {len(differing):,} caption(s) differently from this store, whose dialect is "
        f"{dialect}: {differing}. {stored.repair(dialect=own)}, which encodes only those captions, and export "
        f"again. If the store's other uses need its dialect, give {trainer} a store of its own.{other * has_weights}"
    )
