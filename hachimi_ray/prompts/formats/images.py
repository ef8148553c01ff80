"""A folder of images or videos with caption files or JSON files beside them. Only those files are opened."""

import contextlib
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.location import Location, is_utf8, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import PROMPT_NAMES, normalized, quoted_names
from hachimi_ray.prompts.formats.caption_files import (
    CAPTION_EXTENSIONS,
    NOT_UTF8,
    OTHER_EXTENSIONS,
    caption_lines,
    fetch_each,
    json_captions,
    json_fields,
)
from hachimi_ray.prompts.image_paths import is_image, is_mask, is_video, split_extension
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BadRecord, Record, bad_record, batches

_KOHYA_FOLDER = re.compile(r"[0-9]+_(.*\S.*)")  # the number of repeats, then the caption
# Folders that only look like kohya's: a padded number, a year or a date comes first, or no letter follows.
_NUMBERED_FOLDER = re.compile(r"(0[0-9]*|[0-9]{4,})_.*|[0-9]+_[0-9]+[-_.][0-9]{2}.*|[\W\d_]*")
_WITHOUT_COLUMN = "to read the caption files, extract this folder without --column"


def caption_extensions(options: InputOptions) -> tuple[str, ...]:
    return (options.caption_extension.removeprefix("."),) if options.caption_extension else CAPTION_EXTENSIONS


def pair(files: Collection[str], extensions: tuple[str, ...]) -> dict[str, list[str]]:
    """Each image's or video's files with these extensions, the preferred one first.

    Masks don't count. Neither do videos that lie among images, unless at least one of them has a caption.
    """
    parts = {split_extension(path): path for path in files}

    def beside(path: str, kinds: tuple[str, ...]) -> list[str]:
        # Downloaders name a caption photo.jpg.txt, and trainers photo.txt.
        names = [split_extension(f"{base}.{kind}") for base in (split_extension(path)[0], path) for kind in kinds]
        return [parts[name] for name in names if name in parts]

    has_videos = not any(map(is_image, files)) or any(
        beside(path, (*extensions, *CAPTION_EXTENSIONS, "json")) for path in filter(is_video, files)
    )
    chosen = (path for path in files if (is_image(path) and not is_mask(path)) or (has_videos and is_video(path)))
    return {path: beside(path, extensions) for path in chosen}


def json_files(files: Collection[str], pairs: dict[str, list[str]], options: InputOptions) -> dict[str, str]:
    """By image, the JSON file that may hold its caption. A caption file comes first, unless --column names a key."""
    if options.column is None and (options.caption_extension or all(pairs.values())):
        return {}
    found = pair(files, ("json",)).items()
    return {image: own[0] for image, own in found if own and (options.column is not None or not pairs[image])}


