"""kohya's training config as an input, and the configs of trainers that are not inputs."""

import json
import re
import shlex

import pytest

from hachimi_ray import Store
from hachimi_ray.batch.update import update_store
from hachimi_ray.cli import main
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.prompts.reading import pairs, prompts, warnings
from tests.stores import build_store

TRAINING = """
pretrained_model_name_or_path = "base.safetensors"
resolution = "512,512"
[folders]
train_data_dir = "img"
reg_data_dir = "reg"
[captions]
caption_extension = ".txt"
caption_prefix = ""
max_token_length = 225
"""
FILES = {
    **dict.fromkeys(["img/10_ohwx/a.png", "img/2_red_car/c.png", "img/0_off/d.png", "img/spare/e.png"], ""),
    **dict.fromkeys(["img/loose.png", "img/10_ohwx/deeper/f.png", "reg/1_person/b.png"], ""),
    "img/10_ohwx/a.txt": "ohwx, it’s raining\nsecond line",
}
ROWS = [
    ("img/10_ohwx/a.png", ["ohwx, it’s raining"]),
    ("img/2_red_car/c.png", ["red_car"]),
    ("reg/1_person/b.png", ["person"]),
]
DATASETS = """
[[datasets]]
[[datasets.subsets]]
image_dir = "img/10_ohwx"
[[datasets.subsets]]
image_dir = "reg/1_person"
class_tokens = "a person"
caption_suffix = "outdoors"
"""


@pytest.fixture
def config(folder):
    return lambda text=TRAINING, **files: folder(FILES | files | {"train.toml": text}) / "train.toml"


def test_the_numbered_folders_of_both_directories_are_the_subsets(config, saved, notices):
    assert pairs(config(saved(TRAINING))) == ROWS
    assert any("no number (spare)" in warning for warning in warnings(notices))


def test_a_dataset_config_replaces_the_directories_and_inherits_the_caption_settings(config):
    text = TRAINING + 'dataset_config = "sets/d.toml"\ncaption_suffix = "in ink"'
    assert prompts(config(text, **{"sets/d.toml": DATASETS})) == ["ohwx, it’s raining in ink", "a person outdoors"]


def test_a_metadata_file_replaces_the_folders(config):
    metadata = json.dumps({"loose.png": {"caption": "a gull", "tags": "sea"}})
    path = config(TRAINING + 'in_json = "meta.json"\ncaption_separator = "; "', **{"meta.json": metadata})
    assert pairs(path) == [("img/loose.png", ["a gull; sea"])]


def test_a_controlnets_images_are_in_the_directory_itself(config):
    text, files = TRAINING + 'conditioning_data_dir = "hints"\n', {"img/loose.txt": "a gull"}
    assert pairs(config(text, **files)) == [("img/loose.png", ["a gull"])]
    assert pairs(config(text + "masked_loss = false", **files)) == [("img/loose.png", ["a gull"])]
    assert pairs(config(text + "masked_loss = true", **files)) == ROWS


def test_a_section_may_have_any_name(config):
    assert pairs(config(TRAINING.replace("[folders]", "[datasets]"))) == ROWS


def test_an_empty_extension_reads_no_caption_files_as_in_kohya(config):
    assert prompts(config(TRAINING.replace('".txt"', '""'), **{"img/10_ohwx/a.caption": "unread"}))[0] == "ohwx"


def test_kohyas_old_spelling_of_the_extension_wins(config):
    assert prompts(config(TRAINING + 'caption_extention = "tags"', **{"img/10_ohwx/a.tags": "rain"}))[0] == "rain"


def test_regularization_images_may_be_missing_as_in_kohya(config, notices):
    assert pairs(config(TRAINING.replace('"reg"', '"none"'))) == ROWS[:2]
    assert any("left out the reg_data_dir" in warning for warning in warnings(notices))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"img"', '"none"', "train_data_dir .*none, which does not exist.*--base-dir"),
        ('"img"', '"img/10_ohwx"', "no folders such as 10_name"),
        ('train_data_dir = "img"', "", "has no .* dataset_config or train_data_dir"),
        ('"img"', "3", "train_data_dir in the training config takes text"),
        ("225", "200", "max_token_length takes 75, 150 or 225"),
        ('caption_extension = ".txt"', "", 'Set caption_extension = ".txt"'),
        ("reg_data_dir", "Reg_Data_Dir", "'Reg_Data_Dir', which kohya ignores. Write it as reg_data_dir"),
        ("[captions]", 'dataset_class = "my.Data"', "dataset_class"),
        ("[captions]", 'dataset_config = "train.toml"', r"has no \[\[datasets\]\]"),
    ],
)
def test_a_faulty_training_config_is_refused_with_its_cause(config, old, new, message):
    with pytest.raises(InputError, match=message):
        prompts(config(TRAINING.replace(old, new)))


