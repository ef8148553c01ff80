"""`--append` keeps rows only while they are still what their sources and the tokenizer give."""

import json
import os
import shutil

import pytest

from hachimi_ray.batch.steps import read
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import list_versions, read_manifest
from tests.batch.fakes import assert_spells, captioned, numbered, other_tokenizer, swap, to_format_1, write_lines


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("old", [True, False])
def test_captions_of_one_size_and_time_that_change_places_are_noticed(run, out, tmp_path, named, old):
    folder = captioned(tmp_path / "images", {"a": "a fox", "b": "a dog"})
    run(folder)
    if old:
        to_format_1(out)
    swap(folder / "a.txt", folder / "b.txt")
    with pytest.raises(StoreError, match="images has changed"):
        run(*[folder] * named, ["a hen"], append=True)


def test_a_link_that_now_leads_to_a_file_of_the_same_size_and_time_is_noticed(run, tmp_path):
    for word in ("fox", "dog"):
        os.utime(write_lines(tmp_path / f"{word}.txt", [word]), ns=(1, 1))
    link = tmp_path / "link.txt"
    link.symlink_to("fox.txt")
    run(link)
    link.unlink()
    link.symlink_to("dog.txt")
    with pytest.raises(StoreError, match=r"link\.txt has changed"):
        run(["a hen"], append=True)


@pytest.mark.parametrize(("source", "file"), [("p.txt", "p.txt"), ("set", "set/a.txt")])
def test_an_object_replaced_within_a_second_is_noticed_though_another_one_is_named(run, s3, source, file):
    bucket = Location(s3)
    for name, content in {"set/a.png": b"pixels", "new.txt": b"a hen"}.items():
        (bucket / name).write(content)
    for _ in range(20):  # until both writes fall in one second
        (bucket / file).write(b"a fox")
        before = (bucket / file).info().mtime_ns
        run(f"{s3}/{source}")
        (bucket / file).write(b"a dog")
        if (bucket / file).info().mtime_ns == before:
            break
    for named in ([f"{s3}/{source}"], []):
        with pytest.raises(StoreError, match=f"{source} has changed"):
            run(*named, f"{s3}/new.txt", append=True)


def test_a_source_in_a_bucket_that_the_run_does_not_use_is_said_to_be_unchecked(run, s3, caplog):
    (Location(s3) / "p.txt").write(b"a fox")
    run(f"{s3}/p.txt")
    assert run(["a hen"], append=True).rows == 2
    assert f"{s3}/p.txt was not checked" in caplog.text


def test_a_touched_source_is_read_again_once_and_an_untouched_one_never(run, tmp_path, monkeypatch):
    files = [write_lines(tmp_path / f"{word}.txt", [word]) for word in ("fox", "dog")]
    run(*files)
    os.utime(files[0], ns=(1, 1))
    opened, read_source = [], read.read_source
    monkeypatch.setattr(read, "read_source", lambda *given: opened.append(given[0].name) or read_source(*given))
    run(["a hen"], append=True)
    run(["a cat"], append=True)
    assert opened == [str(files[0])]


def test_an_empty_part_that_was_only_touched_is_no_change(run, tmp_path):
    write_lines(tmp_path / "0.jsonl", ['{"text": "a fox"}'])
    empty = write_lines(tmp_path / "1.jsonl", [])
    run(f"{tmp_path}/*.jsonl")
    os.utime(empty, ns=(1, 1))
    assert run(["a hen"], append=True).rows == 2


def test_a_folder_whose_captions_moved_into_a_table_has_changed(run, tmp_path):
    folder = captioned(tmp_path / "images", {"a": "a fox"})
    run(folder)
    (folder / "a.txt").unlink()
    write_lines(folder / "metadata.jsonl", ['{"file_name": "a.png", "text": "a dog"}'])
    with pytest.raises(StoreError, match="images has changed"):
        run(folder, append=True)


def test_a_second_folder_with_the_same_names_and_captions_is_added_unless_one_was_moved(run, out, tmp_path):
    first, second = (captioned(tmp_path / name, {"a": "sks dog"}) for name in ("first", "second"))
    run(first)
    (tmp_path / "link").symlink_to(first)
    assert run(tmp_path / "link", append=True).rows == 1
    assert run(second, append=True).rows == 2
    assert run(moved := first.rename(tmp_path / "moved"), append=True).rows == 2
    assert [source.name for source in read_manifest(Location(out)).sources] == [str(moved), str(second)]


def test_a_second_folder_on_object_storage_is_added_too(run, s3):
    for name in ("first/a.png", "first/a.txt", "second/a.png", "second/a.txt"):
        (Location(s3) / name).write(b"sks dog")
    run(f"{s3}/first")
    assert run(f"{s3}/second", append=True).rows == 2


def test_a_moved_source_is_watched_under_its_new_name(run, tmp_path):
    run(write_lines(tmp_path / "a.txt", ["a fox"]))
    moved = (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    assert run(moved, append=True).rows == 1
    with pytest.raises(StoreError, match=r"b\.txt has changed"):
        run(write_lines(moved, ["a dog"]), append=True)


@pytest.mark.parametrize("old", [True, False])
def test_another_tokenizer_is_refused_even_if_the_store_holds_its_windows(run, out, tiny_model, tmp_path, old):
    other = other_tokenizer(tiny_model, tmp_path / "other")
    run(["a fox", "a dog"])
    if old:
        to_format_1(out)
    with pytest.raises(StoreError, match=r"another tokenizer.*without --append"):
        run(["a hen"], append=True, tokenizer=other, encode=pytest.fail)
    assert list_versions(Location(out)) == [1]
    run(["a hen"], append=True)
    assert_spells(out, ["a fox", "a dog", "a hen"], tiny_model)
    assert run(["a fox", "a dog", "a hen"], tokenizer=other).committed


def test_the_same_tokenizer_saved_in_another_order_is_accepted(run, out, tiny_model, tmp_path):
    run(numbered(2))
    for name in ("tokenizer", "tokenizer_2"):
        file = shutil.copytree(tiny_model / name, tmp_path / "saved" / name) / "vocab.json"
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True, indent=2))
    assert run(["a hen"], append=True, tokenizer=tmp_path / "saved").encoded == 1
    assert read_manifest(Location(out)).counts["rows"] == 3
