import json
import re
import shutil
import tomllib

import pytest

from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.exports.caption_check import check_captions
from hachimi_ray.exports.view import StoreView
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.prompts.reading import pairs, prompts, warnings
from tests.stores import build_store
from tests.tools import tool

CONFIG = """
[general]
caption_extension = "txt"
caption_prefix = "ohwx,"
keep_tokens = 1

[[datasets]]
resolution = 64
caption_suffix = "in ink"
  [[datasets.subsets]]
  image_dir = "foxes"
  shuffle_caption = true
  keep_tokens = 2
  [[datasets.subsets]]
  image_dir = "./dogs/"
  class_tokens = "a dog"
  caption_prefix = ""

[[datasets]]
resolution = 64
  [[datasets.subsets]]
  image_dir = "cats"
  metadata_file = "cats/meta.json"
"""
FILES = {
    **dict.fromkeys(["foxes/a.png", "foxes/deeper/z.png", "dogs/a.png", "dogs/b.JPG", "cats/a.png"], ""),
    "foxes/a.txt": " fox, red, snow, asleep\nsecond line\n",
    "dogs/b.txt": "a pug",
    "cats/meta.json": '{\n"a.png": {"caption": "a cat", "tags": "grey, indoors"}\n}',
}
FIRST = [
    ("foxes/a.png", "ohwx, fox, red, snow, asleep in ink"),
    ("dogs/a.png", "a dog in ink"),
    ("dogs/b.JPG", "a pug in ink"),
    ("cats/a.png", "ohwx, a cat,grey, indoors"),
]


@pytest.fixture
def config(folder):
    return lambda text=CONFIG, files=FILES: folder(files | {"dataset.toml": text}) / "dataset.toml"


@pytest.fixture
def subset(config):
    """A config of one subset with these settings, whose one image has this caption."""

    def make(settings, caption="fox", files=None):
        text = f'[[datasets]]\n[[datasets.subsets]]\nimage_dir = "d"\ncaption_extension = ".txt"\n{settings}'
        return config(text, {"d/a.png": "", "d/a.txt": caption} if files is None else files)

    return make


def firsts(path, **options):
    return [(id, captions and captions[0]) for id, captions in pairs(path, **options)]


def test_each_subset_inherits_what_it_does_not_set(config, saved, notices):
    path = config(saved(CONFIG), {name: text and saved(text) for name, text in FILES.items()})
    found = pairs(path)
    assert [(id, captions[0]) for id, captions in found] == FIRST and not warnings(notices)
    assert [len(captions) for _, captions in found] == [8, 1, 1, 1]
    shuffled = [text.split(", ") for text in found[0][1]]
    assert all(tags[:2] == ["ohwx", "fox"] and sorted(tags) == sorted(shuffled[0]) for tags in shuffled)
    assert len(set(found[0][1])) > 2


def test_a_config_may_be_json_or_have_other_letter_case(config, file):
    path = config(
        CONFIG.replace("caption_prefix", "Caption_Prefix"),
        {name.replace(".txt", ".TXT"): text for name, text in FILES.items()},
    )
    assert firsts(path) == firsts(file(path.with_suffix(".JSON"), json.dumps(tomllib.loads(CONFIG)))) == FIRST


def test_variants_and_seed_choose_the_variants(config, notices):
    eight = pairs(config())[0][1]
    assert pairs(config(), variants=3)[0][1] == eight[:3] and pairs(config(), seed=1)[0][1] != eight
    assert pairs(config(), variants=1)[0][1] == eight[:1] and "shuffle_caption" in warnings(notices)[0]


def test_the_separators_and_wildcards_have_kohyas_meaning(subset, notices):
    settings = 'shuffle_caption = true\nenable_wildcard = true\nkeep_tokens_separator = "|||"\n'
    path = subset(settings + 'secondary_separator = ";;;"', "ohwx, fox ||| sky;;;cloud, {red|blue} {{hat}} ||| hd")
    middles = ["sky,cloud, red {hat}", "sky,cloud, blue {hat}", "red {hat}, sky,cloud", "blue {hat}, sky,cloud"]
    assert set(pairs(path, variants=40)[0][1]) == {f"ohwx, fox, {middle}, hd" for middle in middles}
    assert not warnings(notices)


def test_wildcards_choose_among_lines_and_tag_dropout_keeps_the_order(subset):
    assert sorted(pairs(subset("enable_wildcard = true", "a\n\n b\n"))[0][1]) == ["a"] * 4 + ["b"] * 4
    path = subset('caption_tag_dropout_rate = 0.5\nkeep_tokens = 1\ncaption_separator = "."', "a. b. c")
    assert set(pairs(path, variants=40)[0][1]) == {"a", "a, b", "a, c", "a, b, c"}