def read(folder: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    return batches(_records(folder, options, notices))


def _records(folder: Location, options: InputOptions, notices: Notices) -> Iterator[Record]:
    files = files_under(folder)
    pairs = pair(files, caption_extensions(options))
    jsons = json_files(files, pairs, options)
    unread = {} if options.caption_extension or all(pairs.values()) else pair(files, OTHER_EXTENSIONS)
    _note_left_out(files, pairs, options, notices)
    texts = fetch_each(folder, files, [own[0] if own else None for own in pairs.values()])
    objects = fetch_each(folder, files, [jsons.get(image) for image in pairs])
    for number, ((image, own), text, data) in enumerate(zip(pairs.items(), texts, objects, strict=True), 1):
        name = posixpath.basename(posixpath.dirname(image)) or folder.name
        try:
            if not is_utf8(image):
                raise BadRecord(NOT_UTF8)
            if image in jsons and (options.column is not None or not _caption_in(name)):
                captions = _from_json(jsons[image], data, options)
                if own:  # in a run with several inputs, --column may be meant for a table
                    message = f"read the JSON key {options.column!r} instead of the caption files; {_WITHOUT_COLUMN}"
                    notices.count(message, image, warning=True)
            elif jsons and options.column is not None:
                raise BadRecord(f"it has no JSON file for --column, as other images have; {_WITHOUT_COLUMN}")
            else:
                if image in jsons:
                    _refuse_second_caption(jsons[image], data, name, options)
                if not own and (others := unread.get(image)):
                    raise BadRecord(
                        f"its caption seems to be in {others[0]}; to read such files, add --caption-extension "
                        f"{posixpath.splitext(others[0])[1]}"
                    )
                captions = _from_text(image, name, own, text, options, notices)
            yield Record(image, number, captions)
        except BadRecord as error:
            yield bad_record(number, error, spelled_out(image))


def _note_left_out(
    files: dict[str, pafs.FileInfo], pairs: dict[str, list[str]], options: InputOptions, notices: Notices
) -> None:
    used = {caption for captions in pairs.values() for caption in captions}
    for path in files:
        if is_mask(path):
            notices.count("left out OneTrainer's masks and conditioning images", spelled_out(path))
        elif is_video(path) and path not in pairs:
            notices.count("left out videos, because none of them has a caption file", spelled_out(path))
        elif path not in used and split_extension(path)[1] in caption_extensions(options):
            notices.count("left out caption files that have no image or video", path)


def _from_json(name: str, data: bytes | BadRecord, options: InputOptions) -> list[str]:
    if isinstance(data, BadRecord):
        raise data
    fields = json_fields(data, name, options.encoding)
    captions = json_captions(fields, name, options.column, options)
    if captions and "".join(captions).strip():
        return captions
    choice = f"--column chooses among its keys ({quoted_names(list(fields))})"
    if options.column is None:
        raise BadRecord(f"it has no caption file, and {name} has no prompt, caption or text, or an empty one; {choice}")
    raise BadRecord(f"{name} has no {options.column!r}, or an empty one; {choice}, and {_WITHOUT_COLUMN}")


def _caption_in(folder_name: str) -> str | None:
    """The caption that kohya takes from a folder's name, such as `10_ohwx man`."""
    named = _KOHYA_FOLDER.fullmatch(folder_name)
    return named[1].strip() if named and not _NUMBERED_FOLDER.fullmatch(folder_name) else None


def _refuse_second_caption(name: str, data: bytes | BadRecord, folder_name: str, options: InputOptions) -> None:
    """kohya ignores JSON files, which often hold only what a downloader knew about the image."""
    key = None
    with contextlib.suppress(BadRecord):
        if isinstance(data, bytes):
            fields = json_fields(data, name, options.encoding)
            key = next((key for key, value in fields.items() if normalized(key) in PROMPT_NAMES and value), None)
    if key:
        raise BadRecord(
            f"{name} holds a caption, but kohya would take {_caption_in(folder_name)!r} from the folder's name; add "
            f"--column {shlex.quote(key)} to read the JSON files, or move them away"
        )


def _from_text(
    image: str, folder_name: str, files: list[str], data: bytes | BadRecord, options: InputOptions, notices: Notices
) -> list[str]:
    if isinstance(data, BadRecord):
        raise data
    if len(files) > 1:
        notices.count("used the .txt file of images that have several caption files", image)
    if files and (captions := caption_lines(data, files[0], options, notices)):
        return captions
    if caption := _caption_in(folder_name):
        notices.count("used the folder's name for images without a caption", f"{caption!r} for {image}")
        return [caption]
    if files:
        return [""]
    problem = f"it has no caption: {split_extension(image)[0]}.{caption_extensions(options)[0]} is missing"
    if _KOHYA_FOLDER.fullmatch(folder_name):
        problem += (
            f", and the folder's name {folder_name!r} looks like a date or a serial number (if it is kohya's repeats "
            "and caption, extract a dataset config that sets class_tokens)"
        )
    raise BadRecord(problem)
