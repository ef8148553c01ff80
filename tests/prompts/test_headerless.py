"""Tables that have no header, or that are named like text files."""

import pytest

from hachimi_ray.errors import InputError
from tests.prompts.reading import pairs, prompts, stored_pairs, warnings

LINKS = 'a fox, asleep\thttps://example.com/a.jpg\n"big" dog , wet\thttps://example.com/b.jpg\n'
LISTED = 'Image,Caption\na.jpg,A fox .\na.jpg,"A red fox , asleep ."\nb.jpg,A dog .\n'


@pytest.mark.parametrize("name", ["p.tsv", "p.TXT", "p.csv"])
def test_no_header_keeps_the_first_row_and_names_columns_by_position(file, saved, name):
    assert pairs(file(name, saved(LINKS)), no_header=True, column="1", id_column=2) == [
        ("https://example.com/a.jpg", ["a fox, asleep"]),
        ("https://example.com/b.jpg", ['"big" dog , wet']),
    ]


@pytest.mark.parametrize("options", [{}, {"column": "a fox, asleep"}, {"column": "1"}])
def test_a_row_of_data_is_never_taken_for_the_header(file, options):
    with pytest.raises(InputError, match=r"no header row\. Add --no-header.*1: 'a fox, asleep', 2: 'https"):
        prompts(file("p.tsv", LINKS), **options)


@pytest.mark.parametrize("column", [None, "0", "3", "caption"])
def test_a_position_that_is_missing_or_out_of_range_shows_the_first_row(file, column):
    with pytest.raises(InputError, match=r"take a position.*1: 'a fox, asleep', 2:"):
        prompts(file("p.tsv", LINKS), no_header=True, column=column)


@pytest.mark.parametrize(
    "content",
    [
        'a.jpg,"fox, red"\nb.jpg,"dog, wet"\n',
        "a.jpg;fox, red\nb.jpg;dog, wet\n",
        "a.jpg| fox, red\n\nb.jpg| dog, wet",
        "1;fox, red\n2;dog, wet\n",
        "sep=;\n1;fox, red\n2;dog, wet\n",
    ],
)
def test_the_separator_is_found_without_a_header(file, content):
    assert prompts(file("p.csv", content), no_header=True, column="2") == ["fox, red", "dog, wet"]


def test_a_title_above_a_headerless_table_is_a_bad_record(file):
    with pytest.raises(InputError, match="line 1: the row has 1 cell and the others 2"):
        prompts(file("p.tsv", f"My captions\n{LINKS}"), no_header=True, column="1")


def test_a_headerless_row_that_looks_like_the_positions_is_data(file):
    assert prompts(file("p.csv", "1,2\n3,4\n"), no_header=True, column="2") == ["2", "4"]


def test_a_single_headerless_column_needs_no_position(file):
    assert prompts(file("p.csv", 'a fox\n"a dog, wet"\ntext\n'), no_header=True) == ["a fox", "a dog, wet", "text"]
    assert prompts(file("p.tsv", "fox, red\ndog, wet\n"), no_header=True) == ["fox, red", "dog, wet"]


def test_a_table_named_txt_is_read_with_column_and_refused_without(file, saved):
    path = file("captions.txt", saved(LISTED))
    expected = [("a.jpg", ["A fox ."]), ("a.jpg", ["A red fox , asleep ."]), ("b.jpg", ["A dog ."])]
    assert stored_pairs(path, column="caption") == expected
    with pytest.raises(InputError, match=r"table with the header .*\. Add --column Caption"):
        prompts(path)
    assert prompts(path, no_header=True) == LISTED.splitlines()


def test_a_table_named_txt_in_another_encoding_is_refused_for_that(file):
    with pytest.raises(InputError, match=r"line 2: .*save the file again as UTF-8"):
        prompts(file("captions.txt", b"image,caption\na.jpg,caf\xe9\n"), column="caption")


def test_a_headerless_table_named_txt_is_refused_with_advice_that_works(file, saved):
    path = file("tokens.txt", saved("a.jpg#0\tA fox .\na.jpg#1\tA fox , asleep .\n"))
    with pytest.raises(InputError, match=r"without a header\. Add --no-header, and --column.*2: 'A fox \.'"):
        prompts(path)
    assert prompts(path, no_header=True, column="2") == ["A fox .", "A fox , asleep ."]


@pytest.mark.parametrize(
    "content",
    [
        "photo, text, sign\na fox, red, snow\na dog, wet",
        "IMG_0001.jpg, a fox\nIMG_0002.jpg, a dog",
        "https://example.com/a.png a fox | ink",
        "text\na fox\tred",
        "text, photo, sign\n1, red",
        "sign, text\na fox, red",
        "a fox,red\na dog,wet",
    ],
)
def test_prompts_that_resemble_a_table_are_still_read_as_lines(file, notices, content):
    assert prompts(file("p.txt", content)) == content.split("\n") and not warnings(notices)


