import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source, read_table
from hachimi_ray.prompts.sources import find_sources
from tests.prompts.reading import as_rows, pairs, prompts, rows

TEXTS = pa.array(["café", "NA", "café"])


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        pq.write_table(pa.table(columns), tmp_path / "p.parquet", row_group_size=2)
        return tmp_path / "p.parquet"

    return write


@pytest.mark.parametrize(
    "column",
    [
        TEXTS,
        TEXTS.cast(pa.large_string()),
        TEXTS.cast(pa.string_view()),
        TEXTS.cast(pa.binary()),
        TEXTS.dictionary_encode(),
        TEXTS.cast(pa.binary()).dictionary_encode(),
        pa.FixedSizeListArray.from_arrays(TEXTS, 1),
        pa.LargeListArray.from_arrays([0, 1, 2, 3], TEXTS.cast(pa.large_binary())),
    ],
    ids=lambda column: str(column.type),
)
def test_every_kind_of_text_column_reads_alike(parquet, column):
    found = rows(parquet(TEXT=column, id=[7, None, 9], image=[b"\xff"] * 3))
    expected = [("7", 1, ["café"]), (None, 2, ["NA"]), ("9", 3, ["café"])]
    assert [(row["id"], row["source_row"], row["prompts"]) for row in found] == expected
    table = pa.table({"TEXT": column, "id": [7, None, 9]})
    assert as_rows(read_table(table.slice(1), InputOptions(), "the dataset", first_row=1)) == found[1:]


def test_a_null_prompt_is_a_bad_record_and_never_the_empty_prompt(parquet):
    path = parquet(caption=["a", "", None, "d"])
    with pytest.raises(InputError, match=r"p\.parquet, row 3: the prompt is null"):
        prompts(path)
    assert prompts(path, on_error="skip") == ["a", "", None, "d"]


def test_lists_of_captions_are_variants(parquet):
    path = parquet(captions=[["a", "b"], None, [], ["c", None], ["d"]], g=["x"] * 5)
    found = rows(path, column_2="g", on_error="skip", prefix="p")
    assert [row["prompts"] for row in found] == [["p a", "p b"], None, None, None, ["p d"]]
    assert [row["prompts_2"] for row in found] == [["p x", "p x"], None, None, None, ["p x"]]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([b"a", b"dog\x92s bowl"]),
        pa.array([b"a", b"dog\x92s bowl"]).view(pa.string()),
        pa.array([[b"a", b"b"], [b"dog\x92s bowl"]]),
    ],
    ids=["binary", "string", "list"],
)
def test_bytes_in_a_column_are_decoded_as_told(parquet, column):
    path = parquet(caption=column)
    with pytest.raises(InputError, match=r"row 2: .*--encoding"):
        prompts(path)
    assert prompts(path, encoding="cp1252") == ["a", "dog’s bowl"]


def test_img2dataset_keeps_its_successes_under_their_keys(parquet, notices):
    status = ["success", "failed_to_download", "failed_to_resize", "success"]
    path = parquet(id=[5, 6, 7, 8], caption=["a", None, "c", "d"], key=["000", "001", "002", "003"], status=status)
    assert pairs(path) == [("000", ["a"]), ("003", ["d"])]
    assert "row 2 and 1 more" in notices.text


def test_a_column_that_is_not_text_is_refused(parquet):
    with pytest.raises(InputError, match=r"'text' holds int64, not text.*'text', 'title'"):
        prompts(parquet(text=[1], title=["a"]))


def test_a_table_of_one_column_needs_no_usual_name():
    assert as_rows(read_table(pa.table({"item": ["a"]}), InputOptions(), "the dataset"))[0]["prompts"] == ["a"]


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:4] + b"\xff" * 40 + data[44:]])
def test_a_damaged_file_is_named(parquet, damage):
    path = parquet(caption=TEXTS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"Can't read .*p\.parquet as Parquet"):
        prompts(path)


def test_long_prompts_make_short_batches(tmp_path):
    pq.write_table(pa.table({"text": ["x" * 100_000] * 300}), tmp_path / "p.parquet")
    (source,) = find_sources([tmp_path / "p.parquet"], InputOptions())
    batches = list(read_source(source, InputOptions()))
    assert sum(map(len, batches)) == 300
    assert max(batch.nbytes for batch in batches) < 16 << 20
