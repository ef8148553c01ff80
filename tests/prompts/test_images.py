import pytest

from hachimi_ray.errors import InputError
from tests.prompts.reading import pairs, prompts, rows, tar_bytes, warnings


def test_each_image_takes_the_caption_beside_it(folder, notices):
    files = {"b/x.v2.PNG": "", "b/x.v2.TXT": "\ufeff a fox \r\n", "a.jpg": "", "a.caption": "a dog", "a.webp": ""}
    files |= {"c.jpg": "", "c.jpg.txt": "a cat", "README.txt": "hello", "._a.jpg": "", ".cache/z.png": ""}
    assert pairs(folder(files)) == [
        ("a.jpg", ["a dog"]),
        ("a.webp", ["a dog"]),
        ("b/x.v2.PNG", ["a fox"]),
        ("c.jpg", ["a cat"]),
    ]
    assert "no image or video (README.txt)" in notices.text


def test_txt_wins_over_caption_with_a_notice(folder, notices):
    assert prompts(folder({"a.png": "", "a.txt": "tags", "a.caption": "words"})) == ["tags"]
    assert "several caption files (a.png)" in notices.text


def test_an_image_without_a_caption_takes_kohyas_folder_name(folder):
    path = folder({"10_ohwx man/a.png": "", "10_ohwx man/b.png": "", "10_ohwx man/b.txt": "own", "2_red_car/c.png": ""})
    assert prompts(path) == ["ohwx man", "own", "red_car"]
    assert pairs(path / "2_red_car") == [("c.png", ["red_car"])]


@pytest.mark.parametrize(
    ("caption", "reason"),
    [({}, "b.txt is missing"), ({"b.txt": "x" * 1_100_000}, "limit of 1 MB")],
)
def test_an_image_without_a_usable_caption_never_becomes_the_empty_prompt(folder, caption, reason):
    path = folder({"a.png": "", "a.txt": "a", "b.png": "", **caption})
    with pytest.raises(InputError, match=rf"image b\.png: .*{reason}"):
        prompts(path)
    assert pairs(path, on_error="skip") == [("a.png", ["a"]), ("b.png", None)]


def test_a_windows_caption_is_named_and_then_read_with_its_encoding(folder):
    path = folder({"sub/dog.png": "", "sub/dog.txt": b"dog\x92s bowl"})
    with pytest.raises(InputError, match=r"sub/dog\.txt.*--encoding"):
        prompts(path)
    assert "sub/dog.txt" in rows(path, on_error="skip")[0]["error"]
    assert prompts(path, encoding="cp1252") == ["dog’s bowl"]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_caption_file_of_several_lines_stops_the_run_and_names_the_choice(folder, on_error):
    path = folder({"a.png": "", "a.txt": "\n one line \n\n"})
    assert prompts(path, on_error=on_error) == ["one line"]
    with pytest.raises(InputError, match=r"b\.txt has 2 lines.*--caption-lines whole.*join.*first.*variants"):
        prompts(folder({"b.png": "", "b.txt": "x\ny"}), on_error=on_error)


@pytest.mark.parametrize(
    ("how", "captions"),
    [
        ("whole", ["In this picture:\n\nA fox sleeps. \n  Snow falls."]),
        ("join", ["In this picture: A fox sleeps. Snow falls."]),
        ("first", ["In this picture:"]),
        ("variants", ["In this picture:", "A fox sleeps.", "Snow falls."]),
    ],
)
def test_caption_lines_says_how_to_read_several_lines(folder, file, saved, notices, how, captions):
    files = {"a.png": "", "a.txt": saved("\nIn this picture:\n\nA fox sleeps. \n  Snow falls.\n")}
    assert pairs(folder(files), caption_lines=how) == [("a.png", captions)]
    assert pairs(file("s.tar", tar_bytes(files)), caption_lines=how) == [("a", captions)]
    assert not warnings(notices)


def test_a_folder_of_images_and_videos_gives_rows_for_both(folder):
    files = {"a.png": "", "a.txt": "a fox", "b.mp4": "", "b.txt": "a heron", "c/d.MOV": "", "c/d.json": '{"text": "d"}'}
    assert pairs(folder(files)) == [("a.png", ["a fox"]), ("b.mp4", ["a heron"]), ("c/d.MOV", ["d"])]
    with pytest.raises(InputError, match=r"e\.webm: it has no caption"):
        prompts(folder({"e.webm": ""}))


def test_captioned_videos_are_not_passed_over_for_a_table_unless_it_is_their_metadata(folder):
    assert prompts(folder({"b.mp4": "", "b.txt": "a heron", "table.csv": "name,seconds\nb,3"})) == ["a heron"]
    with pytest.raises(InputError, match=r"videos with caption files, and prompts in table\.csv"):
        prompts(folder({"table.csv": "prompt\na sample"}))
    (folder({}) / "table.csv").rename(folder({}) / "metadata.csv")
    assert prompts(folder({})) == ["a sample"]


