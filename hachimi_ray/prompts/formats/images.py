"""A folder of images with caption files beside them. The images are never opened."""

import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.location import Location, is_utf8, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.captions import CAPTION_EXTENSIONS, caption_lines, check_size
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import IMAGE_EXTENSIONS, BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import error_text

_KOHYA_FOLDER = re.compile(r"[0-9]+_(.*\S.*)")  # the number of repeats, then the caption
_FETCHES = 32


def split_extension(path: str) -> tuple[str, str]:
    stem, extension = posixpath.splitext(path)
    return stem, extension[1:].lower()


def pair(files: dict[str, pafs.FileInfo]) -> dict[str, list[str]]:
    """Each image's caption files, the preferred one first."""
    parts = {split_extension(path): path for path in files}
    pairs = {}
    for path in files:
        stem, extension = split_extension(path)
        if extension in IMAGE_EXTENSIONS:
            # Downloaders name a caption photo.jpg.txt, and trainers photo.txt.
            names = [(base, kind) for base in (stem, path) for kind in CAPTION_EXTENSIONS]
            pairs[path] = [parts[name] for name in names if name in parts]
    return pairs


def read(folder: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    return batches(_records(folder, options, notices))


def _records(folder: Location, options: InputOptions, notices: Notices) -> Iterator[Record]:
    files = files_under(folder)
    pairs = pair(files)
    used = {caption for captions in pairs.values() for caption in captions}
    for path in files:
        if path not in used and split_extension(path)[1] in CAPTION_EXTENSIONS:
            notices.count("left out caption files that have no image", path)

    def fetch(image: str) -> bytes | BadRecord:
        if not is_utf8(image):
            return BadRecord("its path is not valid UTF-8, so the file or its folder must be renamed")
        if not pairs[image]:
            return b""
        caption = pairs[image][0]
        try:
            check_size(caption, files[caption].size)
            return (folder / caption).read()
        except BadRecord as error:
            return error
        except (PermissionError, FileNotFoundError) as error:
            return BadRecord(f"can't read {caption}: {error_text(error)}")

    images = list(pairs)
    with ThreadPoolExecutor(_FETCHES) as pool:
        each = map if folder.is_local else pool.map
        for start in range(0, len(images), 8 * _FETCHES):
            group = images[start : start + 8 * _FETCHES]
            for number, (image, data) in enumerate(zip(group, each(fetch, group), strict=True), start + 1):
                try:
                    yield Record(image, number, _captions(folder, image, pairs[image], data, options, notices))
                except BadRecord as error:
                    yield bad_record(number, error, spelled_out(image))


def _captions(
    folder: Location, image: str, files: list[str], data: bytes | BadRecord, options: InputOptions, notices: Notices
) -> list[str]:
    if isinstance(data, BadRecord):
        raise data
    if len(files) > 1:
        notices.count("used the .txt file of images that have several caption files", image)
    if files and (captions := caption_lines(data, files[0], options, notices)):
        return captions
    if named := _KOHYA_FOLDER.fullmatch((folder / image).parent.name):
        notices.count("used the folder's name for images without a caption", image)
        return [named[1].strip()]
    if files:
        raise BadRecord(f"its caption file {files[0]} is empty")
    raise BadRecord(f"it has no caption: {split_extension(image)[0]}.txt is missing")
