"""The text encoder cache of kohya's sd-scripts: `<image without extension>_te_outputs.npz`."""

import contextlib
import functools
import io
import logging
import zipfile
from collections.abc import Collection, Iterable
from typing import IO

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.exports.captions import check_captions
from hachimi_ray.exports.folder_captions import check_folder, find_tables
from hachimi_ray.exports.pairing import check_ids, image_finder, require_a_match
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, examples, inside, refuse_repeats
from hachimi_ray.exports.stamps import read_zip_comment, stamp_of
from hachimi_ray.families.sdxl import REFINER
from hachimi_ray.location import Location, is_uri, spelled_out
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.prompts.rows import image_stem
from hachimi_ray.store.read.rows import Place
from hachimi_ray.text.clip import ROWS, WINDOW_TOKENS

log = logging.getLogger(__name__)

SUFFIX = "_te_outputs.npz"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")  # those that kohya looks for


def plan(stored: Stored, out: Location | None, max_tokens: int | None, *, as_stored: bool) -> ExportPlan:
    stored.require_default_layer("kohya")
    if stored.manifest.encoder.family_name == REFINER.name:
        raise InputError(
            "kohya needs both of SDXL's encoders, and this store is a refiner's. Extract with a base model."
        )
    max_tokens = max_tokens or WINDOW_TOKENS
    folders = _image_folders(stored) if out is None else [out]
    listed = {folder: files_under(folder).keys() for folder in folders}
    if out is None:
        _require_images(stored, [listed[folder] for folder in folders])
        if not as_stored:
            check_captions(stored, stored.reachable_sources)
        # These ids are the paths that the images were found at.
        files = [folders[row.source] / _cache_name(row.id) for row in stored.rows]
    else:
        files = _caches_in(stored, out, listed[out], as_stored=as_stored)

    outputs: dict[Location, Output] = {}
    for row, file in zip(stored.rows, files, strict=True):
        places = stored.places(row, max_tokens)
        output = Output(file, stored.digest(places), places, functools.partial(_write, stored, places))
        if outputs.setdefault(file, output).digest != output.digest:
            raise InputError(f"{row.id!r} and an image with another caption would share {file}. Rename one of them.")
    reserved = [cache for folder, names in listed.items() for cache in _other_caches(folder, names, outputs)]
    present = {folder / name for folder, names in listed.items() for name in names if name.endswith(SUFFIX)}
    _warn_of_another_length((file for file in outputs if file in present), max_tokens)
    settings = _settings(max_tokens, beside=out is None)
    planned = list(outputs.values())
    return ExportPlan(
        folders, planned, SUFFIX, read_zip_comment, settings, Stored.row_digests, nested=True, reserved=reserved
    )


def _caches_in(stored: Stored, out: Location, names: Collection[str], *, as_stored: bool) -> list[Location]:
    """Returns each row's cache file in `out`, after checking that it pairs the right caption with the right image."""
    refuse_repeats(stored.rows, "kohya reads one cache per image, so extract a table that has one row per image.")
    tables = find_tables(stored, out)
    finders = [
        image_finder([source.name, str(tables.get(number, source.name))], out, names)
        for number, source in enumerate(stored.manifest.sources)
    ]
    join, paths = inside(out), [finders[row.source](row.id) for row in stored.rows]
    files = [join(_cache_name(path)) for path in paths]
    substitutes = [] if as_stored else check_folder(stored, out, names, tables, finders)
    check_ids(stored, names, {} if as_stored else stored.reachable_sources | tables, as_stored=as_stored)
    require_a_match(stored, out, names, paths)
    if substitutes:
        log.warning(
            "No captions in %s could be checked, so the store was checked against %s instead.",
            out,
            examples(substitutes),
        )
    return files


def _cache_name(image: str) -> str:
    return image_stem(image) + SUFFIX


def _image_folders(stored: Stored) -> list[Location]:
    for number, source in enumerate(stored.manifest.sources):
        if source.kind != "images":
            raise InputError(
                f"{source.name} is not a folder of images, so the images can't be located. Pass --out with the "
                "images' folder; the rows' ids (--id-column) must be the images' paths in it."
            )
        if number not in stored.reachable_sources and is_uri(source.name):
            raise InputError(
                f"The images can't be reached at {source.name}. Pass --out with the URI of their folder, "
                "including any credentials and settings."
            )
        if number not in stored.reachable_sources:
            raise InputError(f"The images are no longer at {source.name}. Pass --out with the folder that holds them.")
    return list(stored.reachable_sources.values())


def _require_images(stored: Stored, by_source: list[Collection[str]]) -> None:
    if gone := [row.id for row in stored.rows if row.id not in by_source[row.source]]:
        raise InputError(
            f"{len(gone):,} image(s) were moved or deleted since the store was made: {examples(gone)}. "
            "Run `hachimi extract` again first."
        )


def _warn_of_another_length(caches: Iterable[Location], max_tokens: int) -> None:
    """The trainer is probably still configured for the token length of the last export."""
    before = max_tokens
    if ours := next((cache for cache in caches if stamp_of(cache, read_zip_comment)), None):
        with contextlib.suppress(zipfile.BadZipFile, ValueError), np.load(io.BytesIO(ours.read())) as arrays:
            before = len(arrays["hidden_state1"]) - 2
    if before != max_tokens:
        log.warning(
            "The last export was for %d tokens, and this one is for %d. Change kohya's --max_token_length "
            "to match, or export again with --max-tokens %d.",
            before,
            max_tokens,
            before,
        )


def _other_caches(folder: Location, names: Collection[str], outputs: dict[Location, Output]) -> list[Location]:
    """The caches of images that are not in the store. kohya uses any cache that it finds, and creates the others."""
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    others = sorted(name for name in images if folder / _cache_name(name) not in outputs)
    if others:
        log.warning(
            "%s image(s) in %s are not in the store, and kohya will encode their captions itself: %s. "
            "Run `hachimi extract` again to add them.",
            f"{len(others):,}",
            folder,
            spelled_out(examples(others)),
        )
    return [folder / _cache_name(name) for name in others if _cache_name(name) in names]


def _write(stored: Stored, places: list[Place], stream: IO[bytes], stamp: str) -> None:
    text, pooled = stored.read(places)
    inner = text.reshape(len(places), ROWS, -1)[:, 1:-1].reshape(-1, text.shape[1])  # [75n, D]
    joined = np.concatenate([text[:1], inner, text[-1:]])  # [75n + 2, D]
    split = stored.manifest.encoder.widths[0]
    arrays = {"hidden_state1": joined[:, :split], "hidden_state2": joined[:, split:], "pool2": pooled}
    with zipfile.ZipFile(stream, "w") as archive:  # np.savez has no way to set the comment
        archive.comment = stamp.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.ascontiguousarray(array))


def _settings(max_tokens: int, *, beside: bool) -> str:
    length = "Leave --max_token_length unset" if max_tokens == WINDOW_TOKENS else f"--max_token_length {max_tokens}"
    lines = [
        "kohya reads these files only with:",
        "  --cache_text_encoder_outputs --cache_text_encoder_outputs_to_disk",
        "  --network_train_unet_only (for a LoRA)",
        f"  {length}: kohya does not check a cache's length.",
        "Turn off shuffle_caption, caption_dropout_rate, caption_tag_dropout_rate and token_warmup_step.",
        "kohya's caption_prefix, caption_suffix and wildcards have no effect on a cache.",
        "After editing captions, run `hachimi extract` and this export again, each with the same options.",
    ]
    return "\n".join(lines if beside else [*lines, "Each file must be in the same folder as its image."])
