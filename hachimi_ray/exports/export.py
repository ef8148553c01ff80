"""The entry point of an export, and the checks that all formats share."""

import logging
import os

import pyarrow.compute as pc

from hachimi_ray.errors import InputError
from hachimi_ray.exports.captions import check_captions
from hachimi_ray.exports.formats import files, kohya, parquet, simpletuner, webdataset
from hachimi_ray.exports.plan import ExportPlan, Stored
from hachimi_ray.exports.writer import ExportResult, ProgressCallback, carry_out
from hachimi_ray.location import Location, is_uri
from hachimi_ray.store.read.windows import damage_error
from hachimi_ray.text.clip import WINDOW_TOKENS

log = logging.getLogger(__name__)

FORMATS = {"files": files, "kohya": kohya, "simpletuner": simpletuner, "webdataset": webdataset, "parquet": parquet}
MAX_TOKENS = (75, 150, 225)
_CACHES = ("kohya", "simpletuner")  # a trainer reads these instead of encoding captions, and expects a fixed length
_ORDERED = ("webdataset", "parquet")  # their rows are paired with images by position


def export(
    store: str | os.PathLike[str],
    format: str,
    out: str | os.PathLike[str] | None = None,
    *,
    max_tokens: int | None = None,
    overwrite: bool = False,
    as_stored: bool = False,
    progress: ProgressCallback | None = None,
) -> tuple[ExportResult, ExportPlan]:
    if format not in FORMATS:
        raise InputError(f"--format takes one of {', '.join(FORMATS)}, not {format!r}.")
    if max_tokens not in (None, *MAX_TOKENS):
        raise InputError(f"--max-tokens takes 75, 150 or 225, not {max_tokens}.")
    if out == "":  # probably an unset shell variable; it would otherwise mean the working folder
        raise InputError("--out is empty. Name a folder, or leave the option out.")
    folder = None if out is None else Location(out)
    stored = Stored(Location(store), out=folder)
    if stored.manifest.encoder.family:
        raise InputError(
            f"--format {format} is for SDXL, and this store holds {stored.manifest.encoder.family_name} embeddings. "
            "Read it with hachimi_ray.Store."
        )
    if absent := stored.windows.absent():
        raise damage_error(absent[0])
    stored.rows.verify()
    if folder is None and format != "kohya":
        folder = stored.root / "exports" / format
    if folder is not None and folder.info().is_file:
        raise InputError(f"{folder} is a file. --out takes a folder.")
    if format == "kohya":  # it checks the captions itself, because those in `folder` take precedence
        plan = kohya.plan(stored, folder, max_tokens, as_stored=as_stored)
    else:
        if not as_stored:
            check_captions(stored, stored.reachable_sources, ordered=format in _ORDERED)
        plan = FORMATS[format].plan(stored, folder, max_tokens)
    _protect_originals(stored, plan)
    _log_notices(stored, format, max_tokens or (WINDOW_TOKENS if format in _CACHES else None))
    return carry_out(plan, stored, overwrite=overwrite, keep_current=not overwrite, progress=progress), plan


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else str(location)


def _protect_originals(stored: Stored, plan: ExportPlan) -> None:
    """Never replace an input or the store's own files. A WebDataset export has the same name as its input."""
    names = (source.name for source in stored.manifest.sources if source.kind != "images")
    inputs = {name if is_uri(name) else os.path.realpath(name) for name in names}
    own = tuple(_real(stored.root / name) + "/" for name in ("index", "keys", "manifests", "shards"))
    for output in plan.outputs:
        path = _real(output.file)
        if path in inputs:
            raise InputError(f"The export would replace its input {output.file}. Choose another folder with --out.")
        if path.startswith(own):
            raise InputError(f"{output.file.parent} holds the store's own files. Choose another folder with --out.")


def _log_notices(stored: Stored, format: str, max_tokens: int | None) -> None:
    if stored.manifest.encoder.random_weights:
        log.warning("This store was made with random weights, so its embeddings are meaningless to SDXL.")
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
        fix = "" if format == "simpletuner" or max_tokens == MAX_TOKENS[-1] else " A higher --max-tokens keeps more."
        log.warning(
            "%s caption(s) are cut at %d tokens, though the store holds more.%s", f"{longer:,}", max_tokens, fix
        )