def test_videos_that_have_no_captions_at_all_are_left_out_of_a_folder_of_images(folder, notices):
    assert pairs(folder({"5_fox/a.png": "", "5_fox/clip.mp4": ""})) == [("5_fox/a.png", ["fox"])]
    assert "left out videos" in notices.text and "clip.mp4" in notices.text


def test_a_hugging_face_image_folder_is_read_through_its_metadata(folder):
    path = folder({"train/a.png": "", "train/metadata.jsonl": '{"file_name": "a.png", "text": "a fox"}\n'})
    assert pairs(path) == [("a.png", ["a fox"])]


def test_a_link_to_an_image_folder_is_followed(folder, file):
    path = folder({"a.png": "", "a.txt": "a"})
    file("elsewhere/b.txt", "b")
    (path / "linked").symlink_to(file("elsewhere/b.png").parent)
    assert pairs(path) == [("a.png", ["a"]), ("linked/b.png", ["b"])]


def test_a_link_that_loops_is_not_followed(folder):
    path = folder({"a.png": "", "a.txt": "a"})
    (path / "again").symlink_to(path)
    assert pairs(path) == [("a.png", ["a"])]


def test_a_file_name_that_is_not_utf_8_is_refused(folder):
    with pytest.raises(InputError, match="not valid UTF-8"):
        prompts(folder({"caf\udce9.png": "", "caf\udce9.txt": "a"}))


def test_a_json_file_beside_an_image_holds_its_caption_as_in_a_tar(folder, saved, notices):
    files = {"a.png": "", "a.json": saved('{\n"caption": "a red fox",\n"short": "fox"}'), "b.jpg": "", "c.png": ""}
    files |= {"b.JSON": saved('{"Text": ["one", "two"], "Short": "1"}'), "c.txt": "own", "c.json": '{"short": "o"}'}
    assert pairs(folder(files)) == [("a.png", ["a red fox"]), ("b.jpg", ["one", "two"]), ("c.png", ["own"])]
    assert not warnings(notices)
    assert prompts(folder(files), column="short") == ["fox", "1", "o"]
    assert "'short' instead of the caption files" in warnings(notices)[0] and "(c.png)" in warnings(notices)[0]


@pytest.mark.parametrize("caption", ["", ', "caption": " "'])
def test_a_json_file_without_a_caption_lists_its_keys_and_a_table_is_pointed_out(folder, notices, caption):
    with pytest.raises(InputError, match=r"a\.json has no prompt.*--column.*'title', 'width'"):
        prompts(folder({"a.png": "", "a.json": f'{{"title": "a fox", "width": 3{caption}}}', "t.csv": "text"}))
    assert "If t.csv holds the captions" in warnings(notices)[0]


def test_a_column_that_a_json_file_lacks_is_a_bad_record(folder):
    path = folder({"a.png": "", "a.txt": "own"})
    with pytest.raises(InputError, match="--column doesn't apply"):
        prompts(path, column="short")
    with pytest.raises(InputError, match=r"a\.json has no 'shrot'.*'short'"):
        prompts(folder({"a.json": '{"short": "s"}'}), column="shrot")
    with pytest.raises(InputError, match=r"b\.png: it has no JSON file for --column"):
        prompts(folder({"b.png": "", "b.txt": "own"}), column="short")


def test_json_files_replace_neither_a_kohya_folders_name_nor_a_metadata_table(folder):
    path = folder(
        {"k/5_ohwx/a.png": "", "k/5_ohwx/a.json": '{"width": 3}', "k/5_ohwx/b.png": "", "k/5_ohwx/b.json": "{"}
    )
    assert prompts(path / "k") == ["ohwx", "ohwx"]
    folder(dict.fromkeys(["k/5_ohwx/a.json", "k/5_ohwx/b.json"], '{"caption": "a post on a forum"}'))
    with pytest.raises(InputError, match=r"a\.json holds a caption.*'ohwx'.*--column caption"):
        prompts(path / "k")
    assert prompts(path / "k", column="caption") == ["a post on a forum"] * 2
    folder({"h/a.png": "", "h/a.json": '{"text": "no"}', "h/metadata.csv": "file_name,text\na.png,a fox"})
    assert prompts(path / "h") == ["a fox"]


@pytest.mark.parametrize("parent", ["plain", "10_ohwx"])
def test_onetrainers_masks_are_left_out_with_a_notice(folder, notices, parent):
    names = ["a.png", "a-masklabel.png", "a-CondLabel.PNG"]
    path = folder({f"{parent}/{name}": "" for name in names} | {f"{parent}/a.txt": "a fox"})
    assert pairs(path) == [(f"{parent}/a.png", ["a fox"])]
    assert "masks" in notices.text and "and 1 more" in notices.text


