"""--keep-column, from the readers to `Store` and the Parquet export."""

import datetime
import decimal
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from hachimi_ray import Store
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.prompts import rows
from tests.batch.fakes import assert_spells, numbered, write_lines
from tests.prompts.reading import save, tar_bytes

TYPED = pa.table(
    {
        "caption": ["a fox", "a dog", "a fox"],
        "url": ["https://example.com/0", None, "https://example.com/2"],
        "score": pa.array([0.5, None, 6.25], pa.float32()),
        "width": pa.array([640, 512, 1024], pa.int16()),
        "height": [480, None, 768],
        "hash": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "safe": [True, False, True],
        "taken": pa.array([1_700_000_000_123_456_789, 0, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 2, 29)] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
        "tags": [["red", "snow"], [], None],
        "exif.box": [{"x": 1, "y": 2}, None, {"x": 3, "y": None}],
        "thumbnail": [b"\0\xff", b"", None],
    }
)
KEPT = TYPED.column_names[1:]


def parquet(path, table=TYPED, **columns):
    pq.write_table(pa.table(columns) if columns else table, path)
    return path


def jsonl(path, records):
    return write_lines(path, map(json.dumps, records))


def column(out, name):
    return [item[name] for item in Store(out)]


def exported(out):
    result, _ = export(out, "parquet")
    return result, pq.read_table(sorted((out / "exports" / "parquet").glob("*.parquet")))


def test_parquet_columns_reach_the_items_the_index_and_the_export_with_their_types(run, out, tmp_path, tiny_model):
    source = parquet(tmp_path / "a.parquet")
    run(source, keep_column=KEPT)
    expected = pq.read_table(source).select(KEPT)
    assert [{name: item[name] for name in KEPT} for item in Store(out)] == expected.to_pylist()
    (index,) = out.glob("index/*.parquet")
    assert pa.Table.from_struct_array(pq.read_table(index)["kept"]).equals(expected)
    assert exported(out)[1].select(KEPT).equals(expected)
    assert_spells(out, TYPED["caption"].to_pylist(), tiny_model)
    assert not run(source, keep_column=KEPT).committed


def test_a_column_collates_to_the_same_form_whichever_rows_are_in_the_batch(run, out, tmp_path):
    run(parquet(tmp_path / "a.parquet"), keep_column=KEPT)
    store = Store(out)
    batch = store.collate([store[0], store[1]])
    torch.testing.assert_close(batch["score"], torch.tensor([0.5, math.nan]), equal_nan=True)
    assert [batch[name].dtype for name in ("width", "hash", "safe")] == [torch.int16, torch.uint64, torch.bool]
    assert batch["hash"].tolist() == [2**64 - 1, 0]
    assert (batch["height"], batch["tags"]) == ([480, None], [["red", "snow"], []])
    assert store.collate([store[0]])["height"] == [480]
    assert store.collate([store.by_prompt("a dog"), store.by_prompt("")])["width"] == [512, None]
    assert len(store.pipeline_kwargs(["a dog", 0, store[2]])["prompt_embeds"]) == 3


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-20"], [1, None, -20]),
        (["1", "2.5", "1e-05"], [1.0, 2.5, 1e-5]),
        (["True", "false"], [True, False]),
        (["007", "8"], ["007", "8"]),
        (["12345678901234567890", "8"], ["12345678901234567890", "8"]),
        (["123456789012345678", "1.5"], ["123456789012345678", "1.5"]),
        (["5.10", "NA"], ["5.10", "NA"]),
        (["", ""], [None, None]),
    ],
)
def test_csv_cells_become_numbers_only_if_those_of_all_files_are(run, out, tmp_path, cells, values):
    files = [save(tmp_path / f"{n}.csv", f"caption, Value\nfox {n},{cell}\n") for n, cell in enumerate(cells)]
    run(*files, keep_column="value")
    assert list(map(repr, column(out, "value"))) == list(map(repr, values))


@pytest.mark.parametrize("append", [False, True])
def test_long_integers_are_never_rounded_to_fit_another_inputs_floats(run, out, tmp_path, append):
    first = jsonl(tmp_path / "a.jsonl", [{"text": "a", "key": 2**60 + 1}])
    second = jsonl(tmp_path / "b.jsonl", [{"text": "b", "key": 0.5}])
    run(first, keep_column="key")
    with pytest.raises(InputError, match="Give it one type in all inputs"):
        run(*([] if append else [first]), second, keep_column="key", append=append)
    assert column(out, "key") == [2**60 + 1]