@pytest.mark.parametrize(("caption", "needed"), [("\n".join("abcdefghi"), 9), ("{a|b|c|d|e} {{x|y}}\nf", 10)])
def test_wildcard_choices_all_get_a_variant_unless_their_number_is_given(subset, notices, caption, needed):
    path = subset("enable_wildcard = true", caption)
    covered = set(pairs(path, variants=needed)[0][1])
    assert covered == set(pairs(path, variants=99)[0][1]) and "--variants" not in str(warnings(notices))
    assert pairs(path) == pairs(path, variants=needed) and "--variants" not in str(warnings(notices))
    assert len(pairs(path, variants=8)[0][1]) == 8 and "Leave out --variants" in str(warnings(notices))


def test_an_image_in_two_datasets_has_distinct_ids_and_subsets_that_kohya_ignores_are_left_out(config):
    dogs = '[[datasets.subsets]]\nimage_dir = "dogs"\nclass_tokens = "again"\n'
    ignored = dogs + '[[datasets.subsets]]\nimage_dir = "foxes"\nnum_repeats = 0\n'
    assert firsts(config(f"{CONFIG}[[datasets]]\n{dogs}{ignored}")) == [
        *FIRST,
        ("dogs/a.png#4", "ohwx, again"),
        ("dogs/b.JPG#4", "ohwx, a pug"),
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "caption_dropout_rate = 0.1",
        "caption_dropout_every_n_epochs = 3",
        "token_warmup_step = 100",
        "cache_info = true",
        'protected_tags_file = "tags.txt"',
    ],
)
def test_a_setting_that_is_not_applied_is_named(subset, notices, setting):
    assert prompts(subset(setting)) == ["fox"]
    (warning,) = warnings(notices)
    assert setting.split()[0] in warning and "subset 1" in warning


def test_caption_files_with_another_extension_are_never_passed_over_in_silence(subset, notices):
    files = {"d/a.png": "", "d/a.caption": "a fox"}
    with pytest.raises(InputError, match=r"d/a\.png: .*set it to '\.caption' in the config"):
        prompts(subset("", files=files))
    assert prompts(subset('class_tokens = "ohwx"', files=files)) == ["ohwx"] and "'.caption'" in warnings(notices)[0]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("name", ["a.txt", "a.TXT", "a.tags"])
def test_a_config_without_caption_extension_stops_at_caption_files_that_it_would_pass_over(config, name, on_error):
    text = '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "d"\nclass_tokens = "ohwx"\n'
    assert prompts(config(text, {"d/a.png": "", "d/notes.txt": "hello"})) == ["ohwx"]
    with pytest.raises(InputError, match="subset 1 has no caption_extension") as raised:
        prompts(config(text, {f"d/{name}": "a fox"}), on_error=on_error)
    for_files, for_tokens = re.findall(r'caption_extension = "\S+"', str(raised.value))
    assert prompts(config(text + for_files, {})) == ["a fox"] and prompts(config(text + for_tokens, {})) == ["ohwx"]


def test_without_class_tokens_the_only_advice_is_to_read_the_caption_files(config):
    text = '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "d"\n'
    with pytest.raises(InputError, match="subset 1 has no caption_extension") as raised:
        prompts(config(text, {"d/a.png": "", "d/a.txt": "a fox"}))
    (advice,) = re.findall(r'caption_extension = "\S+"', str(raised.value))
    assert prompts(config(text + advice, {})) == ["a fox"]


def test_a_dated_folder_keeps_its_caption_under_a_config(config):
    text = '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "2024_05_12"\nclass_tokens = "05_12"\n'
    assert prompts(config(text, {"2024_05_12/a.png": ""})) == ["05_12"]


def test_an_image_without_a_caption_gets_kohyas_empty_one_with_a_warning(subset, notices):
    assert prompts(subset('caption_prefix = "ohwx"', files={"d/a.png": ""})) == ["ohwx "]
    assert "empty caption (d/a.png)" in warnings(notices)[0]


def test_only_a_caption_file_without_any_bytes_is_refused_as_empty(subset):
    assert prompts(subset("", "\ufeff")) == prompts(subset("", "\n")) == [""]
    with pytest.raises(InputError, match=r"a\.txt is empty, which kohya refuses"):
        prompts(subset("", ""))


