import csv

import pytest

from hachimi_ray.errors import InputError
from tests.prompts.reading import pairs, prompts, rows, stored_pairs

CLEAN = 'id,caption,score\n007,"a fox, red",1\n8,NA,2\n9,"say ""hi""\nthere",3\n'
BODY = CLEAN.partition("\n")[2]
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": 'id;caption;score\n007;a fox, red;1,5\n8;NA;2\n9;"say ""hi""\nthere";3\n',
    "tabs": 'id\tcaption\tscore\n007\ta fox, red\t1\n8\tNA\t2\n9\t"say ""hi""\nthere"\t3\n',
    "sep line": 'sep=|\nid|caption\n007|a fox, red\n8|NA\n9|"say ""hi""\nthere"\n',
    "spaces": 'id, caption, score\n007 , "a fox, red", 1\n8, NA, 2\n9, "say ""hi""\nthere", 3\n',
    "header case": " ID , Caption ,Score\n" + BODY,
    "title": "My data set\n\n" + CLEAN,
    "title that is a usual name": "Captions\n" + CLEAN,
    "padded title": "Prompts,,\n,,\n" + CLEAN,
    "title with a comma": "Captions, May 2025\n\n" + CLEAN,
    "title and details": "Captions\nExported by,Ann\nDate,May\n\n" + CLEAN,
    "title and subtitle": "Captions\nfor the fox LoRA\n\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "group names": "Sample,Text,\n" + CLEAN,
    "empty rows": "\n\n" + CLEAN.replace("\n8", "\n\n  \n,,\n8") + ",,\n\n",
    "trailing separators": 'id,caption\n007,"a fox, red",\n8,NA,\n9,"say ""hi""\nthere",\n',
    "repeated header": CLEAN.replace("\n8", "\nid,caption,score\n8"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_like_the_clean_one(file, name):
    assert pairs(file("p.csv", SAVED[name])) == [("007", ["a fox, red"]), ("8", ["NA"]), ("9", ['say "hi"\nthere'])]


def test_a_row_is_numbered_by_its_first_line(file):
    found = rows(file("p.csv", 'Title\n\nid,text\n1,"a\nb"\n\n2,c\n'))
    assert [row["source_row"] for row in found] == [4, 7]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,caption,type\n1,a sign,text\n2,a dog,photo\n", ["a sign", "a dog"]),
        ("caption,type\ntext,id\na dog,photo\n", ["text", "a dog"]),
        (",prompt\n0,text\n1,a dog\n", ["text", "a dog"]),
        ("prompt\n1girl, text, sky\n1boy, solo, rain\n", ["1girl, text, sky", "1boy, solo, rain"]),
        ("Prompts\nprompt,type\na sign,text\n", ["a sign"]),
        ("Caption\n\ncaption,type\na sign,text\n", ["a sign"]),
        ("prompt\na dog\ntext\nnull\n007\n", ["a dog", "text", "null", "007"]),
        ('prompt\n"a, b"\nc; d, e\n"F" in red\n', ["a, b", "c; d, e", '"F" in red']),
    ],
)
def test_a_cell_that_reads_like_a_column_name_is_data(file, content, expected):
    assert prompts(file("p.csv", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id;description;type\n1;a sign;text\n2;a dog;photo\n", "--column.*'id', 'description', 'type'"),
        ("a dog\ntext\na cat\n", "row of data, add --no-header"),
        ("prompt,Text\na,b\n", "several columns.*--column.*'prompt', 'Text'"),
        ("id,caption\n", "holds no prompts"),
        ("\n \n", "holds no prompts"),
    ],
)
def test_a_table_without_one_clear_prompt_column_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        prompts(file("p.csv", content))


def test_options_choose_the_columns(file):
    path = file("p.csv", "Name,Long Text,tags,id\nx,a fox,red,1\ny,a dog,,2\n")
    found = rows(path, column="long_text", column_2="tags", id_column="name")
    assert [(r["id"], r["prompts"], r["prompts_2"]) for r in found] == [
        ("x", ["a fox"], ["red"]),
        ("y", ["a dog"], None),
    ]


