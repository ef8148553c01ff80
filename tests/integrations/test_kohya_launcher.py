"""The launcher, around a stand-in that has the shape of sd-scripts. test_kohya_training.py runs the real one."""

import argparse
import random
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Store, cli
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import InputError
from hachimi_ray.integrations.kohya.__main__ import main
from hachimi_ray.integrations.kohya.encoder_check import check_weights
from hachimi_ray.integrations.kohya.matching import StoredCaptions
from hachimi_ray.options import ModelOptions
from hachimi_ray.prompts.kohya_variants import CaptionSettings, caption_variants
from tests.batch.fakes import captioned
from tests.exports.expected import long_caption
from tests.families.models import saved, tensors_of
from tests.store.test_damage import damage_every_window
from tests.stores import build_store

FOX = "fox, {red|white}, snow, night, trees, moon"
SHUFFLED = {"shuffle_caption": True, "enable_wildcard": True, "keep_tokens": 1}
VARIANTS = caption_variants(FOX, CaptionSettings(**SHUFFLED), 8, 0)


@pytest.fixture(scope="module")
def stores(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    (folder / "images").mkdir()
    for name, caption in {"fox": FOX, "long": long_caption(tiny_model, 90)}.items():
        (folder / "images" / f"{name}.png").write_bytes(b"image")
        (folder / "images" / f"{name}.txt").write_text(caption)
    (folder / "dataset.toml").write_text(
        f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{folder / 'images'}'\ncaption_extension = '.txt'\n"
        "shuffle_caption = true\nenable_wildcard = true\nkeep_tokens = 1\n"
    )
    options = {"model": tiny_model, "precision": "fp32"}
    build_store(folder / "dataset.toml", out=folder / "config", **options)
    build_store(folder / "images", out=folder / "folder", variants=3, shuffle_tags=True, dialect="kohya", **options)
    return folder


class Kohya:
    """Trains on one image, and keeps the hidden states of each step. Tests change its attributes before `launch`."""

    def __init__(self, store):
        self.store, self.steps, self.epoch = store, [], SimpleNamespace(value=0)
        self.args = argparse.Namespace(cache_text_encoder_outputs=False, network_train_unet_only=True)
        self.info = SimpleNamespace(caption=FOX, num_repeats=1)
        dropout = {"caption_dropout_rate": 0.0, "caption_dropout_every_n_epochs": 0}
        self.subset = SimpleNamespace(**vars(CaptionSettings(**SHUFFLED)), **dropout)
        self.max_length, self.drift, self.tokenize = 77, 1.0, str
        kohya = self

        class BaseDataset:
            def __init__(self):
                self.image_data, self.image_to_subset = {"fox.png": kohya.info}, {"fox.png": kohya.subset}

            def is_text_encoder_output_cacheable(self):
                return False

            def new_cache_text_encoder_outputs(self, models, accelerator):
                raise AssertionError("kohya would encode the captions itself")

            def __len__(self):
                return 1

            def __getitem__(self, _):
                arrays = self.text_encoder_output_caching_strategy.load_outputs_npz(kohya.info.text_encoder_outputs_npz)
                return {"text_encoder_outputs_list": [torch.FloatTensor(array)[None] for array in arrays]}

        class Accelerator:
            process_index, num_processes, mixed_precision, print = 0, 1, "no", print

            def prepare_data_loader(self, data_loader):
                return data_loader

        class SdxlTextEncodingStrategy:
            def encode_tokens(self, _, models, text):
                hidden = kohya.hidden(text)[None] * kohya.drift
                return [hidden[..., :64], hidden[..., 64:], None]

        tokenizing = SimpleNamespace(get_strategy=lambda: self)
        self.modules = {
            "accelerate": SimpleNamespace(Accelerator=Accelerator),
            "library.train_util": SimpleNamespace(
                BaseDataset=BaseDataset, read_config_from_file=lambda args, parser: args
            ),
            "library.strategy_base": SimpleNamespace(
                TokenizeStrategy=tokenizing, TextEncodingStrategy=SimpleNamespace(get_strategy=SdxlTextEncodingStrategy)
            ),
            "stand_in": self,
        }
        self.Dataset = BaseDataset

    def hidden(self, text):
        """Joined as kohya does, without the end and start tokens between two windows."""
        rows = Store(self.store).by_prompt(text)["text_embeds"]
        return torch.cat([rows[:76], rows[78:]]) if len(rows) > 77 else rows

    def train(self):
        args = self.modules["library.train_util"].read_config_from_file(self.args, None)
        dataset, accelerator = self.Dataset(), self.modules["accelerate"].Accelerator()
        assert args.cache_text_encoder_outputs and dataset.is_text_encoder_output_cacheable()
        dataset.new_cache_text_encoder_outputs([torch.zeros(1)], accelerator)
        group = torch.utils.data.ConcatDataset([dataset])
        accelerator.prepare_data_loader(
            SimpleNamespace(dataset=group, collate_fn=SimpleNamespace(current_epoch=self.epoch))
        )
        random.seed(0)
        for self.epoch.value in range(1, 9):
            for _ in range(self.info.num_repeats):
                self.keep(dataset[0]["text_encoder_outputs_list"])

    def keep(self, batch):
        self.steps.append(torch.cat(batch[:2], -1)[0])

    def launch(self, *flags, among=VARIANTS):
        """Returns the text of each step."""
        Path("train.py").write_text("import stand_in\nstand_in.train()")
        with pytest.MonkeyPatch.context() as patch:
            for name, module in self.modules.items():
                patch.setitem(sys.modules, name, module)
            patch.setattr(sys, "path", sys.path.copy())
            patch.setattr(sys, "argv", [])
            main([*flags, str(self.store), "train.py"])
        known = {text: self.hidden(text) for text in ["", *among] if self.steps}
        return [next(text for text in known if np.array_equal(known[text], step)) for step in self.steps]


@pytest.fixture
def kohya(stores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Kohya(stores / "config")


@pytest.fixture
def refusal(kohya, capsys):
    def launch():
        with pytest.raises(SystemExit) as stop:
            kohya.launch()
        assert stop.value.code and not kohya.steps
        return capsys.readouterr().err

    return launch


def test_an_image_gets_each_variant_once_in_as_many_epochs(kohya):
    assert sorted(kohya.launch()) == sorted(VARIANTS)


def test_an_image_that_is_repeated_gets_several_variants_in_one_epoch_and_loses_its_caption_at_the_rate(kohya):
    kohya.info.num_repeats, kohya.subset.caption_dropout_rate = 50, 0.25
    texts = kohya.launch()
    assert set(texts[:50]) == {"", *VARIANTS} and 75 < texts.count("") < 125


def test_every_nth_epoch_has_no_captions(kohya):
    kohya.subset.caption_dropout_every_n_epochs = 3
    assert [epoch for epoch, text in enumerate(kohya.launch(), 1) if not text] == [3, 6]


def test_a_store_of_a_folder_gives_its_own_variants_unless_kohya_is_set_to_make_others(kohya, stores, refusal):
    kohya.store = stores / "folder"
    kohya.subset.enable_wildcard = False
    assert "was not made from a dataset config" in refusal()
    kohya = Kohya(stores / "folder")
    vars(kohya.subset).update(vars(CaptionSettings()))
    store, variants = Store(kohya.store), []
    for epoch in range(3):
        store.set_epoch(epoch)
        variants.append(store.by_id("fox.png")["prompt"])
    assert set(kohya.launch(among=variants)) == set(variants) and len(set(variants)) == 3


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("info", {"caption": FOX.replace("snow", "rain")}, "hachimi update"),
        ("info", {"caption": FOX.replace("white", "grey")}, "hachimi update"),  # its first variant stays the same
        ("subset", {"keep_tokens": 3}, "hachimi update"),
        ("subset", {"shuffle_caption": False}, "hachimi update"),
        ("subset", {"caption_tag_dropout_rate": 0.3}, "hachimi update"),
        ("subset", {"caption_prefix": "zorp,"}, "hachimi update"),
        ("subset", {"token_warmup_step": 10}, "token_warmup_step"),
        ("args", {"network_train_unet_only": False}, "Add --network_train_unet_only"),
        ("args", {"train_text_encoder": True}, "Remove --train_text_encoder"),
        ("args", {"weighted_captions": True}, "--weighted_captions"),
        ("args", {"base_weights": ["ink.safetensors"]}, "--lora"),
    ],
    ids=str,
)
def test_a_caption_or_setting_that_the_store_does_not_fit_stops_the_launcher(kohya, refusal, part, change, message):
    vars(getattr(kohya, part)).update(change)
    assert message in refusal()