def test_json_values_get_one_type_over_all_batches_and_bad_records_are_left_out(run, out, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_ROWS", 1)
    records = [
        {"text": "a"},
        {"text": None, "score": 9},
        {"text": "b", "score": 1, "hash": 2**63, "note": math.nan},
        {"text": "c", "note": "\ud83e"},
        {"text": "d", "score": 2.5, "hash": 1, "note": "good"},
    ]
    summary = run(jsonl(tmp_path / "a.jsonl", records), keep_column=["score", "hash", "note"], on_error="skip")
    assert summary.skipped == 2
    found = [(item["prompt"], item["score"], item["hash"], item["note"]) for item in Store(out)]
    assert found == [("a", None, None, None), ("b", 1.0, 2**63, None), ("d", 2.5, 1, "good")]


def test_a_tar_keeps_keys_of_its_json_files(run, out, tmp_path):
    tar = save(tmp_path / "a.tar", tar_bytes({"0.txt": "a fox", "0.json": '{"URL": "u"}', "1.txt": "a dog"}))
    run(tar, keep_column="url")
    assert column(out, "url") == ["u", None]
    with pytest.raises(InputError, match=r"JSON key 'score' for --keep-column. Their keys are: 'URL'"):
        run(tar, keep_column="score")


def test_values_stay_with_their_rows_past_failed_downloads_and_through_variants_and_dropout(run, out, tmp_path):
    status, captions = ["failed_to_download", "success", "success"], ["a, b", "c, d, e", "f, g"]
    source = parquet(tmp_path / "a.parquet", key=["0", "1", "2"], status=status, caption=captions, width=[0, 1, 2])
    run(source, keep_column="width", variants=3, shuffle_tags=True)
    store = Store(out, dropout=0.5)
    for epoch in range(3):
        store.set_epoch(epoch)
        assert [(item["id"], item["width"]) for item in store.stream()] == [("1", 1), ("2", 2)]
    assert store.by_id("2")["width"] == 2


def test_a_name_that_the_store_uses_itself_gets_a_prefix(run, out):
    run([{"id": 7, "prompt": "a fox", "windows": 4}], keep_column=["id", "prompt", "windows", "id"], prefix="ohwx")
    item = Store(out)[0]
    assert (item["id"], item["prompt"]) == ("7", "ohwx a fox")
    assert (item["original_id"], item["original_prompt"], item["original_windows"]) == (7, "a fox", 4)
    with pytest.raises(InputError, match="would both be named 'original_id'"):
        run([{"id": 7, "original_id": 8, "prompt": "a fox"}], keep_column=["id", "original_id"], without="prefix")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "text,scor\na,1\n"}, r"a.csv has no column 'score' for --keep-column. Its columns are: 'text', 'sc"),
        ({"a.jsonl": '{"text": "a"}'}, r"a.jsonl has no column 'score' for --keep-column"),
        ({"a.txt": "a fox"}, r"--keep-column doesn't apply to .*a.txt"),
        ({"a.json": '["a fox"]'}, r"--keep-column doesn't apply to .*a.json"),
        ({"a.json": '[{"text": "a", "score": 1}, {"text": "b", "score": "n/a"}]'}, r"a.json, the values .* 'score'"),
        ({"a.json": '[{"text": "a", "score": 0.5}, {"text": "b", "score": true}]'}, r"don't fit one type"),
        ({"a.json": '[{"text": "a", "score": {}}]'}, r"Parquet can't store"),
        (
            {"a.json": '[{"text": "a", "score": 1}]', "b.csv": "text,score\nb,high\n"},
            r"'score' holds int64 in .*a.json and string in .*b.csv",
        ),
    ],
)
def test_a_column_that_cannot_be_kept_stops_the_run_before_it_encodes(run, out, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        run(*(save(tmp_path / name, text) for name, text in files.items()), keep_column="score")
    assert not list(out.glob("shards/*"))


def test_appending_widens_types_and_fills_in_nulls_with_a_warning(run, out, tmp_path, caplog):
    first = parquet(tmp_path / "a.parquet", caption=["a"], score=pa.array([1], pa.int32()))
    run(first, keep_column="score")
    assert not run(first, keep_column="score", append=True).committed and not caplog.text
    run([{"caption": "b", "score": 2.5, "url": "u"}], keep_column=["score", "url"], append=True)
    assert "'url' is null in the rows of" in caplog.text
    run(write_lines(tmp_path / "c.txt", ["c"]), append=True)
    assert "made with --keep-column score --keep-column url, which this run leaves out" in caplog.text
    assert (column(out, "score"), column(out, "url")) == ([1.0, 2.5, None], [None, "u", None])
    assert exported(out)[1].schema.field("score").type == pa.float64()
    assert "kept" in json.loads(max(out.glob("manifests/*")).read_text())["writer_features"]
    with pytest.raises(InputError, match=r"'score' holds double in .* and string in list"):
        run([{"caption": "d", "score": "high"}], keep_column="score", append=True)


def test_appending_refuses_an_earlier_input_whose_kept_value_has_changed(run, tmp_path):
    run(jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": 1}]), keep_column="score")
    jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": 2}])
    with pytest.raises(StoreError, match=r"a.jsonl has changed"):
        run([{"text": "b", "score": 3}], keep_column="score", append=True)


def test_a_changed_value_encodes_nothing_and_rewrites_only_its_exported_file(run, out, tmp_path, monkeypatch):
    monkeypatch.setattr("hachimi_ray.exports.formats.parquet.FILE_ROWS", 2)

    def extract_and_export(scores, **options):
        summary = run(parquet(tmp_path / "a.parquet", caption=numbered(4), score=scores), no_exports=True, **options)
        result, table = exported(out)
        return (
            summary.encoded,
            result.written,
            table["score"].to_pylist() if "keep_column" in options else table.num_columns,
        )

    assert extract_and_export([1, 2, 3, 4], keep_column="score") == (4, 2, [1, 2, 3, 4])
    assert extract_and_export([1, 2, 3, 5], keep_column="score") == (0, 1, [1, 2, 3, 5])
    assert extract_and_export(pa.array([1, 2, 3, 5], pa.int8()), keep_column="score") == (0, 2, [1, 2, 3, 5])
    assert extract_and_export([1, 2, 3, 5], without="keep_column") == (0, 2, 4)
