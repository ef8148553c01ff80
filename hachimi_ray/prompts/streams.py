"""Reading a file as bytes, text or lines, in chunks of bounded size."""

import codecs
import contextlib
import io
import itertools
import posixpath
from collections.abc import Iterable, Iterator

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location

CHUNK_BYTES = 1 << 20
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
BOM = "\ufeff"


def compression(name: str) -> str | None:
    return COMPRESSIONS.get(posixpath.splitext(name.lower())[1])


@contextlib.contextmanager
def opened(location: Location) -> Iterator[pa.NativeFile]:
    """Open the file, and decompress it if its name has a compression suffix."""
    codec = compression(location.name)
    try:
        with location.open() as file:
            yield pa.CompressedInputStream(file, codec) if codec else file
    except (OSError, pa.ArrowException) as error:
        hint = f" Is it a whole {codec} file, as its name says?" if codec else ""
        raise InputError(f"Can't read {location}: {error_text(error)}.{hint}") from None


def error_text(error: Exception) -> str:
    """A library's error message on one line and without a final period, for use inside a sentence."""
    return " ".join(str(error).split()).rstrip(".")


def check_encoding(encoding: str) -> None:
    """Refuse codecs that give no text, such as base64, and those that allow half a character, such as utf-7."""
    with contextlib.suppress(LookupError, ValueError):
        if not "\ud800".encode(encoding, "ignore").decode(encoding):
            return
    raise InputError(
        f"--encoding {encoding!r} is not a text encoding. Common ones are utf-8, utf-16, cp1252, cp932 and gb18030."
    )


def undecodable(error: UnicodeError, encoding: str, file: str = "the file") -> str:
    found = "the text"
    if isinstance(error, UnicodeDecodeError):
        found = repr(bytes(error.object[max(0, error.start - 12) : error.end + 12]))
    saved_as = "UTF-8" if codecs.lookup(encoding).name.startswith("utf-8") else encoding
    return (
        f"{found} is not valid {encoding}; save {file} again as {saved_as} (--encoding applies to every file, so pass "
        "it only if they all have the same encoding, such as cp1252, utf-16 or cp932)"
    )


def text_chunks(location: Location, encoding: str) -> Iterator[str]:
    """The file's text, with CRLF and CR turned into LF."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    with opened(location) as file:
        while True:
            data = file.read(CHUNK_BYTES)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                line += _line_ends_before(error)
                raise InputError(f"{location}, line {line}: {undecodable(error, encoding)}.") from None
            line += text.count("\n")
            yield text
            if not data:
                return


def text_start(location: Location, encoding: str) -> str:
    """The first chunk of the file's text, to recognize its layout by."""
    return next(text_chunks(location, encoding))


def _line_ends_before(error: UnicodeError) -> int:
    if not isinstance(error, UnicodeDecodeError):
        return 0
    good = bytes(error.object[: error.start]).decode(error.encoding, "replace")
    return good.count("\n") + good.count("\r") - good.count("\r\n")


def line_blocks(chunks: Iterable[str], limit: int) -> Iterator[str | None]:
    """Blocks of whole lines, without the final newline. None stands for a line of more than `limit` characters.

    None is yielded as soon as the limit is passed, and the rest of that line is discarded. The limit is checked only
    between chunks, so a caller that needs it to be exact must also measure the lines.
    """
    start, dropping = "", False
    for chunk in chunks:
        if dropping:
            _, end, chunk = chunk.partition("\n")
            dropping = not end
        whole, end, rest = chunk.rpartition("\n")
        if end:
            # Files that were joined with `cat` keep a BOM at the start of each part.
            yield (start + whole).removeprefix(BOM).replace("\n" + BOM, "\n")
            start = ""
        start += rest
        if len(start) > limit:
            yield None
            start, dropping = "", True
    if start := start.removeprefix(BOM):
        yield start


def lines(chunks: Iterable[str], limit: int) -> Iterator[tuple[int, str | None]]:
    """Each line of `line_blocks` with its number."""
    blocks = ([None] if block is None else block.split("\n") for block in line_blocks(chunks, limit))
    return enumerate(itertools.chain.from_iterable(blocks), 1)