def run_advice(message, **placeholders):
    """Runs the command that a message prints."""
    words = shlex.split(re.search(r"`hachimi (.*?)`", message)[1])
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([str(placeholders.get(word, word)) for word in words])


@pytest.fixture
def one_image(tiny_model, tmp_path, monkeypatch, capsys):
    """Extracts a caption. Gives a maker of kohyas that read it, and a function that launches one to its refusal."""
    monkeypatch.chdir(tmp_path)
    store = tmp_path / "the fox's store"

    def extract(caption, **options):
        build_store(captioned(tmp_path / "images", {"fox": caption}), out=store, model=tiny_model, **options)

    def trainer(**settings):
        kohya = Kohya(store)
        vars(kohya.subset).update(vars(CaptionSettings()))
        kohya.info.caption = (tmp_path / "images" / "fox.txt").read_text()
        vars(kohya).update(settings)
        return kohya

    def refusal(kohya, *flags):
        with pytest.raises(SystemExit) as stop:
            kohya.launch(*flags)
        assert stop.value.code and not kohya.steps
        return capsys.readouterr().err

    return SimpleNamespace(extract=extract, trainer=trainer, refusal=refusal, store=store)


def test_the_command_for_an_edited_caption_lets_training_start(one_image):
    one_image.extract("a fox", dialect="kohya")
    Path("images/fox.txt").write_text("a cub")
    run_advice(one_image.refusal(one_image.trainer()))
    assert one_image.trainer().launch(among=["a cub"]) == ["a cub"] * 8


