import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, redact


def test_a_uri_is_shown_without_credentials_or_settings():
    assert str(Location("s3://key:secret@bucket/a/?region=x") / "b") == "s3://bucket/a/b"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:secret@bucket/a?region=x", "s3://bucket/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://key:12/34@bucket/a", "s3://bucket/a"),
        ("s3://key:se?c=r#et@bucket/a", "s3://bucket/a"),
        ("s3://key:se@cret@bucket/icon@2x.png", "s3://bucket/icon@2x.png"),
        ("s3://[key:secret@bucket/a", "s3://bucket/a"),
        ("s3://bucket/my photos/part-?.csv?token=secret", "s3://bucket/my photos/part-?.csv"),
        ("s3://bucket?token=a:b@secret", "s3://bucket"),
        ("name=s3://key:secret@bucket/a", "name=s3://bucket/a"),
        ("unknown://key:secret@host/a?token=secret", "unknown://host/a"),
        ("htp://user:se/cret@host:8000", "htp://host:8000"),
        ("https://secret@host:8000/v1?secret", "https://host:8000/v1"),
        ("http://user:secret@[::1]:8000/#secret", "http://[::1]:8000/"),
    ],
)
def test_any_uri_loses_its_credentials_and_settings(given, shown):
    assert redact(given) == shown


@pytest.mark.parametrize(
    "text",
    ["a:b@c/d?e=f", "s3://bucket/a:b@2x.png", "s3://bucket/part-?/year=1/a", "http://host:80/@a", "http://[::1]/@a"],
)
def test_text_without_credentials_or_settings_stays_as_it_is(text):
    assert redact(text) == text


def test_a_secret_key_with_a_slash_reaches_the_file_system_and_is_not_shown():
    location = Location("s3://key:se/cr+et@bucket/a?region=x&endpoint_override=127.0.0.1:1")
    assert str(location) == "s3://bucket/a"
    assert location.fs.__reduce__()[1][0]["secret_key"] == "se/cr+et"


@pytest.mark.parametrize(
    "uri",
    [
        "unknown://key:SECRET@host/a?token=SECRET",
        "https://key:SECRET@host/a?SECRET",
        "s3://key:SECRET@bucket/a?token=SECRET",
        "s3://key:SECRET@my bucket/a?region=x",
        "s3://key:SECRET@[bucket/a",
        "s3://key:SECRET@bucket/\udce9",
        "gs://key:SECRET@bucket/a",
    ],
)
def test_a_uri_that_cannot_be_used_is_refused_without_its_secret(uri):
    with pytest.raises(InputError) as raised:
        Location(uri).fs  # noqa: B018
    assert "SECRET" not in str(raised.value) and uri.partition("://")[0] + "://" in str(raised.value)


def test_a_question_mark_in_a_glob_is_part_of_the_path():
    assert Location("s3://bucket/part-?.parquet").name == "part-?.parquet"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location(tmp_path / "file")
    file.write(b"old")
    with pytest.raises(TypeError):
        file.write(b"new", None)
    assert file.read() == b"old" and [path.name for path in tmp_path.iterdir()] == ["file"]
