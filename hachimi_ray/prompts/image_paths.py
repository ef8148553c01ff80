"""Recognizing the names of images, and finding the image that a row belongs to."""

import posixpath
import re

from hachimi_ray.location import is_uri, redact

IMAGE_EXTENSIONS = frozenset(
    ["avif", "bmp", "gif", "heic", "heif", "jfif", "jpeg", "jpg", "jxl", "png", "tif", "tiff", "webp"]
)
VIDEO_EXTENSIONS = (".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")
CONFIGS = ("kohya", "musubi")  # the kinds of source that are a trainer's config
_WITHOUT_FILES = ("text", "webdataset", "list", "dataset")  # the kinds of source whose ids lead to no file


def is_image(path: str) -> bool:
    return posixpath.splitext(path)[1][1:].lower() in IMAGE_EXTENSIONS


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_EXTENSIONS)


def is_media(path: str) -> bool:
    return is_image(path) or is_video(path)


def is_mask(path: str) -> bool:
    """Whether this is a mask or conditioning image, which OneTrainer keeps beside the image that it belongs to."""
    return path.lower().endswith(("-masklabel.png", "-condlabel.png"))


def image_path(kind: str, source: str, id: str, base_dir: str | None) -> str | None:
    """The path or URI that `id` stands for in a source of this kind and name."""
    if kind in CONFIGS:  # "#2" marks the row of subset 2, for an image that an earlier subset also has
        return joined(base_dir or "", re.sub(r"#[0-9]+$", "", id))
    if kind in _WITHOUT_FILES or not (is_media(id) or kind == "images"):
        return None
    return joined(source if kind == "images" else posixpath.dirname(source), id)


def is_relative(path: str) -> bool:
    return not (path.startswith("/") or is_uri(path))


def joined(folder: str, path: str) -> str:
    """`path` as seen from `folder`, without `.` and `..`. Either may be a URI, and loses its secrets."""
    if is_uri(path):
        return redact(path)
    scheme, mark, rest = ("", "", "") if posixpath.isabs(path) else redact(folder).rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(rest, path))


def image_stem(path: str) -> str:
    """Remove an image extension. An id from a table may have none, and a dot in it is then part of the name."""
    return posixpath.splitext(path)[0] if is_image(path) else path


def split_extension(path: str) -> tuple[str, str]:
    stem, extension = posixpath.splitext(path)
    return stem, extension[1:].lower()