def test_a_caption_that_the_store_cut_shorter_than_kohya_would_needs_the_command_that_is_printed(one_image, tiny_model):
    one_image.extract(caption := long_caption(tiny_model, 90), dialect="kohya")
    run_advice(one_image.refusal(one_image.trainer(max_length=152)))
    assert one_image.trainer(max_length=152).launch(among=[caption]) == [caption] * 8


def test_another_dialect_is_refused_only_if_it_gives_other_tokens_and_the_command_mends_that(one_image, tiny_model):
    checkpoint = open_checkpoint(ModelOptions(model=tiny_model))
    windower = checkpoint.windower("kohya", 1)

    def tokenize(text):
        return list(torch.from_numpy(windower([text]).ids).transpose(0, 1)[:, None])

    one_image.extract("a fox")
    assert one_image.trainer(tokenize=tokenize).launch("--skip-encoder-check", among=["a fox"]) == ["a fox"] * 8
    one_image.extract("a “fox”")
    message = one_image.refusal(one_image.trainer(tokenize=tokenize), "--skip-encoder-check")
    assert "other tokens of 'a “fox”'" in message
    run_advice(message)
    assert one_image.trainer().launch(among=["a “fox”"]) == ["a “fox”"] * 8


def test_the_export_that_is_offered_in_place_of_the_launcher_works(one_image):
    one_image.extract("a fox", dialect="kohya")
    kohya = one_image.trainer()
    del kohya.Dataset.is_text_encoder_output_cacheable
    run_advice(one_image.refusal(kohya), STORE=one_image.store)
    assert Path("images/fox_te_outputs.npz").exists()


def test_embeddings_that_differ_from_kohyas_own_need_a_flag(kohya, refusal):
    kohya.drift = 1.05
    assert "differs by 5%" in refusal()
    kohya = Kohya(kohya.store)
    kohya.drift = 1.05
    assert len(kohya.launch("--skip-encoder-check")) == 8


@pytest.mark.parametrize("skip_cache_check", [False, True])
def test_a_damaged_shard_stops_the_launcher_until_the_command_repairs_it(one_image, skip_cache_check):
    one_image.extract("a fox", dialect="kohya")
    damage_every_window(one_image.store)
    kohya = one_image.trainer()
    kohya.args.skip_cache_check = skip_cache_check
    message = one_image.refusal(kohya, "--skip-encoder-check")
    assert "does not match its checksum" in message
    run_advice(message)
    assert one_image.trainer().launch(among=["a fox"]) == ["a fox"] * 8


@pytest.mark.parametrize(
    "change",
    [
        lambda kohya: delattr(kohya.Dataset, "is_text_encoder_output_cacheable"),
        lambda kohya: setattr(kohya.Dataset, "new_cache_text_encoder_outputs", lambda self, accelerator, models: None),
        lambda kohya: setattr(kohya.Dataset, "__getitem__", lambda self, _: {"text_encoder_outputs_list": None}),
        lambda kohya: delattr(kohya.subset, "shuffle_caption"),
    ],
    ids=["a function is gone", "its parameters differ", "batches bypass the cache", "a setting is renamed"],
)
def test_a_change_in_kohyas_code_stops_the_launcher(kohya, refusal, change):
    change(kohya)
    assert "This version of sd-scripts does not fit the launcher" in refusal()


