"""Tiny pipelines give the same output from a store as from the prompt."""

from types import SimpleNamespace

import pytest
import torch

from hachimi_ray import Store
from testbed.pipelines import tiny_anima
from tests.families.models import PROMPTS, reference
from tests.stores import build_store

pytestmark = pytest.mark.slow

SIZE = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}


def flux1(diffusers):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=192, pooled_projection_dim=64, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    return transformer, {"true_cfg_scale": 3.0}


def wan(diffusers):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=32, freq_dim=16, ffn_dim=32, num_layers=1
    )
    return transformer, {"num_frames": 5}


def qwen_image(diffusers):
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=256, axes_dims_rope=(8, 4, 4),
    )  # fmt: skip
    return transformer, {}


def z_image(diffusers):
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=48, axes_dims=[8, 4, 4]
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):  # diffusers leaves these uninitialised
        torch.nn.init.ones_(token)
    return transformer, {}


def flux2_klein(diffusers):
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=3 * 48, axes_dims_rope=(4, 4, 4, 4), guidance_embeds=False,
    )  # fmt: skip
    return transformer, {}


def krea2(diffusers):
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16, num_layers=1, attention_head_dim=16, num_attention_heads=2, num_key_value_heads=1,
        intermediate_size=32, text_hidden_dim=32, text_num_attention_heads=2, text_num_key_value_heads=2,
        text_intermediate_size=32, num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=(8, 4, 4),
    )  # fmt: skip
    return transformer, {}


def chroma(diffusers):
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=192, axes_dims_rope=(4, 4, 8), approximator_hidden_dim=32, approximator_layers=1,
    )  # fmt: skip
    # From a prompt, the pipeline makes its mask of floats, which attention adds to the scores. That hides nothing.
    as_meant = lambda _, given, named: (given, named | {"attention_mask": named["attention_mask"].bool()})  # noqa: E731
    transformer.register_forward_pre_hook(as_meant, with_kwargs=True)
    return transformer, {}


def assert_same_from_store(run, store, negative):
    wanted = run(prompt=PROMPTS[:3:2], **negative)
    got = run(**store.pipeline_kwargs(PROMPTS[:3:2], "", dtype=torch.float32))
    swapped = run(**store.pipeline_kwargs(PROMPTS[2::-2], "", dtype=torch.float32))
    assert (got - wanted).norm() < 0.01 * (swapped - wanted).norm()


@pytest.mark.parametrize("build", [flux1, wan, qwen_image, z_image, flux2_klein, krea2, chroma])
def test_a_pipeline_gives_the_same_latents_from_a_store_as_from_the_prompt(family_model, tmp_path, build):
    model = family_model(build.__name__.replace("_", "-"))
    build_store(PROMPTS[:3], out=tmp_path / "store", model=model, precision="fp32")
    pipeline, store = reference(model).pipeline, Store(tmp_path / "store")
    import diffusers

    torch.manual_seed(0)
    transformer, arguments = build(diffusers)
    pipeline.register_modules(transformer=transformer.eval(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    if build is flux2_klein:  # it scales even its latents by the VAE's statistics
        pipeline.vae = SimpleNamespace(bn=torch.nn.BatchNorm2d(4), config=SimpleNamespace(batch_norm_eps=0))
    pipeline.set_progress_bar_config(disable=True)

    def run(**text):
        return pipeline(**text, **SIZE, **arguments, generator=torch.Generator().manual_seed(0), return_dict=False)[0]

    if build is chroma:
        assert store.pipeline_kwargs(0)["prompt_attention_mask"].dtype == torch.bool
    assert_same_from_store(run, store, {} if build is flux2_klein else {"negative_prompt": ["", ""]})


def test_so_does_animas_modular_pipeline_without_its_text_encoder_step(family_model, tmp_path):
    build_store(PROMPTS[:3], out=tmp_path / "store", model=family_model("anima"), precision="fp32")
    own = reference(family_model("anima")).pipeline
    whole, without = tiny_anima({"text_encoder": own.blocks.sub_blocks["text_encoder"]}), tiny_anima()
    whole.update_components(text_encoder=own.text_encoder, tokenizer=own.tokenizer, t5_tokenizer=own.t5_tokenizer)

    def run(**text):
        size = {"height": 32, "width": 32, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
        return (whole if "prompt" in text else without)(**text, **size, output="latents")

    assert_same_from_store(run, Store(tmp_path / "store"), {})
