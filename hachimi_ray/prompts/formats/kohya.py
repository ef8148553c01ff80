"""kohya's configs: a row for each image of each subset, with the captions that sd-scripts would train on."""

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, is_utf8, redact, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import json
from hachimi_ray.prompts.formats.caption_files import CAPTION_EXTENSIONS, NOT_UTF8, OTHER_EXTENSIONS, decode, fetch_each
from hachimi_ray.prompts.formats.config_file import base_dir_hint
from hachimi_ray.prompts.formats.json_cursor import Cursor
from hachimi_ray.prompts.formats.kohya_config import Subset
from hachimi_ray.prompts.formats.objects import by_name, excerpt
from hachimi_ray.prompts.image_paths import is_image, is_mask, is_relative, joined
from hachimi_ray.prompts.kohya_variants import CaptionSettings, caption_variants, variants_needed
from hachimi_ray.prompts.listing import files_in
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_ROW_BYTES, BadRecord, Record, bad_record, batches, with_columns
from hachimi_ray.prompts.streams import text_chunks

DEFAULT_VARIANTS = 8
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")  # those that kohya looks for

# An image's id, and its caption as kohya holds it before it applies the subset's settings.
_Entry = tuple[str, str | BadRecord]


def read(
    subsets: Sequence[Subset], places: list[Location], options: InputOptions, notices: Notices
) -> Iterator[pa.RecordBatch]:
    _name_unapplied_settings(subsets, options, notices)
    numbers = itertools.count(1)
    earlier = np.zeros(0, np.uint64)  # the sorted hashes of the earlier subsets' ids
    for subset, place in zip(subsets, places, strict=True):
        entries = _entries(place, subset, options, notices)
        if (options.variants or 1) > 1:
            entries = _naming_lost_choices(entries, subset, options.variants or 1, notices)
        hashes = [earlier]
        for batch in batches(_record(next(numbers), *entry, subset.captions, options) for entry in entries):
            ids = batch["id"]
            own = np.fromiter(map(xxhash.xxh3_64_intdigest, ids.view(pa.binary()).to_pylist()), np.uint64, len(ids))
            if len(earlier):
                repeated = earlier.take(earlier.searchsorted(own), mode="clip") == own
                ids = pc.if_else(repeated, pc.binary_join_element_wise(ids, str(subset.number), "#"), ids)
            if subset is not subsets[-1]:
                hashes.append(own)
            yield with_columns(batch, id=ids)
        earlier = np.sort(np.concatenate(hashes), kind="stable")


def _record(number: int, id: str, caption: str | BadRecord, settings: CaptionSettings, options: InputOptions) -> Record:
    if isinstance(caption, BadRecord):
        return bad_record(number, caption, id)
    count = (options.variants or max(DEFAULT_VARIANTS, variants_needed(caption, settings))) if settings.varies else 1
    if (len(caption) + len(settings.caption_prefix) + len(settings.caption_suffix)) * count > MAX_ROW_BYTES:
        return bad_record(
            number, f"its {count} variants would take over {MAX_ROW_BYTES >> 20} MB; pass a lower --variants", id
        )
    return Record(id, number, caption_variants(caption, settings, count, options.seed))


def _naming_lost_choices(entries: Iterator[_Entry], subset: Subset, count: int, notices: Notices) -> Iterator[_Entry]:
    most, example = count, ""
    for id, caption in entries:
        if isinstance(caption, str) and (needed := variants_needed(caption, subset.captions)) > most:
            most, example = needed, id
        yield id, caption
    if most > count:
        notices.warn(
            f"in subset {subset.number}, {count} variants may leave out some lines or wildcard choices of a caption "
            f"({example}). Leave out --variants to keep them all."
        )


