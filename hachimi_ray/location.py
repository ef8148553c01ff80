"""A file or folder on any of pyarrow's file systems."""

from __future__ import annotations

import builtins
import contextlib
import functools
import mmap
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

import pyarrow as pa
import pyarrow.fs as pafs
import tenacity

from hachimi_ray.errors import InputError

T = TypeVar("T")
TEMPORARY_NAME = r"\.hachimi-[0-9a-f]{32}\.tmp"  # matches the temporary files that a killed writer leaves

_CREDENTIALS = (
    "Check the AWS credentials and what they allow; a Ray job uses those of its node, not those of your shell"
)
_PERMANENT_ERRORS = {
    **dict.fromkeys(("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH"), _CREDENTIALS),
    "NO_SUCH_BUCKET": "Check the bucket's name, or create it",
}
_BUCKET_SCHEMES = ("s3", "gs", "gcs")


def is_uri(text: str) -> bool:
    return "://" in text


def redact(text: str) -> str:
    """A URI without its credentials and settings, as it may be recorded or shown. Other text is returned as it is."""
    if not is_uri(text):
        return text
    scheme, _, place, _ = _split(text)
    return f"{scheme}://{place}"


def _split(uri: str) -> tuple[str, str, str, str]:
    """The scheme, the credentials, the host with the path, and the settings.

    urlsplit raises on some malformed URIs, and takes a password with a slash, as AWS's often have, for the path.
    """
    scheme, _, rest = uri.partition("://")
    port = "" if scheme.lower() in _BUCKET_SCHEMES else r"(?![0-9]+(?:[/?#]|$))"
    found = re.match(r"[^/?]*@", rest) or re.match(rf"(?!\[[0-9a-fA-F:.]+\])[^/?:]*:{port}[^@]*@(?:[^/?]*@)?", rest)
    credentials = found[0] if found else ""
    # Except on the web, a question mark that no `name=` follows is a glob's wildcard.
    mark = r"[?#]" if scheme.lower().endswith(("http", "https")) else r"\?(?=[^/?]*=)"
    place, *settings = re.split(mark, rest.removeprefix(credentials), maxsplit=1)
    return scheme, credentials.removesuffix("@"), place, "".join(settings)


def is_utf8(path: str) -> bool:
    """Whether pyarrow can open this path. Python represents bytes that are not UTF-8 as lone surrogates."""
    return not re.search("[\ud800-\udfff]", path)


