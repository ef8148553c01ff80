"""How a store's caption files are read over its life."""

from hachimi_ray import Store
from tests.batch.shell import prompts
from tests.prompts.reading import save


def captioned(folder, **captions):
    for name, caption in captions.items():
        save(folder / f"{name}.png", "")
        save(folder / f"{name}.txt", caption)


def test_a_caption_that_gains_a_line_stops_everything_until_told_how_to_read_it(shell, tmp_path, out):
    captioned(tmp_path / "train", a="a fox")
    shell("extract train")
    captioned(tmp_path / "train", a="a fox\r\n\r\nin the snow\r\n")
    assert "has changed" in shell("export store --format parquet", 2)
    for command in ("extract train", "extract train --on-error skip", "update STORE"):
        assert "a.txt has 2 lines" in shell(command, 2)
    assert Store(out).version == 1
    shell("update STORE --caption-lines whole")
    shell("export store --format parquet")
    assert prompts(out) == ["a fox\n\nin the snow"]


def test_a_store_that_recorded_first_keeps_reading_first_lines(shell, tmp_path, out):
    captioned(tmp_path / "train", a="a fox\ntags")
    captioned(tmp_path / "more", c="a cat")
    shell("extract train --caption-lines first")
    captioned(tmp_path / "train", b="a dog\ntags")
    shell("update STORE")
    captioned(tmp_path / "train", b="a dog\nother tags")
    shell("export store --format parquet")
    shell("extract train more --append")
    assert prompts(out) == ["a fox", "a dog", "a cat"]


def test_a_folder_of_images_and_videos_is_stored_whole_and_follows_edits_to_both(shell, tmp_path, out):
    captioned(tmp_path / "train", a="a fox")
    save(tmp_path / "train/b.mp4", "")
    save(tmp_path / "train/b.txt", "a heron")
    shell("extract train")
    assert [(item["id"], item["prompt"]) for item in Store(out)] == [("a.png", "a fox"), ("b.mp4", "a heron")]
    shell("export store --format kohya")
    assert [path.name for path in (tmp_path / "train").glob("*.npz")] == ["a_te_outputs.npz"]
    save(tmp_path / "train/b.txt", "a crane")
    shell("update STORE")
    assert prompts(out) == ["a fox", "a crane"]
