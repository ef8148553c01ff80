"""Parses the header of a safetensors file, and diagnoses files that have none."""

from collections.abc import Callable

from hachimi_ray.checkpoint.notices import warn_once
from hachimi_ray.errors import CheckpointError
from hachimi_ray.safetensors_header import Header, decode_header, header_size

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_HEADER = 100_000_000
_LONGEST_SIGNATURE = 4096


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_POINTER)


def refuse_placeholder(name: object, start: bytes) -> None:
    """Raise a specific error if the file is a placeholder, such as a failed download or clone leaves behind."""
    if not start:
        raise CheckpointError(f"{name} is empty. Download it again.")
    if is_lfs_pointer(start):
        raise CheckpointError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "repository, or download the file directly."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(
            f"{name} is a web page, probably a login or error page saved by a download. "
            "Download the file again from its direct link."
        )
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{name} is a GGUF file. Use the model's .safetensors file.")


def is_pickle(start: bytes) -> bool:
    """Whether torch.save wrote this file, in its zip format or its legacy format."""
    return start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80"))


def read_header(name: object, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse the header of a file of `size` bytes, given `read(offset, length)`."""
    start = read(0, min(size, 64))
    refuse_placeholder(name, start)
    needed = header_size(start)
    if start[8:9] != b"{" or needed > _LONGEST_HEADER:
        raise CheckpointError(f"{name} holds no model weights: it is neither a .safetensors nor a PyTorch file.")
    if size >= needed:
        try:
            header = decode_header(read(0, needed))
            _check_entries(header, needed)
            needed = header.file_size
        except ValueError as error:
            raise CheckpointError(f"{name} has a damaged header. Download it again.") from error
    if size < needed:
        raise CheckpointError(
            f"{name} is cut off: it has {size:,} bytes and should have at least {needed:,}. "
            "The download is incomplete; download it again."
        )
    if extra := size - needed:
        # A download that restarted leaves the start of the file twice, so that the tensors are read from wrong places.
        if extra > _LONGEST_SIGNATURE or (extra < needed and read(extra, len(start)) == start):
            raise CheckpointError(
                f"{name} is {extra:,} bytes longer than its tensors, as if a download had restarted. Delete it, and "
                "download it again."
            )
        warn_once(f"{name} has {extra:,} bytes after its last tensor, which are ignored.")
    return header


def _check_entries(header: Header, position: int) -> None:
    """Tensors must follow each other without gaps or overlaps, or one would be read from another's bytes."""
    entries = header.tensors.values()
    sizes = [size for entry in entries for size in (entry.offset, entry.nbytes, *entry.shape)]
    if not set(map(type, sizes)) <= {int} or min(sizes, default=0) < 0:
        raise ValueError("an offset or a shape is invalid")
    for offset, nbytes in sorted((entry.offset, entry.nbytes) for entry in entries):
        if offset != position:
            raise ValueError("the tensors' offsets are invalid")
        position += nbytes