def test_the_last_entry_of_an_image_in_a_metadata_file_replaces_the_earlier_ones(subset, notices):
    entries = [("a.png", "old"), (None, "x"), ("b.png", "a dog"), (None, "y"), ("a.png", "new")]
    lines = "".join(json.dumps({"image_path": path, "caption": caption}) + "\n" for path, caption in entries)
    found = firsts(subset('metadata_file = "m.jsonl"', files={"m.jsonl": lines}), on_error="skip")
    assert found == [("m.jsonl", None), ("d/b.png", "a dog"), ("m.jsonl", None), ("d/a.png", "new")]
    assert "later entry for the same image (d/a.png)" in notices.text


def test_relative_paths_start_where_kohyas_would(config, tmp_path, monkeypatch):
    path = config()
    (shutil.copytree(path.parent, tmp_path / "copy") / "dogs/b.txt").write_text("a collie")
    assert prompts(path, base_dir=tmp_path / "copy")[2] == "a collie in ink"
    monkeypatch.chdir(tmp_path / "copy")
    assert prompts(path)[2] == "a collie in ink"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"foxes"', '"wolves"', "subset 1 has this image_dir, but there is no folder .*wolves.*--base-dir"),
        ("cats/meta.json", "none.json", "subset 3 has this metadata_file, but there is no file"),
        ('image_dir = "cats"', "", "entry 1 of meta.json, the path is relative, so subset 3 needs an image_dir"),
        ('image_dir = "foxes"', "", "subset 1 has no image_dir"),
        ("keep_tokens = 2", 'keep_tokens = "2"', "keep_tokens in subset 1 takes a whole number"),
        ("keep_tokens = 2", 'caption_separator = ""', "caption_separator in subset 1 is empty"),
        ("shuffle_caption", "shuffle_captions", "'shuffle_captions' in subset 1.*Did you mean shuffle_caption"),
        ("[general]", "", r"caption_extension in the top level has no effect.*\[general\]"),
        ('"foxes"', '"C:\\Users"', "not valid TOML.*line 11.*single quotes"),
        (CONFIG, "[datasets]\nresolution = 64", "double brackets"),
        (CONFIG, '[data]\ndataset_config = "d.toml"', "dataset_config .*d.toml, which does not exist"),
        (CONFIG, "[project]", r"has no \[\[datasets\]\]"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_config_is_refused_with_its_cause(config, old, new, message):
    with pytest.raises(InputError, match=message):
        prompts(config(CONFIG.replace(old, new)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "a"}, "Set caption_prefix"),
        ({"variants": 2, "shuffle_tags": True}, "Set shuffle_caption"),
        ({"caption_lines": "join"}, "doesn't apply"),
    ],
)
def test_an_option_that_the_config_decides_is_refused(config, options, message):
    with pytest.raises(InputError, match=message):
        prompts(config(), **options)


def test_a_config_is_read_from_object_storage(s3):
    for name, content in (FILES | {"dataset.toml": CONFIG}).items():
        (Location(s3) / name).write(content.encode())
    assert firsts(f"{s3}/dataset.toml") == FIRST


def test_the_store_has_kohyas_dialect_and_notices_every_edit_from_any_folder(config, tiny_model, tmp_path, monkeypatch):
    text = CONFIG.replace('class_tokens = "a dog"', 'class_tokens = "a {dog|pup}"\nenable_wildcard = true')
    images, store = config(text).parent, tmp_path / "store"
    path = (images / "dataset.toml").rename(tmp_path / "dataset.toml")
    monkeypatch.chdir(images)
    build_store(path, out=store, model=tiny_model)
    assert not build_store(path, out=store, model=tiny_model).committed
    manifest = read_manifest(Location(store))
    (source,) = manifest.sources
    assert manifest.dialect == "kohya" and source.image_path("dogs/a.png#4") == str(images / "dogs/a.png")
    assert [(each["image_dir"], each["keep_tokens"]) for each in source.subsets] == [
        (str(images / name), kept) for name, kept in {"foxes": 2, "dogs": 1, "cats": 1}.items()
    ]

    monkeypatch.chdir(tmp_path)
    stored = StoreView(Location(store))
    edits = [(path, "pup", "hound"), (path, "keep_tokens = 2", "keep_tokens = 3")]
    for file, old, new in [*edits, (images / "dogs/b.txt", "pug", "pig"), (images / "cats/meta.json", "grey", "gray")]:
        before = file.read_text()
        file.write_text(before.replace(old, new))
        with pytest.raises(StoreError, match="has changed"):
            build_store(["more"], out=store, model=tiny_model, dialect="kohya", append=True)
        with pytest.raises(InputError, match="has changed"):
            check_captions(stored, stored.reachable_sources)
        file.write_text(before)
    assert check_captions(stored, stored.reachable_sources) == [0]
    assert build_store(["more"], out=store, model=tiny_model, dialect="kohya", append=True).rows == 5