@pytest.mark.parametrize("name", ["2024_05_12", "002_scans", "30_11", "23_11_30 trip"])
def test_a_folder_named_by_a_date_or_serial_number_gives_no_caption(folder, name):
    path = folder({f"{name}/a.png": "", f"{name}/b.png": "", f"{name}/b.txt": "a fox"})
    with pytest.raises(InputError, match=rf"a\.txt is missing.*'{name}' looks like a date"):
        prompts(path)
    assert prompts(path, on_error="skip") == [None, "a fox"]
    assert prompts(folder({f"{name}/a.json": '{"caption": "a dog"}'})) == ["a dog", "a fox"]


def test_a_caption_from_a_folders_name_is_quoted(folder, notices):
    assert prompts(folder({"100_1girl/a.png": ""})) == ["1girl"]
    assert "'1girl' for 100_1girl/a.png" in notices.text and not warnings(notices)


def test_one_file_in_another_encoding_is_to_be_saved_again(folder):
    path = folder({"a.png": "", "a.txt": "crème", "b.png": "", "b.txt": b"a dog\x92s bowl"})
    with pytest.raises(InputError, match=r"save b\.txt again as UTF-8 \(--encoding applies to every file"):
        prompts(path)


@pytest.mark.parametrize("name", ["captions.txt", "meta_lat.json"])
def test_a_file_that_may_hold_a_folders_captions_is_pointed_out(folder, notices, name):
    prompts(folder({"a.png": "", "README.txt": "hello", name: "{}"}), on_error="skip")
    assert f"If {name} holds the captions, name it" in warnings(notices)[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.csv", "file_name,caption\na.png,a fox"),
        ("captions.txt", "a.png\ta fox"),
        ("meta_lat.json", '{"5_ohwx/a": {"tags": "fox"}}'),
    ],
)
def test_a_file_that_holds_the_images_captions_is_not_passed_over_for_the_folders_name(folder, name, content):
    path = folder({"5_ohwx/a.png": "", "README.txt": "A caption of a fox", "scores.csv": "image,score\na.png,5"})
    folder({"sample_prompts.txt": "a fox", "5_ohwx/metadata_cache.json": '{"a.png": {"caption": "ohwx"}}'})
    assert prompts(path) == ["ohwx"]
    with pytest.raises(InputError, match=f"{name} seems to hold their captions"):
        prompts(folder({name: content}))


def test_kohyas_separators_outside_a_config_stay_text_with_a_warning(folder, notices):
    captions = ["ohwx ||| a, b", "sky;;;cloud", "a {red|blue} hat", "a {plain} one | two"]
    path = folder({f"{n}.{kind}": text for n, text in enumerate(captions) for kind in ("png", "txt")})
    assert prompts(path, variants=3, shuffle_tags=True) == captions
    (warning,) = warnings(notices)
    assert "dataset config" in warning and "(image 0.png and 2 more)" in warning


@pytest.mark.parametrize("extension", ["cap", "tags"])
def test_a_caption_file_with_another_extension_is_not_passed_over_for_the_folders_name(folder, extension):
    path = folder({"5_ohwx/a.png": "", f"5_ohwx/a.{extension}": "a fox"})
    with pytest.raises(InputError, match=rf"a\.{extension}.*--caption-extension \.{extension}"):
        prompts(path)
    assert prompts(path, caption_extension=f".{extension}") == ["a fox"]
    assert prompts(folder({"5_ohwx/a.txt": "a dog"})) == ["a dog"]


def test_an_empty_caption_file_is_the_empty_prompt(folder, notices):
    path = folder({"a.png": "", "a.txt": "", "b.png": "", "b.txt": "an egret", "c.png": "", "c.txt": "\ufeff \r\n"})
    assert pairs(path) == [("a.png", [""]), ("b.png", ["an egret"]), ("c.png", [""])]
    assert "empty prompt (image a.png and 1 more)" in notices.text


@pytest.mark.parametrize("extension", [".caption", "caption", ".CAPTION", ".en.txt", "wd14"])
def test_the_chosen_extension_is_the_only_one_that_is_read(folder, extension):
    own = extension.lower().removeprefix(".")
    files = {"a.png": "", "a.txt": "tags", f"a.{own}": "a fox", "b.mp4": "", f"b.{own}": "a run"}
    path = folder(files | {"c.png": "", "c.txt": "tags", "c.json": '{"caption": "other"}'})
    expected = [("a.png", ["a fox"]), ("b.mp4", ["a run"]), ("c.png", None)]
    assert pairs(path, caption_extension=extension, on_error="skip") == expected
    with pytest.raises(InputError, match=rf"(?i)c\.{own} is missing"):
        prompts(path, caption_extension=extension)


@pytest.mark.parametrize(
    ("extension", "message"), [(".text", "No image in .* ends in .text"), (".json", "plain text"), ("", "plain text")]
)
def test_an_extension_that_names_no_caption_files_is_refused(folder, extension, message):
    with pytest.raises(InputError, match=message):
        prompts(folder({"5_fox/a.png": "", "5_fox/a.txt": "a", "5_fox/a.json": "{}"}), caption_extension=extension)
