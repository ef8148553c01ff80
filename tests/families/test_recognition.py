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
from hachimi_ray.checkpoint.formats.marks import marked_model
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cli import build_app
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.families.models import opened, saved, tensors_of
from tests.stores import build_store, encode_here

pytestmark = pytest.mark.slow

FLUX, GUIDANCE = "double_blocks.0.img_attn.qkv.weight", "guidance_in.in_layer.weight"
TIME = "time_in.in_layer.bias"
KLEIN = [FLUX, "time_in.in_layer.weight", "double_stream_modulation_img.lin.weight"]
FLUX2_DEV = [*KLEIN, GUIDANCE]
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
        ("flux2-klein", ["qwen3"], FLUX2_DEV, "FLUX.2 dev"),
        ("flux1", ["clip_l", "t5"], [FLUX, "txt_in.individual_token_refiner.x"], "HunyuanVideo or HunyuanImage"),
        ("flux1", [], [FLUX, TIME], "LongCat-Image"),
        ("flux1", [], [FLUX, TIME, "latent_in.weight"], "Hunyuan3D"),
        ("qwen-image", [], [FLUX, TIME, "txt_norm.scale"], "Ovis-Image"),
        ("qwen-image", [], ["txt_norm.0.weight", "transformer_blocks.0.img_mlp.w1.weight"], "Lens"),
        ("sd3", ["clip_l", "clip_g", "t5"], ["double_stream_blocks.0.x", "caption_projection.0.x"], "HiDream"),
        ("chroma", ["t5"], ["patchify_proj.weight"], "LTX-Video"),
        ("chroma", [], ["patchify_proj.weight", "av_ca_a2v_gate_adaln_single.x"], "LTX-2"),
        ("qwen-image", ["qwen2_5_vl"], ["txt_norm.weight", "__index_timestep_zero__"], "Qwen-Image-Edit"),
    ],
)
def test_an_unsupported_model_is_never_read_as_its_relative(whole, family_model, family, kinds, keys, title):
    file = whole(family, kinds, keys)
    for chosen in (None, family):
        with pytest.raises(HachimiError, match=f"is a {title} model, which is not supported"):
            opened(file, family=chosen, tokenizer=family_model(family))


@pytest.mark.parametrize(
    ("kind", "settings", "title"),
    [
        ("Flux2Transformer2DModel", {"num_single_layers": 1}, "FLUX.2 dev"),
        ("Flux2Transformer2DModel", {"num_single_layers": 1, "guidance_embeds": False}, "FLUX.2 klein"),
        ("ChromaTransformer2DModel", {"num_single_layers": 1}, "Chroma"),
        ("QwenImageTransformer2DModel", {}, "Qwen-Image"),
        ("NucleusMoEImageTransformer2DModel", {}, "Nucleus-Image"),
        ("JoyImageEditTransformer3DModel", {}, "JoyImage"),
        ("HunyuanVideoTransformer3DModel", {"num_single_layers": 1}, "HunyuanVideo or HunyuanImage"),
    ],
)
def test_a_transformer_as_diffusers_saves_it_is_known_by_its_own_name(kind, settings, title):
    import diffusers

    if not hasattr(diffusers, kind):
        pytest.skip(f"this diffusers has no {kind}")
    with torch.device("meta"):
        assert marked_model(getattr(diffusers, kind)(num_layers=1, **settings).state_dict()) == title


@pytest.mark.parametrize(
    ("name", "kind", "refusal"),
    [
        ("model_index.json", "Flux2Pipeline", "is a FLUX.2 dev model, which is not supported"),
        ("modular_model_index.json", "Flux2ModularPipeline", "is a FLUX.2 dev model, which is not supported"),
        ("model_index.json", "LTX2Pipeline", "is a LTX-2 model, which is not supported"),
        ("model_index.json", "Flux2KleinPipeline", "is a flux2-klein model, not z-image"),
        ("transformer/config.json", "Flux2Transformer2DModel", "is a flux2-klein model, not z-image"),
    ],
)
def test_nor_is_a_diffusers_folder(family_model, tmp_path, name, kind, refusal):
    model = shutil.copytree(family_model("z-image"), tmp_path / "model", ignore=shutil.ignore_patterns("model_index*"))
    (model / "transformer").mkdir()
    (model / name).write_text(json.dumps({"_class_name": kind}))
    with pytest.raises(HachimiError, match=refusal):
        opened(model, family="z-image")


def test_a_krea_2_that_takes_other_layers_is_refused(family_model, tmp_path):
    model = shutil.copytree(family_model("krea2"), tmp_path / "model")
    index = {"_class_name": "Krea2Pipeline", "text_encoder_select_layers": list(range(2, 36, 3))}
    (model / "model_index.json").write_text(json.dumps(index))
    assert opened(model).family.name == "krea2"
    (model / "model_index.json").write_text(json.dumps(index | {"text_encoder_select_layers": [1, 2]}))
    with pytest.raises(HachimiError, match=r"takes the layers \[1, 2\]"):
        opened(model)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("flux2-klein", KLEIN),
        ("krea2", ["txtfusion.projector.weight"]),
        ("anima", ["net.llm_adapter.embed.weight"]),
        ("chroma", CHROMA),
    ],
)
def test_a_diffusion_models_own_file_names_the_family_of_an_encoder_file(family_model, tmp_path, family, keys):
    model = family_model(family)
    file = saved({key: torch.zeros(1) for key in keys}, tmp_path / "diffusion.safetensors")
    encoder = saved(tensors_of(model / "text_encoder"), tmp_path / "encoder.safetensors")
    assert opened(file, encoder_file=[encoder], tokenizer=model).identity == opened(model).identity
    assert family in offered(encoder)


