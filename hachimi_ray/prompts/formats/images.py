"""A folder of images with caption files or JSON files beside them. The images are never opened.

In a folder that has no images, videos take their place.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.location import Location, is_utf8, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import quoted_names
from hachimi_ray.prompts.formats.captions import (
    CAPTION_EXTENSIONS,
    NOT_UTF8,
    caption_lines,
    fetch_each,
    json_captions,
    json_fields,
)
from hachimi_ray.prompts.image_paths import is_image, is_mask, is_video
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BadRecord, Record, bad_record, batches

_KOHYA_FOLDER = re.compile(r"[0-9]+_(.*\S.*)")  # the number of repeats, then the caption
# Folders that only look like kohya's: a padded number, a year or a date comes first, or no letter follows.
_NUMBERED_FOLDER = re.compile(r"(0[0-9]*|[0-9]{4,})_.*|[0-9]+_[0-9]+[-_.][0-9]{2}.*|[\W\d_]*")


def split_extension(path: str) -> tuple[str, str]:
    stem, extension = posixpath.splitext(path)
    return stem, extension[1:].lower()


def pair(files: Iterable[str], extensions: tuple[str, ...] = CAPTION_EXTENSIONS) -> dict[str, list[str]]:
    """Each image's files with these extensions, the preferred one first. Masks don't count as images."""
    parts = {split_extension(path): path for path in files}
    pairs, is_captioned = {}, is_image if any(map(is_image, parts.values())) else is_video
    for path in files:
        if is_captioned(path) and not is_mask(path):
            # Downloaders name a caption photo.jpg.txt, and trainers photo.txt.
            names = [(base, kind) for base in (split_extension(path)[0], path) for kind in extensions]
            pairs[path] = [parts[name] for name in names if name in parts]
    return pairs


def json_files(files: Iterable[str], pairs: dict[str, list[str]], options: InputOptions) -> dict[str, str]:
    """By image, the JSON file that may hold its caption. A caption file comes first, unless --column names a key."""
    if options.column is None and all(pairs.values()):
        return {}
    found = pair(files, ("json",)).items()
    return {image: own[0] for image, own in found if own and (options.column is not None or not pairs[image])}


def read(folder: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    return batches(_records(folder, options, notices))


def _records(folder: Location, options: InputOptions, notices: Notices) -> Iterator[Record]:
    files = files_under(folder)
    pairs = pair(files)
    jsons = json_files(files, pairs, options)
    _note_left_out(files, pairs, notices)
    texts = fetch_each(folder, files, [own[0] if own else None for own in pairs.values()])
    objects = fetch_each(folder, files, [jsons.get(image) for image in pairs])
    for number, ((image, own), text, data) in enumerate(zip(pairs.items(), texts, objects, strict=True), 1):
        name = posixpath.basename(posixpath.dirname(image)) or folder.name
        try:
            if not is_utf8(image):
                raise BadRecord(NOT_UTF8)
            captions = None
            if image in jsons and options.column is None and _KOHYA_FOLDER.fullmatch(name):
                notices.count(
                    "did not read JSON files in kohya's folders; --column names their key", image, warning=True
                )
            elif image in jsons:
                captions = _from_json(jsons[image], data, options, required=not own)
            if not captions and jsons and options.column is not None:
                notices.count(
                    f"ignored --column for images without the JSON key {options.column!r}", image, warning=True
                )
            elif captions and own:  # in a run with several inputs, --column may be meant for a table
                notices.count(
                    f"read the JSON key {options.column!r} instead of the caption files; to read those, extract this "
                    "folder without --column",
                    image,
                    warning=True,
                )
            yield Record(image, number, captions or _from_text(image, name, own, text, options, notices))
        except BadRecord as error:
            yield bad_record(number, error, spelled_out(image))


def _note_left_out(files: dict[str, pafs.FileInfo], pairs: dict[str, list[str]], notices: Notices) -> None:
    used = {caption for captions in pairs.values() for caption in captions}
    for path in files:
        if is_mask(path):
            notices.count("left out OneTrainer's masks and conditioning images", spelled_out(path))
        elif is_video(path) and path not in pairs:
            notices.count("left out videos, which are read only from a folder that has no images", spelled_out(path))
        elif path not in used and split_extension(path)[1] in CAPTION_EXTENSIONS:
            notices.count("left out caption files that have no image", path)


def _from_json(name: str, data: bytes | BadRecord, options: InputOptions, *, required: bool) -> list[str] | None:
    if isinstance(data, BadRecord):
        raise data
    fields = json_fields(data, name, options.encoding)
    captions = json_captions(fields, name, options.column, options)
    if captions and not "".join(captions).strip():
        captions = None
    if required and not captions:
        what = "prompt, caption or text" if options.column is None else repr(options.column)
        raise BadRecord(
            f"it has no caption file, and {name} has no {what}, or an empty one; "
            f"--column chooses among its keys ({quoted_names(list(fields))})"
        )
    return captions


def _from_text(
    image: str, folder_name: str, files: list[str], data: bytes | BadRecord, options: InputOptions, notices: Notices
) -> list[str]:
    if isinstance(data, BadRecord):
        raise data
    if len(files) > 1:
        notices.count("used the .txt file of images that have several caption files", image)
    if files and (captions := caption_lines(data, files[0], options, notices)):
        return captions
    if named := _KOHYA_FOLDER.fullmatch(folder_name):
        caption = named[1].strip()
        if _NUMBERED_FOLDER.fullmatch(folder_name):
            message = (
                f"images without a caption file got the caption {caption!r} from the folder {folder_name!r}; if that "
                "is a date or a serial number, give them caption files"
            )
            notices.count(message, image, warning=True)
        else:
            notices.count("used the folder's name for images without a caption", f"{caption!r} for {image}")
        return [caption]
    if files:
        raise BadRecord(f"its caption file {files[0]} is empty")
    raise BadRecord(f"it has no caption: {split_extension(image)[0]}.txt is missing")
