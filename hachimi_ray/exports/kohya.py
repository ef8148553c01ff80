"""The text encoder cache of kohya's sd-scripts: `<image without extension>_te_outputs.npz`."""

import contextlib
import functools
import io
import logging
import os
import zipfile
from collections.abc import Collection, Iterable
from typing import IO

import numpy as np

from hachimi_ray.checkpoint.config import ROWS, WINDOW_TOKENS
from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import Output, Plan, Stored, examples, inside
from hachimi_ray.exports.writer import read_zip_comment, stamp_of, store_tag
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.images import IMAGE_EXTENSIONS, split_extension
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.sources import find_sources
from hachimi_ray.store.manifest import SourceRecord
from hachimi_ray.store.row_reader import Place

log = logging.getLogger(__name__)

SUFFIX = "_te_outputs.npz"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")  # those that kohya looks for


def plan(stored: Stored, out: Location | None, max_tokens: int | None) -> Plan:
    stored.require_default_layer("kohya")
    if len(stored.manifest.encoder.widths) != 2:
        raise InputError(
            "kohya needs both of SDXL's encoders, and this store is a refiner's. Extract with a base model."
        )
    max_tokens = max_tokens or WINDOW_TOKENS
    if out is None:
        folders = _image_folders(stored)
        joins = [folder.__truediv__ for folder in folders]  # these ids are the paths that the images were found at
    else:
        stored.refuse_repeats(stored.rows)
        folders, joins = [out], [inside(out)] * len(stored.manifest.sources)
    listed = {folder: files_under(folder).keys() for folder in dict.fromkeys(folders)}
    if out is None:
        _require_images(stored, [listed[folder] for folder in folders])

    outputs: dict[Location, Output] = {}
    captions = [_captions_now(source, out) for source in stored.manifest.sources]
    for row in stored.rows:
        if captions[row.source].get(row.id, row.prompts[0]) != row.prompts[0]:
            raise InputError(
                f"The caption of {row.id!r} has changed since the store was made, and kohya would go on training with "
                "the old one. Run `hachimi extract` again first."
            )
        places = stored.places(row, max_tokens)
        file = joins[row.source](_cache_name(row.id))
        output = Output(
            file, stored.digest(places), stored.size(len(places)), functools.partial(_write, stored, places)
        )
        if outputs.setdefault(file, output).digest != output.digest:
            raise InputError(f"{row.id!r} and an image with another caption would share {file}. Rename one of them.")
    swept = {*folders, *(file.parent for file in outputs)}
    for folder, names in listed.items():
        swept |= _check_other_images(stored, folder, names, outputs)
    present = {folder / name for folder, names in listed.items() for name in names if name.endswith(SUFFIX)}
    _warn_of_another_length((file for file in outputs if file in present), max_tokens)
    settings = _settings(max_tokens, beside=out is None)
    return Plan(folders, list(outputs.values()), SUFFIX, read_zip_comment, settings, swept)


def _cache_name(image: str) -> str:
    stem, extension = split_extension(image)
    # An id from a table may have no extension, and a dot in it is then part of the name.
    return (stem if extension in IMAGE_EXTENSIONS else image) + SUFFIX


def _image_folders(stored: Stored) -> list[Location]:
    for source in stored.manifest.sources:
        if source.kind != "images":
            raise InputError(
                f"{source.name} is not a folder of images, so there is no image to write beside. Pass --out with the "
                "images' folder; the rows' ids (--id-column) must be the images' paths in it."
            )
        if not Location(source.name).exists():
            raise InputError(f"The images are no longer at {source.name}. Pass --out with the folder that holds them.")
    return [Location(source.name) for source in stored.manifest.sources]


def _require_images(stored: Stored, by_source: list[Collection[str]]) -> None:
    if gone := [row.id for row in stored.rows if row.id not in by_source[row.source]]:
        raise InputError(
            f"{len(gone):,} image(s) have moved or gone since the store was made: {examples(gone)}. "
            "Run `hachimi extract` again first."
        )


def _warn_of_another_length(caches: Iterable[Location], max_tokens: int) -> None:
    """The trainer is probably still set up for the last export's."""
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


def _captions_now(source: SourceRecord, out: Location | None) -> dict[str, str | None]:
    """By image, for a folder that is at hand and has been touched since it was read. None for a lost caption."""
    if source.kind != "images":
        return {}
    options = InputOptions(**{**source.options, "on_error": "skip"})
    moved = out is not None and out.is_local and Location(source.name).is_local and not os.path.exists(source.name)
    try:
        found = find_sources([str(out) if moved else source.name], options, whole_run=False)
    except InputError:  # the images are not at hand
        return {}
    touched = [now for now in found if now.kind == "images" and now.stamp != source.stamp]
    batches = (batch for now in touched for batch in read_source(now, options))
    return {row["id"]: row["prompts"] and row["prompts"][0] for batch in batches for row in batch.to_pylist()}


def _check_other_images(
    stored: Stored, folder: Location, names: Collection[str], outputs: dict[Location, Output]
) -> set[Location]:
    """kohya takes any cache that it finds, and makes the missing ones itself. Returns those images' folders."""
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    others = [name for name in images if folder / _cache_name(name) not in outputs]
    caches = [folder / _cache_name(name) for name in others if _cache_name(name) in names]
    stamps = [stamp_of(cache, read_zip_comment) for cache in caches]
    tag = store_tag(stored.root)
    if foreign := [cache for cache, stamp in zip(caches, stamps, strict=True) if not stamp or stamp.store != tag]:
        raise InputError(
            f"{len(foreign):,} image(s) that are not in the store have a cache that kohya would mix with ours, "
            f"unchecked: {examples(foreign)}. Run `hachimi extract` again to add the images, or delete these caches."
        )
    if others:
        log.warning(
            "%s image(s) in %s are not in the store, and kohya will encode their captions itself: %s. "
            "Run `hachimi extract` again to add them.",
            f"{len(others):,}",
            folder,
            examples(others),
        )
    return {cache.parent for cache in caches}


def _write(stored: Stored, places: list[Place], stream: IO[bytes], stamp: str) -> None:
    text, pooled = stored.windows.read(places)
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
    return "\n".join(lines if beside else [*lines, "Each file must lie beside its image."])
