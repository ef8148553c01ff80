import json

import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_list
from tests.prompts.reading import as_rows, pairs, prompts, rows

RECORDS = [{"id": "007", "Caption": "a fox 🦊"}, {"id": 8.0, "Caption": ["a", "b"], "more": {}}, {"Caption": "null"}]
LINES = "\n".join(map(json.dumps, RECORDS))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", LINES),
        ("p.ndjson", "\ufeff" + LINES.replace("\n", "\r\n \r\n") + "\n\n"),
        ("p.json", json.dumps(RECORDS)),
        ("p.JSON", "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("p.json", json.dumps(RECORDS)[:-1] + ",]"),
        ("p.json", LINES),
    ],
)
def test_objects_read_the_same_in_every_layout(file, name, content):
    assert pairs(file(name, content)) == [("007", ["a fox 🦊"]), ("8", ["a", "b"]), (None, ["null"])]


def test_a_list_may_hold_what_python_writes_though_strict_json_forbids_it(file):
    path = file("p.json", '[{"id": 18446744073709551616, "text": "a\tb", "score": NaN}, {"id": NaN, "text": "c"}]')
    assert pairs(path) == [("18446744073709551616", ["a\tb"]), (None, ["c"])]


def test_half_a_character_in_a_list_is_a_bad_record_and_is_not_replaced(file):
    assert prompts(file("p.json", json.dumps(["a \ud83e", "b"])), on_error="skip") == [None, "b"]


def test_bare_strings_are_prompts(file):
    assert prompts(file("p.json", '["a", ""]'), file("p.jsonl", '"c"\n')) == ["a", "", "c"]
    with pytest.raises(InputError, match="--column doesn't apply"):
        prompts(file("p.json", '["a"]'), column="text")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"text": null}', "the prompt is null"),
        ('{"text": NaN}', "the prompt is null"),
        ('{"id": 2}', "the record has no 'text'"),
        ('{"text": 7}', "the prompt is a number"),
        ('{"text": []}', "the list of captions is empty"),
        ('{"text": ["a", null]}', "holds null"),
        ('{"text": "a \\ud83e"}', r"\\ud83e, a lone surrogate"),
        ('{"text": "a", "id": "\\ud83e"}', "id is not valid Unicode"),
        ('{"text": "a\\u0000"}', "NUL"),
        ('{"text": "a", "id": [1]}', "the id is a list"),
        ('{"text": "cut', "not valid JSON"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
        ("7", "the record is a number"),
        ('["a"]', "the line is a list"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_or_skipped(file, line, reason):
    path = file("p.jsonl", f'{{"id": 1, "text": "a"}}\n\n{line}\n{{"text": "c"}}\n')
    with pytest.raises(InputError, match=rf"p\.jsonl, line 3: .*{reason}"):
        prompts(path)
    assert prompts(path, on_error="skip") == ["a", None, "c"]


def test_keys_that_the_first_record_lacks_are_found(file):
    found = rows(file("p.jsonl", '{"text": "a"}\n{"text": "b", "style": "c", "file_name": "b.png"}'), column_2="style")
    assert [(row["id"], row["prompts_2"]) for row in found] == [(None, None), ("b.png", ["c"])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", '[\n"a",\n"b', "line 3: not valid JSON"),
        ("p.json", '[\n"a",\n"b"', "line 3: .*cut short"),
        ("p.json", '["a",\n', "line 2: not valid JSON"),
        ("p.json", '["a"]\n["b"]', "line 2: .*after the list"),
        ("p.json", '{"prompts": ["a", "b"]}', "not a list"),
        ("p.json", "[]", "holds no prompts"),
        ("p.json", '[{"text": "a"}, {"text": 1}]', "record 2: "),
        ("p.jsonl", '["a", "b"]', r"Rename it to end in \.json"),
        ("p.jsonl", '{"title": "a"}', "--column.*'title'"),
    ],
)
def test_a_file_that_is_no_list_of_records_is_refused(file, name, content, message):
    with pytest.raises(InputError, match=message):
        prompts(file(name, content))


def test_a_python_list_holds_prompts_lists_or_dicts():
    assert [row["prompts"] for row in as_rows(read_list(["a", "", ("b", "c")], InputOptions()))] == [
        ["a"],
        [""],
        ["b", "c"],
    ]
    assert as_rows(read_list([{"id": 3, "prompt": "a"}], InputOptions()))[0]["id"] == "3"
    with pytest.raises(InputError, match="item 2: the prompt is of type bytes"):
        list(read_list(["a", b"b"], InputOptions()))


def test_one_second_prompt_serves_all_captions_and_a_list_must_match():
    items = [{"text": ["a", "b"], "g": g} for g in ("x", ["x", ""], ["x", "y", "z"], "", None, ["y", "z"])]
    found = as_rows(read_list(items, InputOptions(column_2="g", on_error="skip")))
    assert [row["prompts_2"] for row in found] == [["x", "x"], ["x", ""], None, None, None, ["y", "z"]]
    assert [bool(row["error"]) for row in found] == [False, False, True, False, False, False]
