"""Which family a checkpoint is read as: by its diffusion model, by --family, or as its store recorded."""

import json
import re
import shutil

import pytest
import torch
from typer.testing import CliRunner

from hachimi_ray import HachimiError, Store
from hachimi_ray.batch.update import update_store
from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cli import build_app
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.families.models import opened, saved, tensors_of
from tests.stores import build_store, encode_here

pytestmark = pytest.mark.slow

FLUX = "double_blocks.0.img_attn.qkv.weight"
KLEIN = [FLUX, "double_stream_modulation_img.lin.weight"]
CHROMA = [FLUX, "distilled_guidance_layer.in_proj.weight"]


@pytest.fixture
def whole(family_model, tmp_path):
    """Writes a checkpoint as ComfyUI saves one, with these encoders of a family and these diffusion tensors."""

    def whole(family, kinds, keys):
        tensors = {f"model.diffusion_model.{key}": torch.zeros(1) for key in keys}
        for kind, folder in zip(FAMILIES[family].encoders, sorted(family_model(family).glob("text_enc*")), strict=True):
            tensors |= tensors_of(folder, f"text_encoders.{kind}.transformer.") if kind in kinds else {}
        return saved(tensors, tmp_path / "whole.safetensors")

    return whole


@pytest.fixture
def three_encoders(family_model, tmp_path):
    for name, folder in zip(("clip_l", "clip_g", "t5"), sorted(family_model("sd3").glob("text_enc*")), strict=True):
        saved(tensors_of(folder), tmp_path / "loose" / f"{name}.safetensors")
    return tmp_path / "loose"


def offered(model, **options):
    """The families that the refusal of this model offers."""
    with pytest.raises(HachimiError, match="does not say which kind of model") as refusal:
        opened(model, **options)
    return re.search(r"--family: (.+?)\.", str(refusal.value))[1].split(" or ")


@pytest.mark.parametrize(
    ("family", "kinds", "keys", "title"),
    [
        ("z-image", ["qwen3"], KLEIN, "FLUX.2"),
        ("flux1", ["clip_l", "t5"], CHROMA, "Chroma"),
        ("qwen-image", ["qwen2_5_vl"], ["txt_norm.weight", "__index_timestep_zero__"], "Qwen-Image-Edit"),
    ],
)
def test_an_unsupported_model_is_never_read_as_its_relative(whole, family_model, family, kinds, keys, title):
    file = whole(family, kinds, keys)
    for chosen in (None, family):
        with pytest.raises(HachimiError, match=f"is a {title} model, which is not supported"):
            opened(file, family=chosen, tokenizer=family_model(family))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("model_index.json", "Flux2KleinPipeline"), ("transformer/config.json", "Flux2Transformer2DModel")],
)
def test_nor_is_its_diffusers_folder(family_model, tmp_path, name, kind):
    model = shutil.copytree(family_model("z-image"), tmp_path / "model", ignore=shutil.ignore_patterns("model_index*"))
    (model / "transformer").mkdir()
    (model / name).write_text(json.dumps({"_class_name": kind}))
    with pytest.raises(HachimiError, match=r"is a FLUX\.2 model, which is not supported"):
        opened(model, family="z-image")


def test_flux_without_t5_is_flux_and_takes_t5_from_a_file(whole, family_model, three_encoders, tmp_path):
    model = family_model("flux1")
    files = [
        saved(tensors_of(each), tmp_path / f"{n}_clip_l.safetensors") for n, each in enumerate(model.glob("text_*"))
    ]
    for kinds, lacking in ((["clip_l"], "T5"), ([], "CLIP-L")):
        file = whole("flux1", kinds, [FLUX])
        with pytest.raises(HachimiError, match=rf"has no {lacking} encoder, which FLUX\.1 needs.*--encoder-file"):
            opened(file, tokenizer=model)
        assert opened(file, tokenizer=model, encoder_file=files).identity_parts == opened(model).identity_parts


@pytest.mark.parametrize(
    ("family", "key"),
    [("sd3", "joint_blocks.0.x"), ("wan", "head.modulation"), ("z-image", "cap_pad_token"), ("flux1", FLUX)],
)
def test_the_diffusion_models_tensors_name_the_family_and_unknown_ones_leave_it_open(whole, family_model, family, key):
    model, kinds = family_model(family), FAMILIES[family].encoders
    assert opened(whole(family, kinds, [key]), tokenizer=model).identity_parts == opened(model).identity_parts
    unknown = whole(family, kinds, ["double_stream_blocks.0.x"])
    assert family in offered(unknown) and opened(unknown, family=family, tokenizer=model).family.name == family


