"""Tiny pipelines give the same output from a store as from the prompt."""

import pytest
import torch

from hachimi_ray import Store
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


@pytest.mark.parametrize("build", [flux1, wan, qwen_image, z_image])
def test_a_pipeline_gives_the_same_latents_from_a_store_as_from_the_prompt(family_model, tmp_path, build):
    model = family_model(build.__name__.replace("_", "-"))
    build_store(PROMPTS[:3], out=tmp_path / "store", model=model, precision="fp32")
    pipeline, store = reference(model).pipeline, Store(tmp_path / "store")
    import diffusers

    torch.manual_seed(0)
    transformer, arguments = build(diffusers)
    pipeline.register_modules(transformer=transformer.eval(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def run(**text):
        return pipeline(**text, **SIZE, **arguments, generator=torch.Generator().manual_seed(0), return_dict=False)[0]

    wanted = run(prompt=PROMPTS[:3:2], negative_prompt=["", ""])
    got = run(**store.pipeline_kwargs(PROMPTS[:3:2], "", dtype=torch.float32))
    swapped = run(**store.pipeline_kwargs(PROMPTS[2::-2], "", dtype=torch.float32))
    assert (got - wanted).norm() < 0.01 * (swapped - wanted).norm()