def spelled_out(path: str) -> str:
    """The path, with bytes that are not UTF-8 escaped as in \\xe9."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def require_utf8(path: str) -> str:
    if not is_utf8(path):
        raise InputError(f"The path {spelled_out(redact(path))} is not valid UTF-8. Rename that file or folder.")
    return path


def _has_utf8_path(info: pafs.FileInfo) -> bool:
    try:
        return bool(info.path)
    except UnicodeDecodeError:
        return False


@functools.cache
def _file_system(root: str, pid: int, environment: tuple[tuple[str, str], ...]) -> pafs.FileSystem:
    # The arguments are the cache key: a connection pool is valid for one process and one set of credentials.
    endpoint = dict(environment).get("AWS_ENDPOINT_URL")
    if root.startswith("s3://") and endpoint and "?" not in root:
        # Given only a URI, pyarrow would ask AWS itself for the region of a bucket that lives elsewhere.
        root += "?" + urlencode({"endpoint_override": endpoint})
    return _connect(root)[0]


def _connect(uri: str) -> tuple[pafs.FileSystem, str]:
    try:
        return pafs.FileSystem.from_uri(uri)
    except (OSError, ValueError, ImportError, pa.ArrowException) as error:
        if isinstance(error, OSError) and uri.startswith(_BUCKET_SCHEMES):  # asking for the region may be retried
            raise
        cause = str(error).replace(uri, redact(uri)).rstrip(".")
        raise InputError(
            f"Can't use {redact(uri)}: {cause}. Give a local path or a URI such as s3://bucket/key."
        ) from None


class Location:
    """A path or URI. It can be pickled, and opens its own connections in each process."""

    def __init__(self, where: str | os.PathLike[str]) -> None:
        text = require_utf8(os.fspath(where))
        self._root = ""
        if not is_uri(text):
            self.path = require_utf8(os.path.abspath(os.path.expanduser(text)))
            return
        scheme, credentials, place, settings = _split(text)
        scheme, (host, slash, path) = scheme.lower(), place.partition("/")
        if scheme == "file":
            self.path = os.path.abspath(slash + path)
            return
        top = f"{scheme}://{quote(credentials, safe='%:')}{'@' * bool(credentials)}{host}"
        query = f"?{settings}" if settings else ""
        self._root = top + query
        self.path = (place if scheme in _BUCKET_SCHEMES else _connect(top + slash + path + query)[1]).rstrip("/")

    def __str__(self) -> str:
        """The path, or the URI without credentials and connection settings."""
        if self.is_local:
            return self.path
        return f"{self._root.partition('://')[0]}://{self.path}"

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and (self._root, self.path) == (other._root, other.path)

    def __hash__(self) -> int:
        return hash((self._root, self.path))

    def __truediv__(self, name: str) -> Location:
        return self._with_path(f"{self.path.rstrip('/')}/{name}")

    def _with_path(self, path: str) -> Location:
        other = object.__new__(Location)  # copy.copy takes ten times as long, and a folder can hold millions of files
        other._root, other.path = self._root, path
        return other

    def reach(self, uri: str) -> Location | None:
        """The location of `uri` with this location's credentials and settings, or None if it is in another bucket."""
        if self.is_local or uri.split("/")[:3] != str(self).split("/")[:3]:
            return None
        return self._with_path(uri.partition("://")[2])

    @property
    def is_local(self) -> bool:
        return not self._root

    @property
    def has_settings(self) -> bool:
        """Whether the URI carries credentials or connection settings, which `str` leaves out."""
        return "?" in self._root or "@" in self._root

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self._with_path(self.path.rpartition("/")[0] or "/")

    @property
    def fs(self) -> pafs.FileSystem:
        if self.is_local:
            return pafs.LocalFileSystem()
        environment = tuple(item for item in sorted(os.environ.items()) if item[0].startswith("AWS_"))
        return _file_system(self._root, os.getpid(), environment)

    def retrying(self, action: Callable[[], T]) -> T:
        """Run an action on this file. On object storage, transient errors are retried for a limited time."""
        if self.is_local:
            return action()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=8),
            stop=tenacity.stop_after_delay(float(os.environ.get("HACHIMIMT_RETRY_SECONDS", 60))),
            reraise=True,
        )
        try:
            return retrying(action)
        except OSError as error:
            if code := _permanent_code(error):
                during = re.search(r" during \w+", str(error))
                raise OSError(f"{code}{during[0] if during else ''} at {self}. {_PERMANENT_ERRORS[code]}") from error
            raise

    def info(self) -> pafs.FileInfo:
        return self.retrying(lambda: self.fs.get_file_info(self.path))

    def etag(self) -> str | None:
        """The object's ETag, which changes with its content. Not every file system provides one."""
        metadata = self.use(lambda file: file.metadata())
        return next((value.decode() for name, value in metadata.items() if name.lower() == "etag"), None)

    def exists(self) -> bool:
        return bool(self.info().type != pafs.FileType.NotFound)

    def list(self, *, recursive: bool = False) -> builtins.list[pafs.FileInfo]:
        """The files in this folder, by path. A folder that does not exist is empty.

        Files whose path is not UTF-8 are left out, because hachimi never writes one and pyarrow can't open them.
        """
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = self.retrying(lambda: self.fs.get_file_info(selector))
        return sorted((info for info in found if info.is_file and _has_utf8_path(info)), key=lambda info: info.path)

    def open(self) -> pa.NativeFile:
        """Open the file for random access. On object storage, each read is a range request."""
        return self.retrying(lambda: self.fs.open_input_file(self.path))

    def ranged_reader(self, file: pa.NativeFile) -> Callable[[int, int], bytes]:
        """Returns a function that reads a size at an offset from `file`, which is this file when it is open.

        Each request is retried alone. If a series of them were repeated, a fault that recurs could hit every attempt.
        """
        return lambda size, offset: self.retrying(lambda: file.read_at(size, offset))

    def use(self, reader: Callable[[pa.NativeFile], T]) -> T:
        """Open the file, pass it to `reader` and close it. A retry repeats all three steps."""

        def attempt() -> T:
            with self.fs.open_input_file(self.path) as file:
                return reader(file)

        return self.retrying(attempt)

    def read(self) -> bytes:
        return self.use(lambda file: file.read())

    def write(self, *buffers: Any, durable: bool = True) -> None:
        """Write the file atomically. Without `durable`, a power cut may lose it."""
        if not self.is_local:
            self.retrying(lambda: self._upload(buffers))
            return
        with self.writing(sync=durable) as file:
            file.writelines(buffers)
        if durable:
            folder = os.open(self.parent.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _temporary(self) -> Location:
        # The file's own name is not part of this one, because it may already have the maximum length.
        return self.parent / f".hachimi-{uuid.uuid4().hex}.tmp"

    @contextlib.contextmanager
    def writing(self, *, sync: bool = True) -> Iterator[IO[bytes]]:
        """Like `write`, for content that may not fit in memory.

        A power cut may lose the file, but with `sync` it never leaves a partial one.
        """
        if not self.is_local:
            with tempfile.TemporaryFile() as file:
                yield file
                file.flush()
                self.write(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            return
        os.makedirs(self.parent.path, exist_ok=True)
        temporary = self._temporary()
        try:
            with open(temporary.path, "wb") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary.path, self.path)
        except BaseException:
            temporary.delete()
            raise

    def _upload(self, buffers: tuple[Any, ...]) -> None:
        # An object appears when its stream closes. pyarrow also closes a stream that is dropped, so an
        # interrupt can leave a truncated object. Use `publish` for files that must never be seen truncated.
        if self.fs.type_name not in ("s3", "gcs"):
            self.fs.create_dir(self.parent.path)
        with self.fs.open_output_stream(self.path, compression=None) as stream:
            for buffer in buffers:
                stream.write(buffer)

    def publish(self, data: bytes) -> None:
        """Write a small file that readers may open the moment it appears."""
        if self.is_local:
            self.write(data)
            return
        temporary = self._temporary()
        temporary.write(data)
        self.retrying(lambda: self.fs.copy_file(temporary.path, self.path))
        temporary.delete()

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.retrying(lambda: self.fs.delete_file(self.path))

    def delete_folder(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.retrying(lambda: self.fs.delete_dir(self.path))


def locate(name: str, given: Iterable[Location]) -> Location | None:
    """The location of a recorded path or URI. A URI takes the settings of a `given` location in its bucket, if any."""
    return next(filter(None, (each.reach(name) for each in given)), None) if is_uri(name) else Location(name)


def _permanent_code(error: BaseException) -> str | None:
    return next((code for code in _PERMANENT_ERRORS if code in str(error)), None) if type(error) is OSError else None


def _is_transient(error: BaseException) -> bool:
    return type(error) is OSError and not _permanent_code(error)