@pytest.mark.parametrize("option", ["column", "column_2", "id_column"])
def test_an_unknown_column_lists_the_columns(file, option):
    with pytest.raises(InputError, match=r"no column 'nope'.*'id', 'caption', 'score'"):
        prompts(file("p.csv", CLEAN), **{option: "nope"})


@pytest.mark.parametrize("line", ["2,a fox, red", "a lone cell", '2,"never closed', '2,"F" in red'])
def test_a_broken_row_is_named_and_takes_no_other_row_with_it(file, line):
    path = file("p.csv", f'id,caption\n1,a\n{line}\n3,c\n4,"d, e"\n')
    with pytest.raises(InputError, match=r"p\.csv, line 3: "):
        prompts(path)
    assert prompts(path, on_error="skip") == ["a", None, "c", "d, e"]


def test_a_tsv_field_is_quoted_only_if_all_of_it_is(file):
    cells = ['"F" in red', '"say ""hi"""', '"open', "plain", 'a record, 12"', '"a" and "b"']
    path = file("p.tsv", "prompt\tnote\n" + "".join(f"{cell}\tx\n" for cell in cells))
    assert prompts(path) == ['"F" in red', 'say "hi"', '"open', "plain", 'a record, 12"', '"a" and "b"']


def test_a_tsv_row_may_lack_its_last_tabs(file, notices):
    assert prompts(file("p.tsv", "prompt\tnote\na\nb\tx\nc\n")) == ["a", "b", "c"]
    assert "line 2 and 1 more" in notices.text


@pytest.mark.parametrize("cell", ['"[""a, b"", ""it\'s""]"', '"[\'a, b\', ""it\'s""]"', '"[\'a, b\'\n ""it\'s""]"'])
def test_a_list_in_a_cell_is_several_captions(file, cell):
    assert pairs(file("p.csv", f"id,captions\n1,{cell}\n2,[red]\n")) == [("1", ["a, b", "it's"]), ("2", ["[red]"])]


def test_empty_cells_and_repeated_ids_are_kept(file, notices):
    assert pairs(file("p.csv", "id,text\n1,\n1,b\n,c\n")) == [("1", [""]), ("1", ["b"]), (None, ["c"])]
    assert "empty prompt (line 2)" in notices.text


def test_a_cell_may_be_as_long_as_a_prompt(file):
    path = file("p.csv", f'id,text\n1,"{"a" * 500_000}"\n2,"{"b" * 1_100_000}"\n')
    assert prompts(path, on_error="skip") == ["a" * 500_000, None]


def test_parti_keeps_its_literal_quotes(shared_data):
    path = shared_data / "prompts" / "parti.tsv"
    expected = [line.split("\t")[0] for line in path.read_text("utf-8").splitlines()[1:]]
    assert len(expected) == 1632
    assert any(prompt.startswith('"') for prompt in expected)
    assert prompts(path) == expected


def test_coco_is_unquoted_and_its_columns_are_found(shared_data):
    path = shared_data / "prompts" / "coco.tsv"
    with path.open(encoding="utf-8", newline="") as file:
        expected = [(row["id"], [row["caption"]]) for row in csv.DictReader(file, delimiter="\t")]
    assert len(expected) == 5000
    assert pairs(path) == expected


def test_spaces_after_a_closing_quote_are_no_part_of_the_cell(file):
    text = 'prompt,id\n"a, b"  ,"1" \n"say ""hi"" , then "" " ,2\n" ,two\nlines "" ," ,3\n5" , 4\n'
    expected = [("1", ["a, b"]), ("2", ['say "hi" , then " ']), ("3", [' ,two\nlines " ,']), ("4", ['5" '])]
    assert pairs(file("p.csv", text)) == expected


@pytest.mark.parametrize("column", ["video", "video_path", "Media Path", "path"])
def test_a_tables_videos_are_its_ids(folder, column):
    table = f'{column},prompt\nb.mp4,"an egret, wading" \nc.MOV,"rushes"\n'
    path = folder({"b.mp4": "", "c.MOV": "", "metadata.csv": table})
    assert stored_pairs(path) == [("b.mp4", ["an egret, wading"]), ("c.MOV", ["rushes"])]
