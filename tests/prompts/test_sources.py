import gzip
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.sources import find_sources
from tests.prompts.reading import pairs, prompts, tar_bytes


def parquet_bytes(captions):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"caption": pa.array(captions, pa.string())}), sink)
    return sink.getvalue().to_pybytes()


def test_inputs_keep_their_order_and_a_pattern_is_sorted(file, tmp_path, monkeypatch):
    for name in ("z", "d/2", "d/1", "d/e/3", "d/.hidden"):
        file(f"my [files]/{name}.txt", name)
    monkeypatch.chdir(tmp_path / "my [files]")
    assert prompts("z.txt", "d/*.txt") == ["z", "d/1", "d/2"]
    assert prompts("**/[0-9].txt") == ["d/1", "d/2", "d/e/3"]
    assert prompts("d/2.txt", "d/?.txt") == ["d/2", "d/1"]


def test_a_numbered_range_names_every_file_in_it(file, tmp_path):
    for number in ("08", "09", "10"):
        file(f"s-{number}.txt", number)
    assert prompts(tmp_path / "s-{08..10}.txt") == ["08", "09", "10"]
    with pytest.raises(InputError, match=r"s-11\.txt does not exist"):
        prompts(tmp_path / "s-{08..11}.txt")


def test_img2datasets_folder_is_read_once_through_its_tars(file, tmp_path):
    file("00000.tar", tar_bytes({"000.txt": "a"}))
    file("00000.parquet", parquet_bytes(["a"]))
    file("00000_stats.json", "{}")
    assert pairs(tmp_path) == [("000", ["a"])]


def test_a_folder_of_parquet_may_hold_an_empty_part_and_a_store(file, tmp_path):
    for name, captions in {"0": ["a"], "1": [], "2": ["b"], "store/index/0": ["stored"]}.items():
        file(f"{name}.parquet", parquet_bytes(captions))
    file("store/manifests/000001.json", "{}")
    file("_SUCCESS")
    assert prompts(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.txt", "does not exist"),
        ("*.csv", "matches nothing"),
        ("empty.txt", "is empty"),
        ("book.xlsx", r"Save it as \.txt, \.csv"),
        ("a.png", "name its folder"),
        ("texts", r"no images.*one\.txt"),
        ("pipe", "Save it to a file"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_reading(file, tmp_path, name, message):
    for existing, content in {"empty.txt": "", "book.xlsx": "PK", "a.png": "x", "texts/one.txt": "a"}.items():
        file(existing, content)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        find_sources([tmp_path / name], InputOptions())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("p.txt", {"column": "a"}),
        ("p.txt", {"column_2": "a"}),
        ("p.tar", {"id_column": "a"}),
        ("p.csv", {"caption_lines": "variants"}),
    ],
)
def test_an_option_that_no_input_heeds_is_refused(file, name, options):
    with pytest.raises(InputError, match=rf"--[-a-z2]+ doesn't apply to .*{name}"):
        find_sources([file(name, "a")], InputOptions(**options))


def test_an_option_may_apply_to_some_inputs_only(file):
    assert prompts(file("p.txt", "a"), file("p.csv", "id,title\n1,b\n"), column="title") == ["a", "b"]


def test_a_folders_signature_follows_its_captions_and_images_alone(file, tmp_path):
    def signature():
        (source,) = find_sources([tmp_path], InputOptions())
        assert pickle.loads(pickle.dumps(source)) == source
        return source.signature

    file("a.png")
    caption = file("a.txt", "one")
    first = signature()
    file("a_te_outputs.npz", "cache")
    assert signature() == first
    os.utime(caption, ns=(1, 1))
    second = signature()
    file("b.png")
    assert len({first, second, signature()}) == 3


def test_every_format_is_read_from_object_storage(s3):
    files = {
        "p/1.txt.gz": gzip.compress(b"text\n"),
        "p/2.csv": b"id,caption\n1,csv\n",
        "p/3.jsonl": b'{"text": "jsonl"}',
        "p/4.json": b'["json"]',
        "p/5.parquet": parquet_bytes(["parquet"]),
        "p/6.tar": tar_bytes({"0.jpg": "x" * 2000, "0.txt": "tar"}),
        "set/sub/a b.png": b"x",
        "set/sub/a b.txt": b"folder",
    }
    for name, content in files.items():
        (Location(s3) / name).write(content)
    assert prompts(f"{s3}/p/*") == ["text", "csv", "jsonl", "json", "parquet", "tar"]
    assert prompts(f"{s3}/**/*.csv") == ["csv"]
    assert pairs(f"{s3}/set/") == [("sub/a b.png", ["folder"])]
    with pytest.raises(InputError, match=rf"{s3}/none\.txt does not exist"):
        prompts(f"{s3}/none.txt")


def test_first_is_accepted_for_any_input_since_it_was_once_the_default(file):
    assert prompts(file("p.csv", "text\na"), caption_lines="first") == ["a"]


def test_a_table_of_another_format_is_left_out_only_if_it_is_a_twin_or_holds_no_prompts(file, tmp_path):
    file("a.parquet", parquet_bytes(["a"]))
    file("a.csv", "caption\na")
    file("stats.csv", "rows,bytes\n1,2")
    assert prompts(tmp_path) == ["a"]
    more = file("b.jsonl", '{"caption": "b"}')
    with pytest.raises(InputError, match=r"a\.parquet and .*b\.jsonl"):
        prompts(tmp_path)
    assert prompts(tmp_path / "*.parquet", more) == ["a", "b"]


@pytest.mark.parametrize("name", ["1.parquet", "1.arrow", "1.tar"])
def test_a_part_that_was_cut_to_nothing_is_refused(file, tmp_path, name):
    file("0.parquet", parquet_bytes(["a"]))
    file(name)
    with pytest.raises(InputError, match=f"{name} is empty"):
        prompts(tmp_path / "*")


@pytest.mark.parametrize("given", ["", "*.parquet"])
def test_a_part_that_is_a_broken_link_is_refused(file, tmp_path, given):
    file("0.parquet", parquet_bytes(["a"]))
    (tmp_path / "latest").symlink_to("gone")
    assert prompts(tmp_path / given) == ["a"]
    (tmp_path / "1.parquet").symlink_to("gone")
    with pytest.raises(InputError, match=r"1\.parquet"):
        prompts(tmp_path / given)
