import pytest

from hachimi_ray.errors import InputError
from tests.prompts.reading import pairs, prompts, rows


@pytest.fixture
def folder(file, tmp_path):
    def make(files):
        for name, content in files.items():
            file(f"set [v2]/{name}", content)
        return tmp_path / "set [v2]"

    return make


def test_each_image_takes_the_caption_beside_it(folder, notices):
    files = {"b/x.v2.PNG": "", "b/x.v2.TXT": "\ufeff a fox \r\n", "a.jpg": "", "a.caption": "a dog", "a.webp": ""}
    files |= {"c.jpg": "", "c.jpg.txt": "a cat", "README.txt": "hello", "._a.jpg": "", ".cache/z.png": ""}
    assert pairs(folder(files)) == [
        ("a.jpg", ["a dog"]),
        ("a.webp", ["a dog"]),
        ("b/x.v2.PNG", ["a fox"]),
        ("c.jpg", ["a cat"]),
    ]
    assert "no image (README.txt)" in notices.text


def test_txt_wins_over_caption_with_a_notice(folder, notices):
    assert prompts(folder({"a.png": "", "a.txt": "tags", "a.caption": "words"})) == ["tags"]
    assert "several caption files (a.png)" in notices.text


def test_an_image_without_a_caption_takes_kohyas_folder_name(folder):
    path = folder({"10_ohwx man/a.png": "", "10_ohwx man/b.png": "", "10_ohwx man/b.txt": "own", "2_red_car/c.png": ""})
    assert prompts(path) == ["ohwx man", "own", "red_car"]
    assert pairs(path / "2_red_car") == [("c.png", ["red_car"])]


@pytest.mark.parametrize(
    ("caption", "reason"),
    [({}, "b.txt is missing"), ({"b.txt": " \n"}, "b.txt is empty"), ({"b.txt": "x" * 1_100_000}, "limit of 1 MB")],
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


def test_the_first_line_is_used_with_one_notice_unless_lines_are_variants(folder, notices):
    path = folder({"a.png": "", "a.txt": "one\r\n\r\ntwo\rthree\n", "b.png": "", "b.txt": "x\ny"})
    assert [captions for _, captions in pairs(path)] == [["one"], ["x"]]
    assert len(notices.records) == 1
    assert "--caption-lines variants" in notices.text
    assert [captions for _, captions in pairs(path, caption_lines="variants")] == [["one", "two", "three"], ["x", "y"]]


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