def test_schnell_has_256_rows_unless_diffusers_reads_it(whole, family_model, tmp_path):
    model = shutil.copytree(family_model("flux1"), tmp_path / "model")
    for keys, rows in (([FLUX], 256), ([FLUX, GUIDANCE], 512)):
        file = whole("flux1", ["clip_l", "t5"], keys)
        assert [opened(file, tokenizer=model, max_length=n).layout.rows for n in (None, 64)] == [rows, 64]
    (model / "transformer").mkdir()
    for is_guided, rows in ((False, 256), (True, 512)):
        (model / "transformer/config.json").write_text(json.dumps({"guidance_embeds": is_guided}))
        assert [opened(model, dialect=name).layout.rows for name in ("kohya", None)] == [rows, 512]
    assert opened(whole("chroma", ["t5"], CHROMA), tokenizer=family_model("chroma")).layout.rows == 512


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
    ("family", "keys"),
    [
        ("sd3", ["joint_blocks.0.x"]),
        ("wan", ["head.modulation"]),
        ("z-image", ["cap_pad_token"]),
        ("flux1", [FLUX, TIME, "vector_in.in_layer.weight"]),
        ("flux2-klein", KLEIN),
        ("chroma", CHROMA),
    ],
)
def test_the_diffusion_models_tensors_name_the_family_and_unknown_ones_leave_it_open(whole, family_model, family, keys):
    model, kinds = family_model(family), FAMILIES[family].encoders
    assert opened(whole(family, kinds, keys), tokenizer=model).identity_parts == opened(model).identity_parts
    unknown = whole(family, kinds, ["double_stream_blocks.0.x"])
    assert family in offered(unknown) and opened(unknown, family=family, tokenizer=model).family.name == family


def test_a_clip_l_that_is_bundled_alone_is_not_taken_for_sd15(whole, family_model):
    with pytest.raises(HachimiError, match=r"does not say which kind of model.*--family"):
        opened(whole("flux1", ["clip_l"], []), tokenizer=family_model("flux1"))


def qwen3(width):
    """The shapes of a Qwen3 of this width. The rest of it is as small as it can be."""
    shapes, table = LanguageConfig("qwen3", width, 1, 1, 2, 2, 36, 1500).tensor_shapes(), KeyTable("qwen")
    return {table.keys(name)[0]: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


def test_a_qwen3_alone_is_offered_to_the_families_of_its_width(family_model, tmp_path):
    model, file = family_model("z-image"), tmp_path / "qwen.safetensors"
    for width, families in {2560: ["z-image", "flux2-klein"], 4096: ["flux2-klein"], 1024: ["anima"]}.items():
        assert offered(saved(qwen3(width), file)) == families
        for family in families:
            assert opened(file, family=family, tokenizer=family_model(family)).layout.widths == (width,)
    with pytest.raises(HachimiError, match="is a Qwen3 that is 2048 wide"):
        opened(saved(qwen3(2048), tmp_path / "other.safetensors"), tokenizer=model)
    assert opened(
        saved(qwen3(2560), tmp_path / "4b.safetensors").parent, family="anima", tokenizer=family_model("anima")
    ).layout.widths == (1024,)
    for given, options in ((file, {"family": "z-image"}), (model, {"encoder_file": [file]})):
        with pytest.raises(HachimiError, match="is a Qwen3 that is 1024 wide, and Z-Image's is 2560"):
            opened(given, tokenizer=model, **options)


def test_t5_beside_both_clips_needs_a_family_and_each_that_is_offered_works(three_encoders, family_model):
    families = offered(three_encoders)
    assert families == ["sdxl", "sd15", "sd3", "flux1", "chroma"]
    for family in families:
        tokenizer = family_model(family if family in ("flux1", "chroma") else "sd3")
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
    (Location(s3) / "dev.safetensors").write(whole("z-image", ["qwen3"], FLUX2_DEV).read_bytes())
    with pytest.raises(HachimiError, match=r"is a FLUX\.2 dev model"):
        opened(str(Location(s3) / "dev.safetensors"), family="z-image", tokenizer=family_model("z-image"))


@pytest.mark.parametrize("family", ["z-image", "sd15", "sdxl"])
def test_a_store_from_when_the_family_was_guessed_keeps_it(
    whole, three_encoders, family_model, tmp_path, monkeypatch, family
):
    source = {"z-image": "z-image", "sd15": "flux1", "sdxl": "sd3"}[family]
    model = (
        three_encoders if family == "sdxl" else whole(source, ["qwen3", "clip_l"], [] if source == family else [FLUX])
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