def test_an_update_follows_the_windows_and_every_file_of_a_training_config(config, tiny_model, tmp_path):
    path, store = config(**{"d.toml": DATASETS}), tmp_path / "store"

    def edited(name, text):
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).write_text(text)
        update_store(store, {}, in_process=True)
        return read_manifest(Location(store)).max_windows, [row["prompt"] for row in Store(store)]

    build_store(path, out=store, model=tiny_model)
    manifest = read_manifest(Location(store))
    assert (manifest.max_windows, manifest.dialect) == (3, "kohya")
    assert edited("reg/3_dog/g.png", "") == (3, ["ohwx, it’s raining", "red_car", "person", "dog"])
    text = TRAINING.replace("225", "150") + 'dataset_config = "d.toml"'
    assert edited("train.toml", text) == (2, ["ohwx, it’s raining", "a person outdoors"])
    assert edited("d.toml", DATASETS.replace("a person", "a cat")) == (2, ["ohwx, it’s raining", "a cat outdoors"])
    assert edited("train.toml", text.replace("max_token_length", "# "))[0] == 1


def test_the_option_wins_over_the_configs_windows_and_is_not_forgotten(config, tiny_model, tmp_path):
    build_store(config(), out=tmp_path / "store", model=tiny_model, max_windows=2)
    assert read_manifest(Location(tmp_path / "store")).max_windows == 2
    with pytest.raises(StoreError, match="--max-windows 2, which this run leaves out"):
        build_store(config(), out=tmp_path / "store", model=tiny_model)


def test_a_family_without_windows_ignores_the_token_length_that_a_gui_always_writes(config, family_model, tmp_path):
    build_store(config(), out=tmp_path / "store", model=family_model("flux1"), max_length=16)
    assert len(Store(tmp_path / "store")) == 3


AI_TOOLKIT = {"datasets": [{"folder_path": "my images", "caption_ext": "cap"}], "trigger_word": "ohwx"}


@pytest.mark.parametrize(
    ("name", "tool", "prompt"),
    [
        ("job.yaml", "ai-toolkit", "ohwx a swan"),
        ("job.json", "ai-toolkit", "ohwx a swan"),
        ("pipe.toml", "diffusion-pipe", "a goose\n\non a pond"),
        ("main.toml", "diffusion-pipe", "a goose\n\non a pond"),
    ],
)
def test_another_trainers_config_gets_commands_that_work(folder, tiny_model, name, tool, prompt):
    process = json.dumps(AI_TOOLKIT | {"model": {"name_or_path": str(tiny_model)}})
    files = {
        "job.yaml": f"job: extension\nconfig:\n  process:\n    - {process}",
        "job.json": f'{{"job": "extension", "config": {{"process": [{process}]}}}}',
        "pipe.toml": "resolutions = [256]\n[[directory]]\npath = 'my images'",
        "main.toml": f"dataset = 'pipe.toml'\n[model]\ncheckpoint_path = '{tiny_model}'",
    }
    caption = {"my images/a.cap": "a swan"} if tool == "ai-toolkit" else {"my images/a.txt": prompt}
    path = folder(files | caption | {"my images/a.png": ""})
    with pytest.raises(InputError, match=f"is a config of {tool},") as refusal:
        prompts(path / name)
    commands = re.findall("`(hachimi [^`]+--[^`]+)`", str(refusal.value))
    model = ["--model", str(tiny_model)] * ("Name your model with --model" in str(refusal.value))
    for command in commands:
        with pytest.raises(SystemExit) as end:
            main([*shlex.split(command)[1:], *model])
        assert not end.value.code
    assert [row["prompt"] for row in Store(shlex.split(commands[0])[-1])] == [prompt]
    assert len(list(path.glob("my images/_t_e_cache/a_*.safetensors"))) == (tool == "ai-toolkit")


def test_each_folder_of_ai_toolkit_is_read_with_its_own_extension_and_trigger_word(folder):
    datasets = [
        {"folder_path": "a", "caption_ext": "cap"},
        {"folder_path": "b", "trigger_word": "sks"},
        {"folder_path": "c", "caption_ext": "json"},
    ]
    files = {f"{name}/1.{kind}": f"{name} {kind}" for name in "abc" for kind in ("png", "txt", "cap")}
    files |= {"c/1.json": '{"caption": "c json"}'}
    path = folder(files | {"job.yaml": json.dumps({"config": {"process": [{"datasets": datasets}]}})})
    with pytest.raises(InputError) as refusal:
        prompts(path / "job.yaml")
    found, stores = [], set()
    for command in re.findall("`hachimi extract ([^`]+)`", str(refusal.value)):
        words = shlex.split(command)
        flags = (word[2:].split("=") for word in words if re.match("--.*=", word))
        found += prompts(words[0], **{name.replace("-", "_"): value for name, value in flags})
        stores.add(words[-1])
    assert found == ["a cap", "sks b txt", "c json"] and len(stores) == 3


@pytest.mark.parametrize(("text", "message"), [("a: b", "is YAML, which is not an input"), ("a: [", "not valid YAML")])
def test_other_yaml_is_refused(file, text, message):
    with pytest.raises(InputError, match=message):
        prompts(file("p.yml", text))


def test_a_preset_of_kohyas_gui_is_not_read_as_captions(file):
    preset = json.dumps({"LoRA_type": "Standard", "caption_extension": ".txt", "train_data_dir": "img"}, indent=2)
    with pytest.raises(InputError, match=r"preset of kohya's GUI, name the \.toml file"):
        prompts(file("preset.json", preset))