@pytest.mark.parametrize(
    "content",
    [
        "photo, text, sign\na fox, red, snow",
        "id, prompt\nx1, a fox, red\nx2, a dog",
        "https://example.com/a.png | a fox\nhttps://example.com/b.png | a dog",
        "a.jpg,A fox\nb.jpg,A dog, wet",
        "a.jpg,A dog, running\nb.jpg,A cat",
        "1\tA fox\n2\tA dog",
        "prompt,category\na fox,animal",
    ],
)
def test_a_text_file_that_is_probably_a_table_is_read_as_lines_only_on_request(file, content):
    with pytest.raises(InputError, match=r"a table with.*add only --no-header"):
        prompts(file("p.txt", content))
    assert prompts(file("p.txt", content), no_header=True) == content.split("\n")


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("image_name| comment_number| comment\na.jpg| 0| A fox\na.jpg| 1| A dog, wet", "comment"),
        ('image_name,comment_number,comment\na.jpg,0,A fox\na.jpg,1,"A dog, wet"', "comment"),
        ("Prompt\tCategory\nA fox\tanimal\nA dog, wet\tanimal", "Prompt"),
        ('caption,url\nA fox,https://example.com/a\n"A dog, wet",https://example.com/b', "caption"),
        ("id;text\n1;A fox\n2;A dog, wet", "text"),
    ],
)
def test_a_table_named_txt_is_refused_whatever_its_columns_are_called(file, content, column):
    with pytest.raises(InputError, match=r"a table with the header .* Add --column"):
        prompts(file("p.txt", content))
    assert prompts(file("p.txt", content), column=column) == ["A fox", "A dog, wet"]


def test_a_column_for_another_input_does_not_turn_tags_into_a_table(file):
    tags = ["sign, text, night", "a fox", "a dog, wet"]
    assert prompts(file("p.txt", "\n".join(tags)), file("p.csv", "text\na cat"), column="text") == [*tags, "a cat"]


def test_a_header_may_name_a_column_like_an_image(file):
    assert prompts(file("p.csv", "caption,mask.png\na fox,yes"), column="caption") == ["a fox"]


@pytest.mark.parametrize(("content", "message"), [(LINKS, "holds web addresses"), (LISTED, "Leave out --no-header")])
def test_a_position_that_gives_addresses_or_a_header_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        prompts(file("p.tsv", content), no_header=True, column="2")


@pytest.mark.parametrize("first", ["text", "a poster of logo.png"])
def test_one_prompt_may_look_like_a_header_or_an_image(file, first):
    path = file("p.tsv", f"{first}\thttps://example.com/a\na fox\thttps://example.com/b")
    assert prompts(path, no_header=True, column="1") == [first, "a fox"]


@pytest.mark.parametrize(
    ("text", "column", "as_csv"),
    [("1girl,solo,red\n1boy,hat,blue\n", "1", "1girl"), ("a.jpg,A dog, running\nb.jpg,A cat, sitting\n", "2", "A dog")],
)
def test_a_text_file_is_not_split_at_commas_that_may_belong_to_its_captions(file, text, column, as_csv):
    with pytest.raises(InputError, match=r"commas.*rename it to end in \.csv"):
        prompts(file("p.txt", text), no_header=True, column=column)
    assert prompts(file("p.csv", text), no_header=True, column=column)[0] == as_csv


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('a.jpg,"A dog",wet', {"column": "2"}),
        ("A dog,0.9", {"column": "1"}),
        ("A dog,a.jpg", {"column": "1"}),
        ("A dog,first", {"column": "1", "id_column": "2"}),
    ],
)
def test_a_text_file_is_split_at_commas_where_the_caption_clearly_ends(file, text, options):
    assert prompts(file("p.txt", text), no_header=True, **options) == ["A dog"]


@pytest.mark.parametrize("above", ["```csv\n", "My report,\n,\n", "# Exported in May\n# by Ann\n", "sep=,\n"])
def test_a_table_named_txt_is_refused_below_a_title_too(file, above):
    path = file("p.txt", above + LISTED + "```" * above.startswith("`"))
    with pytest.raises(InputError, match="Add --column Caption"):
        prompts(path)
    assert prompts(path, column="Caption") == ["A fox .", "A red fox , asleep .", "A dog ."]


def test_a_title_with_as_many_cells_as_a_headerless_table_is_no_empty_prompt(file):
    assert prompts(file("p.tsv", "a.jpg\t\nb.jpg\ta fox"), no_header=True, column="2") == ["", "a fox"]
    with pytest.raises(InputError, match="starts with a title"):
        prompts(file("p.tsv", "My report\t\n\t\nb.jpg\ta fox"), no_header=True, column="2")


@pytest.mark.parametrize("first", ["My report\t", "description\tlink"])
def test_a_title_or_header_above_rows_of_addresses_is_no_prompt(file, first):
    with pytest.raises(InputError, match="starts with a title or a header"):
        prompts(file("p.tsv", f"{first}\n{LINKS}"), no_header=True, column="1")


def test_a_separator_inside_quotes_is_not_taken_for_the_tables(file):
    path = file("p.csv", '1,"fox, red; ink"\n2,"dog, wet; oil"\n')
    assert prompts(path, no_header=True, column="2") == ["fox, red; ink", "dog, wet; oil"]


def test_a_table_that_two_separators_split_equally_well_is_refused_with_advice_that_works(file):
    text = "a fox;1,5\na dog;2,5\n"
    with pytest.raises(InputError, match=r"',' or ';'.*sep=;"):
        prompts(file("p.csv", text), no_header=True, column="1")
    assert prompts(file("p.csv", f"sep=;\n{text}"), no_header=True, column="1") == ["a fox", "a dog"]


@pytest.mark.parametrize("separator", [",", "|"])
def test_the_names_of_videos_are_never_encoded_as_a_part_of_the_prompts(file, separator):
    path = file("clips.txt", "a.mp4,an egret lands\nb.MOV,rushes sway\n".replace(",", separator))
    with pytest.raises(InputError, match="a table without a header"):
        prompts(path)
    with pytest.raises(InputError, match="names of images or videos"):
        prompts(path, no_header=True, column="1")
    assert prompts(path, no_header=True, column="2") == ["an egret lands", "rushes sway"]
