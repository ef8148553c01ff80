"""Whatever a writer writes comes back, and whatever the bytes, a reader gives rows or an InputError."""

import contextlib
import csv
import io
import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hachimi_ray.errors import InputError
from hachimi_ray.prompts import streams
from tests.prompts.reading import pairs, prompts, rows, save, tar_bytes

AWKWARD = "ab ,;|\t\n\"'\\{]é猫🦊\u2028\x85\x0c"
TEXTS = st.lists(st.text(AWKWARD, max_size=12), min_size=1, max_size=6)
CHUNKS = st.sampled_from([1, 3, 7, 1 << 20])
quick = settings(max_examples=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def chunked(size):
    return mock.patch.object(streams, "CHUNK_BYTES", size)


def numbered(texts):
    return [(str(n), [text]) for n, text in enumerate(texts)]


def table_bytes(texts, delimiter=",", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **dialect).writerows([("id", "caption"), *enumerate(texts)])
    return out.getvalue().encode()


def parquet_bytes(texts):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), "caption": texts}), out, row_group_size=2)
    return out.getvalue()


@pytest.mark.slow
@quick
@given(TEXTS, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8-sig", "utf-16", "gb18030"]), CHUNKS)
def test_lines_of_text_come_back(folder, texts, end, encoding, chunk):
    texts = [text.replace("\n", "") for text in texts]
    with chunked(chunk):
        path = save(folder / "p.txt", "".join(text + end for text in texts).encode(encoding))
        assert prompts(path, encoding=encoding) == texts


@pytest.mark.slow
@settings(max_examples=150)
@given(TEXTS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), CHUNKS)
def test_a_table_comes_back(folder, texts, delimiter, quoting, chunk):
    texts = [text.lstrip(" ") for text in texts]
    # Such a cell has two readings in TSV; the last test of this file shows what becomes of it.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    with chunked(chunk):
        assert pairs(save(folder / "p.csv", table_bytes(texts, delimiter, quoting=quoting))) == numbered(texts)


@pytest.mark.slow
@quick
@given(TEXTS, st.booleans(), st.sampled_from([None, 1]), CHUNKS)
def test_json_comes_back(folder, texts, ascii, indent, chunk):
    records = [{"id": n, "text": text, "x": [-1.5e10, None, True]} for n, text in enumerate(texts)]
    lines = "\n".join(json.dumps(record, ensure_ascii=ascii) for record in records)
    with chunked(chunk):
        assert pairs(save(folder / "p.json", json.dumps(records, ensure_ascii=ascii, indent=indent))) == numbered(texts)
        assert pairs(save(folder / "p.jsonl", lines)) == numbered(texts)


@quick
@given(TEXTS)
def test_parquet_and_tars_come_back(folder, texts):
    assert pairs(save(folder / "p.parquet", parquet_bytes(texts))) == numbered(texts)
    captions = [f"<{text}>".replace("\n", "") for text in texts]
    tar = tar_bytes({f"{n}.txt": caption for n, caption in enumerate(captions)})
    assert pairs(save(folder / "p.tar", tar)) == numbered(captions)


SAMPLE = ["a fox", 'say "hi",\nthere', "é"]
GOOD = {
    "p.txt": "\n".join(SAMPLE).encode(),
    "p.csv": table_bytes(SAMPLE),
    "p.tsv": table_bytes(SAMPLE, "\t"),
    "p.jsonl": "\n".join(json.dumps({"id": 1, "text": text}) for text in SAMPLE).encode(),
    "p.json": json.dumps([{"id": 1, "text": text} for text in SAMPLE]).encode(),
    "p.parquet": parquet_bytes(SAMPLE),
    "p.tar": tar_bytes({"é.txt": "a", "1.json": '{"text": "b"}'})[:4096],
}
PIECES = [b"", b"\0", b"\xff", b"\\ud800", b"\xef\xbb\xbf", b"null", *(bytes([c]) for c in b'\r\n\t ",;[]{}7')]
EDITS = st.lists(st.tuples(st.integers(0, 4096), st.integers(0, 3), st.sampled_from(PIECES)), max_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", GOOD)
@settings(max_examples=60)
@given(EDITS)
def test_a_damaged_file_gives_sound_rows_or_a_message_and_skipping_agrees_with_stopping(folder, name, edits):
    data = GOOD[name]
    for position, length, piece in edits:
        position %= len(data)
        data = data[:position] + piece + data[position + length :]
    path = save(folder / name, data)
    skipped = None
    with contextlib.suppress(InputError):
        skipped = rows(path, on_error="skip")
    if skipped is None or any(row["error"] for row in skipped):
        with pytest.raises(InputError, match=name):
            rows(path)
    else:
        assert rows(path) == skipped


def test_a_tsv_cell_whose_lines_look_like_rows_is_not_split_in_silence(folder, caplog):
    caplog.set_level("INFO")
    assert prompts(save(folder / "p.tsv", table_bytes(["a\nb\tc"], "\t"))) == ['"a', 'c"']
    assert "could also enclose a cell of several lines" in caplog.text