@pytest.fixture
def flux(family_model, tmp_path, monkeypatch):
    """Makes stand-ins that train FLUX.1 on 16 rows of T5 and keep each batch, and has the store that fits them."""
    monkeypatch.chdir(tmp_path)
    model, files = family_model("flux1"), {}
    for name, folder in (("clip_l", "text_encoder"), ("t5xxl", "text_encoder_2")):
        files[name] = str(saved(tensors_of(model / folder), tmp_path / f"{name}.safetensors"))
    build_store(captioned(tmp_path / "images", {"fox": "a fox"}), out="store", model=model, max_length=16)
    windower = open_checkpoint(ModelOptions(model=model, max_length=16)).windower()

    class Flux(Kohya):
        t5xxl_max_length = 16

        def __init__(self, **args):
            super().__init__("store")
            vars(self.subset).update(vars(CaptionSettings()))
            vars(self.args).update(files | args)
            self.info.caption, self.tokenize = "a fox", self.tokens
            self.loaders = SimpleNamespace(
                **dict.fromkeys(["load_t5xxl", "flux_utils_load_t5xxl"], lambda ckpt_path: "T5")
            )
            self.modules |= dict.fromkeys(["library.flux_utils", "library.sd3_utils"], self.loaders)
            encoding = type("FluxTextEncodingStrategy", (), {})
            self.modules["library.strategy_base"].TextEncodingStrategy.get_strategy = encoding

        def tokens(self, text):
            clip, t5 = torch.from_numpy(windower([text]).ids).unbind(1)
            return [clip, t5[:, :16], (t5[:, :16] != 0).long()]

        def keep(self, batch):
            self.batch = batch

    return Flux


def test_flux_gets_the_stores_embeddings_and_kohyas_own_mask_without_loading_t5(flux):
    (kohya := flux()).launch(among=[])
    item, (pooled, text, ids, mask) = Store("store")[0], (each[0] for each in kohya.batch)
    assert torch.equal(text, item["text_embeds"].float()) and torch.equal(pooled, item["pooled_text_embeds"].float())
    assert torch.equal(ids, torch.zeros(16, 3)) and torch.equal(mask, kohya.tokens("a fox")[2][0].float())
    assert kohya.loaders.load_t5xxl("file") != "T5"
    (sampling := flux(sample_prompts="samples.txt")).launch(among=[])
    assert sampling.loaders.load_t5xxl("file") == "T5"


def test_flux_is_refused_other_weights_masks_lengths_and_scripts(flux, capsys):
    weights = load_file("t5xxl.safetensors")
    other = saved(weights | {"shared.weight": weights["shared.weight"] * 1.01}, Path("other.safetensors"))
    (longer := flux()).t5xxl_max_length = 32
    for kohya, message in [
        (flux(t5xxl=str(other)), "not those in"),
        (flux(apply_t5_attn_mask=True), "with --apply-t5-attn-mask"),
        (flux(model_type="chroma"), "did not ask for cached flux1 embeddings"),
        (longer, "--max-length 32"),
    ]:
        with pytest.raises(SystemExit):
            kohya.launch(among=[])
        assert message in capsys.readouterr().err


def test_sd3_is_compared_with_the_encoders_that_kohya_prefers(family_model, tmp_path):
    """kohya takes --clip_l before the checkpoint's own, but the checkpoint's own before --t5xxl."""
    model, folders = family_model("sd3"), {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}
    whole = {}
    for name, folder in (folders | {"t5xxl": "text_encoder_3"}).items():
        whole |= tensors_of(model / folder, f"text_encoders.{name}.transformer.")
    args = {"pretrained_model_name_or_path": saved(whole, tmp_path / "sd3.safetensors")}
    build_store(["a fox"], out=tmp_path / "store", model=model, max_length=16)
    captions = StoredCaptions(str(tmp_path / "store"))

    def other(name, folder):
        tensors = {key: 2 * tensor for key, tensor in tensors_of(model / folder).items()}
        return args | {name: saved(tensors, tmp_path / f"{name}.safetensors")}

    check_weights(captions, other("t5xxl", "text_encoder_3"))
    with pytest.raises(InputError, match=r"not those in .*clip_l\.safetensors"):
        check_weights(captions, other("clip_l", "text_encoder"))