def _name_unapplied_settings(subsets: Sequence[Subset], options: InputOptions, notices: Notices) -> None:
    by_launcher = "can't be stored: the launcher applies it during training"
    for subset in subsets:
        unapplied = {
            f"caption_dropout_rate {by_launcher}, but an export can't, except Anima's": subset.caption_dropout_rate,
            f"caption_dropout_every_n_epochs {by_launcher}, but an export can't": subset.caption_dropout_every_n_epochs,
            "token_warmup_step changes captions at every step, so it is not applied": subset.captions.token_warmup_step,
            "with cache_info, kohya takes captions from metadata_cache.json and misses edits, but the store has those "
            "of the caption files": subset.cache_info and not subset.metadata_file,
            "with --variants 1, shuffle_caption and caption_tag_dropout_rate are not applied, and each wildcard takes "
            "its first choice": options.variants == 1 and subset.captions.varies,
        }
        for message in filter(unapplied.get, unapplied):
            notices.count(message, f"subset {subset.number}", warning=True)
    if (options.variants or 1) > 1 and not any(subset.captions.varies for subset in subsets):
        notices.warn("--variants has no effect without shuffle_caption, caption_tag_dropout_rate or enable_wildcard.")


def _entries(place: Location, subset: Subset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    key, kind = ("metadata_file", "file") if subset.metadata_file else ("image_dir", "folder")
    if place.info().type != (pafs.FileType.File if subset.metadata_file else pafs.FileType.Directory):
        problem = f"subset {subset.number} has this {key}, but there is no {kind} {place}{base_dir_hint(subset.path)}"
        yield redact(subset.path), BadRecord(problem)
        return
    is_empty = True
    for entry in (_from_metadata if subset.metadata_file else _from_folder)(place, subset, options, notices):
        is_empty = False
        yield entry
    if is_empty:
        hint = "" if subset.metadata_file else " kohya does not look in subfolders: give each a subset of its own."
        notices.warn(f"subset {subset.number} has no images in {place}.{hint}")


def pair(files: dict[str, pafs.FileInfo], extension: str) -> dict[str, str | None]:
    """Each image's caption file. As on Windows, the case of the extension does not matter."""
    by_stem = {name[: len(name) - len(extension)]: name for name in files if name.lower().endswith(extension.lower())}
    pairs: dict[str, str | None] = {}
    for name in files:
        if name.lower().endswith(IMAGE_SUFFIXES):
            stem = posixpath.splitext(name)[0]
            # kohya's face detector adds four numbers to an image's name, but not to that of its caption.
            original = stem.rsplit("_", 4)[0] if stem.count("_") >= 4 else stem
            pairs[name] = stem + extension if stem + extension in files else by_stem.get(stem) or by_stem.get(original)
    return pairs


def _from_folder(folder: Location, subset: Subset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    files = files_in(folder)
    pairs = pair(files, subset.caption_extension)
    for file in files:
        if file not in pairs and is_image(file):
            notices.count("left out images in formats that kohya does not read", spelled_out(file))
    passed_over = _passed_over(files, pairs)
    if passed_over and not subset.names_extension:
        # The extension is often given on kohya's command line. This is no bad record, since it affects them all.
        image, other = next(iter(passed_over.items()))
        ignore = f', or caption_extension = "{subset.caption_extension}" to ignore them'
        raise InputError(
            f"{notices.source}: subset {subset.number} has no caption_extension, so kohya's default would pass over "
            f'the {other} file of {spelled_out(image)}. Set caption_extension = "{other}" in the config to read such '
            f"files{'' if subset.class_tokens is None else ignore}."
        )
    fetched = fetch_each(folder, files, list(pairs.values()))
    for (image, name), data in zip(pairs.items(), fetched, strict=True):
        id = spelled_out(joined(subset.path, image))
        if is_mask(image):
            notices.count("kept OneTrainer's masks, because kohya trains on them; move them away", id, warning=True)
        try:
            if not is_utf8(image):
                raise BadRecord(NOT_UTF8)
            if isinstance(data, BadRecord):
                raise data
            if name and not data:
                raise BadRecord(f"its caption file {name} is empty, which kohya refuses")
            if name:
                yield id, _file_caption(decode(data, name, options.encoding), name, subset, notices)
            else:
                yield id, _without_file(id, passed_over.get(image), subset, notices)
        except BadRecord as error:
            yield id, error


def _file_caption(text: str, name: str, subset: Subset, notices: Notices) -> str:
    lines = [line.strip() for line in text.split("\n")]
    if subset.captions.enable_wildcard:
        return "\n".join(filter(None, lines))
    if any(lines[1:]):
        notices.count("used only the first line of longer captions, as kohya does without enable_wildcard", name)
    return lines[0]


def _passed_over(files: dict[str, pafs.FileInfo], pairs: dict[str, str | None]) -> dict[str, str]:
    """For each image whose only caption file has another extension than the subset's, that extension."""
    found: dict[str, str] = {}
    for extension in (f".{each}" for each in (*CAPTION_EXTENSIONS, *OTHER_EXTENSIONS) if not all(pairs.values())):
        for image, name in pair(files, extension).items():
            if name and not pairs[image]:
                found.setdefault(image, extension)
    return found


def _without_file(id: str, other: str | None, subset: Subset, notices: Notices) -> str:
    if other:
        problem = f"caption_extension is {subset.caption_extension!r}; set it to {other!r} in the config to read them"
        if subset.class_tokens is None:
            raise BadRecord(f"captions are in {other} files, but {problem}")
        notices.count(f"used class_tokens for images with {other} files, because {problem}", id, warning=True)
    elif subset.class_tokens is None:
        notices.count("as in kohya, images with no caption file or class_tokens got an empty caption", id, warning=True)
    else:
        notices.count("used class_tokens for images without a caption file", id)
    return subset.class_tokens or ""


def _from_metadata(file: Location, subset: Subset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    """kohya keeps an image's last entry. The file is read twice, so that only a hash of each id is held in memory."""
    entries = _listed(file, subset, options, Notices(notices.source, quiet=True))
    hashes = np.fromiter((hash(id) for id, _ in entries), np.int64)
    order = np.argsort(hashes, kind="stable")
    replaced = set(order[:-1][np.diff(hashes[order]) == 0].tolist())
    for position, (id, caption) in enumerate(_listed(file, subset, options, notices)):
        if position in replaced and isinstance(caption, str):
            notices.count("as in kohya, left out entries that have a later entry for the same image", id)
        else:
            yield id, caption


def _listed(file: Location, subset: Subset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    chunks = text_chunks(file, options.encoding)
    if file.name.lower().endswith(".jsonl"):
        unit, path_key, items = "line", "image_path", json.line_items(chunks, str(file))
    else:
        unit, path_key, items = "entry", json.IMAGE_KEY, json.keyed_items(Cursor(chunks, str(file)))
    for number, value, _ in items:
        id = redact(subset.path)
        try:
            if isinstance(value, BadRecord):
                raise value
            fields = by_name(value) if isinstance(value, dict) else {}
            if not (isinstance(path := fields.get(path_key), str) and path):
                raise BadRecord(f"it has no {path_key}: {excerpt(value)}")
            id = joined(subset.image_dir or "", path)
            if subset.image_dir is None and is_relative(path):
                raise BadRecord(f"the path is relative, so subset {subset.number} needs an image_dir")
            yield id, _metadata_caption(id, fields, subset.captions, notices)
        except BadRecord as error:
            yield id, BadRecord(f"in {unit} {number} of {file.name}, {error}")


def _metadata_caption(id: str, fields: dict[str, Any], settings: CaptionSettings, notices: Notices) -> str:
    caption, tags = json.text_of(fields, "caption"), json.text_of(fields, "tags")
    if caption is None and tags is None:
        notices.count("as in kohya, entries with no caption or tags got an empty caption", id, warning=True)
    caption, separator = caption or "", settings.caption_separator
    if not settings.enable_wildcard or tags is None:
        return separator.join(filter(None, (caption, tags)))
    if tags and not caption.strip():
        notices.count("with enable_wildcard, kohya drops the tags of entries that have no caption", id, warning=True)
    tags = tags.replace("\n", separator)
    return "\n".join(line + separator + tags for line in caption.split("\n") if line.strip())
