import gzip
import os
import tarfile

import pyarrow as pa
import pytest

from hachimi_ray.errors import InputError
from tests.prompts.reading import pairs, prompts, rows, tar_bytes, warnings

SAMPLES = {
    "000.jpg": b"\xff" * 3000,
    "000.txt": "a fox\n",
    "000.json": '{"caption": "ignored", "tags": "red"}',
    "._000.jpg": b"\0",
    "v1.0/001.seg.png": b"\xff",
    "v1.0/001.json": '{"caption": ["a", "b"]}',
}
TAR = tar_bytes(SAMPLES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.tar", TAR),
        ("s.tar.gz", gzip.compress(TAR)),
        ("s.tgz", gzip.compress(TAR)),
        ("s.tar.zst", pa.compress(TAR, "zstd", asbytes=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sample_takes_its_text_file_or_else_its_json(file, name, content):
    assert pairs(file(name, content)) == [("000", ["a fox"]), ("v1.0/001", ["a", "b"])]


def test_a_tar_that_the_webdataset_library_wrote_is_read(tmp_path):
    from webdataset.writer import TarWriter

    with TarWriter(str(tmp_path / "s.tar")) as writer:
        writer.write({"__key__": "é/0", "txt": "café", "cls": 3})
    assert pairs(tmp_path / "s.tar") == [("é/0", ["café"])]


def test_a_column_is_an_extension_or_a_json_key(file):
    path = file("s.tar", tar_bytes({**SAMPLES, "002.long.txt": "x"}))
    assert prompts(path, column="long.txt", on_error="skip") == [None, None, "x"]
    assert [row["prompts_2"] for row in rows(path, column_2="tags", on_error="skip")] == [["red"], None, None]
    with pytest.raises(InputError, match="'tag' for --column-2"):
        prompts(path, column_2="tag", on_error="skip")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"1.jpg": ""}, "no caption.*'jpg'"),
        ({"1.txt": b"dog\x92s bowl"}, "--encoding"),
        ({"1.json": "{"}, "not valid JSON"),
        ({"1.json": '{"text": "a", "caption": "b"}'}, "--column"),
    ],
)
def test_a_bad_sample_is_named_by_its_key(file, files, reason):
    path = file("s.tar", tar_bytes({"0.txt": "a", **files, "2.txt": "c"}))
    with pytest.raises(InputError, match=rf"s\.tar, sample 1: .*{reason}"):
        prompts(path)
    assert prompts(path, on_error="skip") == ["a", None, "c"]


SECOND_HEADER = 512 + 3072
DAMAGED = {
    "cut in an image": TAR[:2000],
    "cut between files": TAR[:SECOND_HEADER],
    "cut in a header": TAR[: SECOND_HEADER + 100],
    "cut in a caption": TAR[: SECOND_HEADER + 514],
    "garbled header": TAR[:SECOND_HEADER] + b"x" * 200 + TAR[SECOND_HEADER + 200 :],
    "no tar": b"<html>Not found</html>",
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize(("name", "pack"), [("s.tar", bytes), ("s.tar.gz", gzip.compress)])
def test_a_damaged_tar_never_loses_samples_in_silence(file, damage, name, pack):
    with pytest.raises(InputError, match=r"Can't read .*s\.tar"):
        prompts(file(name, pack(DAMAGED[damage])), on_error="skip")


def test_tars_joined_end_to_end_are_both_read(file):
    assert prompts(file("s.tar", tar_bytes({"0.txt": "a"}) + tar_bytes({"1.txt": "b"}))) == ["a", "b"]


def test_a_wrong_gzip_checksum_is_noticed(file):
    packed = gzip.compress(TAR + bytes(3 << 20))
    with pytest.raises(InputError, match="Can't read"):
        prompts(file("s.tgz", packed[:-8] + bytes(4) + packed[-4:]))


def test_an_image_and_caption_that_a_dotted_name_merges_into_another_sample_stop_the_run(file, notices):
    path = file("s.tar", tar_bytes({"fox.png": "", "fox.txt": "one", "fox.b.png": "", "fox.b.TXT": "two"}))
    with pytest.raises(InputError, match=r"fox\.b\.txt.*first dot ends"):
        pairs(path)
    assert pairs(path, column="txt") == [("fox", ["one"])] and "(fox.b.txt)" in warnings(notices)[0]


def test_a_sample_may_have_a_second_image_with_its_own_json(file):
    assert prompts(file("s.tar", tar_bytes({"a.png": "", "a.txt": "one", "a.seg.png": "", "a.seg.json": "{}"}))) == [
        "one"
    ]


def test_a_caption_of_several_lines_stops_the_run(file):
    with pytest.raises(InputError, match=r"s\.tar: a\.txt has 2 lines.*--caption-lines"):
        prompts(file("s.tar", tar_bytes({"a.txt": "one\ntwo"})), on_error="skip")


def test_dotted_names_that_leave_a_sample_without_a_caption_are_explained(file):
    path = file("s.tar", tar_bytes({"1.5.png": "", "1.5.txt": "one", "1.6.png": "", "1.6.txt": "two"}))
    with pytest.raises(InputError, match=r"'6\.txt'.*1\.5\.txt is not its caption, because the first dot ends"):
        prompts(path)


def test_a_repeated_name_is_a_bad_record_unless_the_captions_agree(file):
    first = tar_bytes({"a.png": "", "a.txt": "one"})
    assert prompts(file("s.tar", first + first)) == ["one"]
    with pytest.raises(InputError, match=r"sample a: the tar has different files named a\.txt"):
        prompts(file("s.tar", first + tar_bytes({"a.png": "", "a.txt": "two"})))


@pytest.mark.parametrize("extension", ["json", "text"])
def test_a_dotted_file_like_the_one_that_gave_the_caption_is_named(file, notices, extension):
    content = '{"caption": "a"}' if extension == "json" else "a"
    assert prompts(file("t.tar", tar_bytes({f"s.{extension}": content, f"s.v2.{extension}": content}))) == ["a"]
    assert f"s.v2.{extension}" in str(warnings(notices))


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_caption_that_is_a_link_is_a_bad_record_whose_advice_works(file, tmp_path, link):
    link(file("a.txt", "a fox"), tmp_path / "b.txt")
    for name, dereference in (("links.tar", False), ("copies.tar", True)):
        with tarfile.open(tmp_path / name, "w", dereference=dereference) as tar:
            for member in ("a.txt", "b.txt"):
                tar.add(tmp_path / member, member)
    assert "b.txt is a link" in rows(tmp_path / "links.tar", on_error="skip")[1]["error"]
    assert prompts(tmp_path / "copies.tar") == ["a fox", "a fox"]


def test_an_empty_caption_file_is_the_empty_prompt_as_in_a_folder(file):
    assert prompts(file("a.tar", tar_bytes({"0.png": "", "0.txt": "", "1.png": "", "1.txt": "a"}))) == ["", "a"]


def test_a_video_whose_name_has_a_second_dot_is_not_lost(file):
    files = {"a.mp4": "", "a.txt": "an egret", "a.v2.mp4": "", "a.v2.txt": "a heron"}
    with pytest.raises(InputError, match=r"a\.v2\.txt and its .* would be lost"):
        prompts(file("a.tar", tar_bytes(files)))