def test_a_clip_l_that_is_bundled_alone_is_not_taken_for_sd15(whole, family_model):
    with pytest.raises(HachimiError, match=r"does not say which kind of model.*--family"):
        opened(whole("flux1", ["clip_l"], []), tokenizer=family_model("flux1"))


def qwen3(width):
    """The shapes of a Qwen3 of this width. The rest of it is as small as it can be."""
    shapes, table = LanguageConfig("qwen3", width, 1, 1, 2, 2, 36, 1500).tensor_shapes(), KeyTable("qwen")
    return {table.keys(name)[0]: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


def test_only_a_qwen3_of_z_images_width_is_z_image(family_model, tmp_path):
    model, file = family_model("z-image"), tmp_path / "qwen.safetensors"
    assert opened(saved(qwen3(2560), file), tokenizer=model).family.name == "z-image"
    assert offered(saved(tensors_of(model / "text_encoder"), file)) == ["z-image"]  # of no published size
    saved(qwen3(1024), file)
    for given, options in ((file, {}), (file, {"family": "z-image"}), (model, {"encoder_file": [file]})):
        with pytest.raises(HachimiError, match="is a Qwen3 that is 1024 wide, and Z-Image's is 2560"):
            opened(given, tokenizer=model, **options)


def test_t5_beside_both_clips_needs_a_family_and_each_that_is_offered_works(three_encoders, family_model):
    families = offered(three_encoders)
    assert families == ["sdxl", "sd15", "sd3", "flux1"]
    for family in families:
        tokenizer = family_model("flux1" if family == "flux1" else "sd3")
        assert opened(three_encoders, family=family, tokenizer=tokenizer).family.name == family


def test_so_does_such_a_folder_on_object_storage_of_which_only_the_clip_files_are_fetched(
    three_encoders, family_model, s3
):
    remote, tokenizer = Location(s3) / "three", family_model("sd3")
    for name in ("clip_l", "clip_g"):
        (remote / f"{name}.safetensors").write((three_encoders / f"{name}.safetensors").read_bytes())
    alone = opened(str(remote), tokenizer=tokenizer)
    assert alone.family.name == "sdxl"
    (remote / "t5.safetensors").write((three_encoders / "t5.safetensors").read_bytes())
    assert {"sdxl", "sd3", "flux1"} <= set(offered(str(remote), tokenizer=tokenizer))
    assert opened(str(remote), family="sdxl", tokenizer=tokenizer).identity_parts == alone.identity_parts


def test_sdxl_takes_the_usual_two_of_a_folders_clip_files(three_encoders, family_model):
    options = {"family": "sdxl", "tokenizer": family_model("sd3")}
    before = opened(three_encoders, **options).identity_parts
    saved(tensors_of(family_model("sd15") / "text_encoder"), three_encoders / "a_tuned_clip_l.safetensors")
    assert opened(three_encoders, **options).identity_parts == before


def test_a_file_on_object_storage_keeps_the_tensors_that_tell(whole, family_model, s3):
    (Location(s3) / "klein.safetensors").write(whole("z-image", ["qwen3"], KLEIN).read_bytes())
    with pytest.raises(HachimiError, match=r"is a FLUX\.2 model"):
        opened(str(Location(s3) / "klein.safetensors"), family="z-image", tokenizer=family_model("z-image"))


@pytest.mark.parametrize("family", ["z-image", "sd15", "sdxl"])
def test_a_store_from_when_the_family_was_guessed_keeps_it(
    whole, three_encoders, family_model, tmp_path, monkeypatch, family
):
    source = {"z-image": "z-image", "sd15": "flux1", "sdxl": "sd3"}[family]
    model = (
        three_encoders
        if family == "sdxl"
        else whole(source, ["qwen3", "clip_l"], KLEIN if source == family else [FLUX])
    )
    out, prompts, options = tmp_path / "store", tmp_path / "p.txt", {"model": model, "tokenizer": family_model(source)}
    prompts.write_text("a fox")
    with monkeypatch.context() as patch:
        guessing = lambda options, **_: open_checkpoint(options, family=FAMILIES[family])  # noqa: E731
        patch.setattr("hachimi_ray.store.write.encoder_record.open_checkpoint", guessing)
        build_store(prompts, out=out, **options)
    prompts.write_text("a fox\na hen")
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    update_store(out, {})
    assert build_store(["a kite"], out=out, append=True, **options).encoded == 1
    assert len(Store(out)) == 3 and read_manifest(Location(out)).encoder.family_name == family
    shown = CliRunner().invoke(build_app(), ["inspect", str(out)]).stdout
    assert re.search(rf"Model +{re.escape(str(model))}.*\nFamily +{family}\n", shown)
    with pytest.raises(HachimiError, match=r"not supported|has no T5|does not say"):
        build_store(prompts, out=out, overwrite=True, **options)