_KOHYAS_CAPTIONS = """
import argparse, json, sys
from library import config_util, strategy_base, strategy_sd, train_util

parser = argparse.ArgumentParser()
train_util.add_dataset_arguments(parser, True, True, True)
strategy_base.LatentsCachingStrategy.set_strategy(strategy_sd.SdSdxlLatentsCachingStrategy(False, False, 1, False))
train_util.BaseDataset.make_buckets = lambda self: setattr(self, "_length", 1)  # it would open the images
generator = config_util.BlueprintGenerator(config_util.ConfigSanitizer(True, True, True, True))
train_util.add_training_arguments(parser, True)
for name in ("dataset", "train"):
    sys.argv[1:] = ["--config_file", "train.toml"] * (name == "train")
    args = train_util.read_config_from_file(parser.parse_args(), parser)
    train_util.prepare_dataset_args(args, True)
    subsets = config_util.generate_dreambooth_subsets_config_by_subdirs(args.train_data_dir, args.reg_data_dir)
    config = {"datasets": [{"subsets": subsets}]} if subsets else config_util.load_user_config("dataset.toml")
    group = config_util.generate_dataset_group_by_blueprint(generator.generate(config, args).dataset_group)[0]
    found = []
    for dataset in group.datasets:
        for key, info in dataset.image_data.items():
            draws = {dataset.process_caption(dataset.image_to_subset[key], info.caption) for _ in range(5000)}
            found.append([info.absolute_path, sorted(draws)])
    json.dump(found, open(f"{name}.json", "w"))
"""


@pytest.mark.slow
def test_the_variants_are_the_captions_that_sd_scripts_draws(config):
    kohya = tool("kohya")
    captions = [
        "a, b ||| c;;;d, {e|f|} ||| g",
        " a,, b ,c\r\n\r\n{{d}}, {x|y {z}\r\n",
        "\nlate",
        "a ||| b, c",
        "a. b, c. d",
    ]
    files = {f"d/{n}.png": "" for n in (*range(len(captions)), "none", "0_1_2_3_4")}
    files |= {f"d/{n}.tags": text for n, text in enumerate(captions)}
    entries = [{"caption": text, "tags": "t\nu"} for text in captions[2:]] + [
        {"tags": "t"},
        {"caption": "c", "tags": ""},
    ]
    files["m.json"] = json.dumps({f"{n}.png": entry for n, entry in enumerate(entries)})
    files["m.jsonl"] = "".join(
        json.dumps({"image_path": f"/{n}.png", **entry}) + "\n" for n, entry in [(1, {}), *enumerate(entries)]
    )
    folders = ("t/9_x_y", "t/3", "t/0_off", "t/spare", "t/9_x_y/deeper", "r/1_z")
    files |= {f"{folder}/{name}": "a, b, c\nd" for folder in folders for name in ("a.png", "a.tags", "b.png")}
    files["train.toml"] = (
        'train_data_dir = "t"\nreg_data_dir = "r"\nresolution = "64"\ncaption_extension = ".txt"\n'
        '[more]\ncaption_extention = "tags"\nshuffle_caption = true\nkeep_tokens = 1\ncaption_prefix = "p,"\n'
    )
    text = (
        '[general]\nresolution = 64\ncaption_extension = "tags"\nclass_tokens = "k, l"\nkeep_tokens_separator = "|||"\n'
    )
    for settings in (
        'secondary_separator = ";;;"\ncaption_prefix = "p"',
        'enable_wildcard = true\ncaption_prefix = "p"\ncaption_suffix = "{s|t}"',
        'shuffle_caption = true\nenable_wildcard = true\nkeep_tokens = 1\nsecondary_separator = ";;;"',
        'caption_tag_dropout_rate = 0.5\ncaption_separator = "."\ncaption_suffix = ". s"',
    ):
        for paths in ('image_dir = "d"', 'image_dir = "e"\nmetadata_file = "m.json"', 'metadata_file = "m.jsonl"'):
            text += f"[[datasets]]\n{settings}\n[[datasets.subsets]]\n{paths}\n"
    path = config(text, files)
    kohya.run("-c", _KOHYAS_CAPTIONS, cwd=path.parent)
    for file, count in {path: 68, path.with_name("train.toml"): 6}.items():
        ours = [[id.partition("#")[0], sorted(set(variants))] for id, variants in pairs(file, variants=1024)]
        assert len(ours) == count and sorted(ours) == sorted(json.loads(file.with_suffix(".json").read_text()))
