import bz2
import gzip

import pyarrow as pa
import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.rows import BATCH_ROWS, MAX_PROMPT_BYTES
from hachimi_ray.prompts.sources import find_sources
from tests.prompts.reading import prompts, rows, warnings


@pytest.mark.parametrize(
    "content",
    [
        "a\n\n b \n",
        "a\n\n b ",
        "a\r\n\r\n b \r\n",
        "a\r\r b \r",
        "a\r\n\n b \r",
        "\ufeffa\n\n b \n",
        "a\n\n\ufeff b \n",
    ],
)
def test_line_ends_and_byte_order_marks_do_not_change_the_prompts(file, content):
    assert prompts(file("p.txt", content)) == ["a", "", " b "]


def test_only_lf_and_cr_end_a_line(file):
    line = "a\u2028b\x85c\x0cd\x0be\x1cf"
    assert prompts(file("p.txt", line + "\n")) == [line]


def test_blank_lines_at_the_end_are_empty_prompts(file, notices):
    assert prompts(file("p.txt", "a\n \n\n")) == ["a", " ", ""]
    assert "empty prompt (line 2 and 1 more)" in notices.text


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_bytes_that_do_not_decode_are_named_with_their_line(file, on_error):
    path = file("p.txt", (b"cat " * 25 + b"\r\n") * 30_000 + b"dog\x92s bowl\n")
    with pytest.raises(InputError, match=r"p\.txt, line 30001: .*dog\\x92s bowl.*--encoding"):
        prompts(path, on_error=on_error)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "gb18030", "utf-8"])
def test_the_encoding_option_decodes_the_file(file, encoding):
    assert prompts(file("p.txt", "dog’s bowl\r\nb".encode(encoding)), encoding=encoding) == ["dog’s bowl", "b"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["p.txt", "p.csv", "p.jsonl", "p.json"])
def test_utf_16_is_never_guessed(file, name, encoding):
    with pytest.raises(InputError, match="--encoding"):
        prompts(file(name, '"prompt"\n"a fox"\n'.encode(encoding)))


@pytest.mark.parametrize("encoding", ["ansi-x", "base64", "rot13", ""])
def test_an_unknown_encoding_is_refused(file, encoding):
    with pytest.raises(InputError, match="is not a text encoding"):
        prompts(file("p.txt", "a"), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-7", "unicode_escape"])
def test_an_encoding_that_can_give_half_a_character_is_refused(file, encoding):
    with pytest.raises(InputError, match="is not a text encoding"):
        prompts(file("p.txt", "a"), encoding=encoding)


def test_a_nul_makes_a_bad_record(file):
    path = file("p.txt", "a\nb\0\nc")
    with pytest.raises(InputError, match=r"p\.txt, line 2: .*NUL.*--on-error skip"):
        prompts(path)
    assert prompts(path, on_error="skip") == ["a", None, "c"]


@pytest.mark.parametrize("size", [MAX_PROMPT_BYTES + 1, 4 * MAX_PROMPT_BYTES])
def test_a_prompt_over_the_limit_is_skipped_and_later_lines_keep_their_numbers(file, size):
    found = rows(file("p.txt", f"{'a' * MAX_PROMPT_BYTES}\n{'x' * size}\nc"), on_error="skip")
    assert [row["source_row"] for row in found] == [1, 2, 3]
    assert [row["prompts"] for row in found] == [["a" * MAX_PROMPT_BYTES], None, ["c"]]
    assert "line 2: the prompt is over the limit of 1 MB" in found[1]["error"]


def test_an_endless_line_is_refused_before_the_rest_is_read(file):
    with pytest.raises(InputError, match=r"line 1: .*1 MB"):
        prompts(file("p.txt", b"x" * 4 * MAX_PROMPT_BYTES + b"\xff"))


def test_a_long_file_comes_in_bounded_batches_in_order(file):
    lines = [f"prompt {n} é" for n in range(150_000)]
    (source,) = find_sources([file("p.txt", "\r\n".join(lines))], InputOptions())
    batches = list(read_source(source, InputOptions()))
    assert max(map(len, batches)) <= BATCH_ROWS
    table = pa.Table.from_batches(batches)
    assert table["prompts"].combine_chunks().flatten().to_pylist() == lines
    assert table["source_row"].to_pylist() == list(range(1, len(lines) + 1))


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_files_are_read_to_their_last_member(file, extension):
    compress = COMPRESSORS[extension]
    assert prompts(file(f"p.txt.{extension}", compress(b"a\n") + compress(b"b\n"))) == ["a", "b"]


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("damage", [lambda data: data[:-6], lambda data: b"plain text\n"])
def test_damaged_compression_is_named(file, extension, damage):
    with pytest.raises(InputError, match=rf"Can't read .*p\.txt\.{extension}.*Is it a whole"):
        prompts(file(f"p.txt.{extension}", damage(COMPRESSORS[extension](b"a fox\n" * 100))), on_error="skip")


def test_a_generators_options_in_a_prompt_file_give_one_warning(file, notices):
    lines = ["# animals", "a fox --n lowres --w 832", '--prompt "a dog"', "wait -- a well--known cat --"]
    assert prompts(file("p.txt", "\n".join(lines))) == lines
    (warning,) = warnings(notices)
    assert "--n" in warning and "(line 2 and 1 more)" in warning
