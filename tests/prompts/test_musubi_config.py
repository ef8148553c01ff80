import json
import tomllib

import pytest

from hachimi_ray import Store
from hachimi_ray.batch.update import update_store
from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.musubi import dataset_of
from hachimi_ray.prompts.sources import find_sources
from hachimi_ray.store.manifest import read_manifest
from tests.prompts.reading import pairs, prompts, warnings
from tests.stores import build_store

CONFIG = """
[general]
resolution = [320, 240]
caption_extension = ".caption"

[[datasets]]
image_directory = "stills"
cache_directory = "cache/stills"

[[datasets]]
video_directory = "clips"
target_frames = [1, 9]
"""
FILES = {
    **dict.fromkeys(["stills/a.png", "stills/b.JPG", "stills/c.png", "stills/d.gif", "stills/old/a.png"], ""),
    **dict.fromkeys(["stills/b.caption", "clips/v.mp4", "clips/still.png"], ""),
    **dict.fromkeys(["stills/a.txt", "stills/d.caption", "stills/old/a.caption", "clips/still.caption"], "unused"),
    "stills/a.caption": " An egret on a rock.\n\nThe sky is grey.\n",
    "clips/v.caption": "a marten (貂) climbs",
}
ROWS = [
    ("stills/a.png", ["An egret on a rock.\n\nThe sky is grey."]),
    ("stills/b.JPG", [""]),
    ("clips/v.mp4", ["a marten (貂) climbs"]),
]


@pytest.fixture
def config(folder):
    return lambda text=CONFIG, files=FILES: folder(files | {"dataset.toml": text}) / "dataset.toml"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_the_rows_are_the_files_and_whole_captions_that_musubi_tuner_reads(config, saved, notices):
    assert pairs(config(saved(CONFIG), {name: saved(text) for name, text in FILES.items()})) == ROWS
    assert "(stills/c.png and 1 more)" in notices.text and not warnings(notices)


def test_the_config_may_be_json_or_be_named_by_a_training_config(config, folder):
    files = {"d.json": json.dumps(tomllib.loads(CONFIG)), "train.toml": 'dataset_config = "d.json"\ndit = "a"'}
    path = folder(FILES | files)
    assert pairs(path / "d.json") == pairs(path / "train.toml") == ROWS


def test_every_row_leads_back_to_its_dataset_and_a_jsonl_caption_is_not_stripped(config):
    sources = {"image_jsonl_file": "i.jsonl", "video_jsonl_file": "v.jsonl", "image_directory": "clips"}
    more = "".join(f'[[datasets]]\n{key} = "{path}"\ncache_directory = "{key}"\n' for key, path in sources.items())
    images = [{"image_path": "x/e.png", "caption": " a\n"}, {"image_path_0": "stills/a.png", "caption": "b"}]
    files = {"i.jsonl": lines(*images), "v.jsonl": lines({"video_path": "frames", "caption": ""})}
    path = config(CONFIG + more, FILES | files)
    found = pairs(path)
    assert found[3:] == [
        ("x/e.png", [" a\n"]),
        ("stills/a.png#3", ["b"]),
        ("frames#4", [""]),
        ("clips/still.png", ["unused"]),
    ]
    (source,) = find_sources([path], InputOptions())
    caches = [dataset_of(source.subsets, id, source.config.base_dir)["cache_directory"] for id, _ in found]
    expected = [*["cache/stills"] * 2, "clips", *["image_jsonl_file"] * 2, "video_jsonl_file", "image_directory"]
    assert caches == [str(path.parent / name) for name in expected]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('caption_extension = ".caption"', "", "dataset 1 has no caption_extension"),
        ('".caption"', '"caption"', "caption_extension 'caption', so musubi-tuner finds no captions"),
        ('".caption"', '".txt"', r"clips/v\.mp4: it has no \.txt file"),
        ('"stills"', '"none"', "there is no folder .*none.*--base-dir"),
        ("cache/stills", "./clips/", "datasets 1 and 2 both keep their caches in clips"),
        ("cache_directory", "cache_directroy", "Did you mean cache_directory"),
        ('video_directory = "clips"', "", "dataset 2 needs exactly one of"),
        ("resolution = [320, 240]", 'cache_directory = "c"', r"cache_directory in \[general\] has no effect"),
        ('video_directory = "clips"', 'video_jsonl_file = "v.jsonl"', "line 1 of v.jsonl, it has no caption"),
        ('image_directory = "stills"', 'image_jsonl_file = "v.jsonl"', "line 1 of v.jsonl, it has no image_path"),
        ('image_directory = "stills"', 'image_jsonl_file = "list.jsonl"', "a JSON list, .* each object on a line"),
    ],
)
def test_a_faulty_config_is_refused_with_its_cause(config, old, new, message):
    files = {"v.jsonl": lines({"video_path": "v.mp4"}), "list.jsonl": lines([{"image_path": "a.png", "caption": "a"}])}
    with pytest.raises(InputError, match=message):
        prompts(config(CONFIG.replace(old, new), FILES | files))


@pytest.mark.parametrize(
    ("more", "has_control"), [({}, False), ({"control_path": "c.png"}, True), ({"control_path_0": "c.png"}, True)]
)
def test_a_jsonl_file_may_name_the_control_images(config, more, has_control):
    record = {"image_path": "a.png", "caption": 'a sign reads "control_path": up'} | more
    path = config(
        CONFIG.replace('image_directory = "stills"', 'image_jsonl_file = "i.jsonl"'), {"i.jsonl": lines(record)}
    )
    (source,) = find_sources([path], InputOptions())
    assert [dataset.has_control for dataset in source.config.subsets] == [has_control, False]


@pytest.mark.parametrize(
    "options", [{"prefix": "a"}, {"caption_lines": "join"}, {"caption_extension": ".txt"}, {"variants": 2}]
)
def test_an_option_that_would_change_musubi_tuners_captions_is_refused(config, options):
    with pytest.raises(InputError, match="doesn't apply"):
        prompts(config(), **options)


def test_an_update_follows_the_config_and_its_captions_from_any_folder(config, tiny_model, tmp_path, monkeypatch):
    path, store = config(), tmp_path / "store"
    build_store(path, out=store, model=tiny_model)
    assert Store(store).image_path(2) == str(path.parent / "clips/v.mp4")
    monkeypatch.chdir(tmp_path)
    assert not update_store(store, {}).committed
    (path.parent / "stills/c.caption").write_text("a new one")
    path.write_text(CONFIG.replace("cache/stills", "elsewhere"))
    update_store(store, {}, in_process=True)
    assert Store(store)[2]["prompt"] == "a new one"
    assert read_manifest(Location(store)).sources[0].subsets[0]["cache_directory"] == str(path.parent / "elsewhere")
