import pytest

from hachimi_ray.location import Location


def test_a_uri_is_shown_without_credentials_or_settings():
    assert str(Location("s3://key:secret@bucket/a/?region=x") / "b") == "s3://bucket/a/b"


def test_a_question_mark_in_a_glob_is_part_of_the_path():
    assert Location("s3://bucket/part-?.parquet").name == "part-?.parquet"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location(tmp_path / "file")
    file.write(b"old")
    with pytest.raises(TypeError):
        file.write(b"new", None)
    assert file.read() == b"old" and [path.name for path in tmp_path.iterdir()] == ["file"]
