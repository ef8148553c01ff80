import numpy as np
import pytest
from safetensors.numpy import load, save

from hachimi_ray.safetensors_header import array_entry, decode_header, encode_header

ARRAYS = {"counts": np.arange(3, dtype=np.int32), "text": np.ones((2, 5), np.float16), "none": np.empty(0, np.uint8)}


def framed(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("align", [8, 64])
def test_the_library_reads_what_we_write(align):
    entries = {name: array_entry(array.dtype, array.shape, array.nbytes) for name, array in ARRAYS.items()}
    header = encode_header(entries, {"note": "é"}, align=align)
    assert len(header) % align == 0
    np.testing.assert_equal(load(header + b"".join(array.tobytes() for array in ARRAYS.values())), ARRAYS)


def test_we_read_what_the_library_writes():
    file = save(ARRAYS, {"note": "é"})
    header = decode_header(file)
    assert (header.metadata, header.file_size) == ({"note": "é"}, len(file))
    assert {name: (entry.shape, file[entry.offset :][: entry.nbytes]) for name, entry in header.tensors.items()} == {
        name: (array.shape, array.tobytes()) for name, array in ARRAYS.items()
    }


@pytest.mark.parametrize(
    "start",
    [b"", b"\xff" * 64, save(ARRAYS)[:40], *map(framed, [b"[]", b"7", b'{"a": 1}', b'{"a": {}}', b"[" * 100_000])],
    ids=lambda start: repr(start[:16]),
)
def test_anything_else_is_a_value_error(start):
    with pytest.raises(ValueError):
        decode_header(start)
