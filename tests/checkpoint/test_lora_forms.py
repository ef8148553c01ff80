"""LoHa, LoKr, DoRA and weight differences, against the libraries that train them."""

import pytest
import torch
from peft import LoHaConfig, LoKrConfig, get_peft_model

from tests.checkpoint.checks import errors_against, identity
from tests.checkpoint.test_lora import FIRST, lora, random_peft_config
from tests.reference import reference_pipeline

pytestmark = pytest.mark.slow

DORA = {"algo": "lora", "dora_wd": True}
LYCORIS = {
    "loha": {"algo": "loha"},
    "lokr": {"algo": "lokr"},
    "lokr of two full matrices": {"algo": "lokr", "full_matrix": True},
    "lokr of four factors": {"algo": "lokr", "decompose_both": True},
    "dora per output": {**DORA, "wd_on_output": True},
    "dora per input": {**DORA, "wd_on_output": False},
    "loha with dora": {"algo": "loha", "dora_wd": True, "wd_on_output": False},
    "lokr with dora": {"algo": "lokr", "dora_wd": True, "wd_on_output": True},
    "rank-stabilized loha with norms": {"algo": "loha", "rs_lora": True, "train_norm": True},
}


def encoders(pipeline):
    return torch.nn.ModuleList([pipeline.text_encoder, pipeline.text_encoder_2])


@torch.no_grad()
def lycoris_network(pipeline, path, seed=0, **settings):
    """Attach a network with random values to the pipeline's encoders, and save it as kohya's trainer does."""
    from lycoris.kohya import create_network

    torch.manual_seed(seed)
    network = create_network(1.0, 3, 2, None, list(encoders(pipeline)), torch.nn.Module(), **settings)
    network.apply_to(None, None, apply_text_encoder=True, apply_unet=False)
    for name, parameter in network.named_parameters():
        parameter.mul_(0.5 + torch.rand_like(parameter)) if "dora_scale" in name else parameter.normal_(std=0.25)
    network.save_weights(str(path), torch.float32, {})
    return network.eval()


@torch.no_grad()
def merge_at_scale(pipeline, network, scale):
    """Each adapted weight is read off the layer's output, because LyCORIS's `merge_to` applies a LoKr's alpha twice."""
    for (linear,) in (module.org_module for module in network.text_encoder_loras):
        adapted = (linear(torch.eye(linear.in_features)) - linear.bias).T
        linear.weight.add_(adapted - linear.weight, alpha=scale)
    network.restore()


@pytest.mark.parametrize("kind", LYCORIS)
def test_an_adapter_equals_what_lycoris_computes_in_training(tiny_model, tmp_path, kind):
    pipeline, path = reference_pipeline(tiny_model), tmp_path / "adapter.safetensors"
    lycoris_network(pipeline, path, **LYCORIS[kind])
    assert max(errors_against(pipeline, tiny_model, lora=path)) < 2e-3
    assert min(errors_against(pipeline, tiny_model)) > 0.05


def test_scaled_adapters_are_merged_in_the_order_given(tiny_model, tmp_path):
    pipeline, specs = reference_pipeline(tiny_model), []
    for seed, (kind, scale) in enumerate({"lokr": -0.5, "dora per output": 0.7, "dora per input": 1.3}.items()):
        path = tmp_path / f"{seed}.safetensors"
        merge_at_scale(pipeline, lycoris_network(pipeline, path, seed, **LYCORIS[kind]), scale)
        specs.append(f"{path}:{scale}")
    assert max(errors_against(pipeline, tiny_model, lora=specs)) < 2e-3
    assert min(errors_against(pipeline, tiny_model, lora=specs[::-1])) > 0.05


@pytest.mark.parametrize("kind", ["dora", "loha", "lokr"])
def test_an_adapter_equals_what_peft_computes(tiny_model, tmp_path, kind):
    pipeline, shared = reference_pipeline(tiny_model), {"r": 3, "alpha": 2, "target_modules": ["q_proj", "fc2"]}
    config = {"dora": random_peft_config(use_dora=True), "loha": LoHaConfig(**shared), "lokr": LoKrConfig(**shared)}
    adapted = get_peft_model(pipeline.text_encoder_2, config[kind])
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data = 0.25 * torch.randn_like(parameter) + (parameter.ndim == 1)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert max(errors_against(pipeline, tiny_model, lora=tmp_path / "adapter_model.safetensors")) < 2e-3
    assert min(errors_against(pipeline, tiny_model)) > 0.05


@torch.no_grad()
def extracted(pipeline, scale, whole=False):
    """Change every tensor of the encoders by `scale` times a difference, and return that with ComfyUI's keys."""
    torch.manual_seed(0)
    tensors = {}
    for tower, encoder in zip(("clip_l", "clip_g"), encoders(pipeline), strict=True):
        for name, parameter in encoder.named_parameters():
            path, _, kind = name.removeprefix("text_model.").rpartition(".")
            key = f"text_encoders.{tower}.transformer.{'' if path == 'text_projection' else 'text_model.'}{path}"
            if parameter.ndim == 1 or whole:
                change = tensors[f"{key}.diff{'_b' if kind == 'bias' else ''}"] = 0.03 * torch.randn_like(parameter)
            else:
                up, down = 0.1 * torch.randn(len(parameter), 4), 0.1 * torch.randn(4, parameter.shape[1])
                change, tensors[f"{key}.lora_up.weight"], tensors[f"{key}.lora_down.weight"] = up @ down, up, down
            parameter.add_(change, alpha=scale)
    return tensors


@pytest.mark.parametrize("whole", [False, True])
def test_a_lora_that_comfyui_extracted_restores_the_model_that_it_came_from(tiny_model, save, whole):
    pipeline = reference_pipeline(tiny_model)
    path = save(extracted(pipeline, 0.8, whole))
    assert max(errors_against(pipeline, tiny_model, lora=f"{path}:0.8")) < 2e-3
    assert min(errors_against(pipeline, tiny_model)) > 0.05


def test_the_identity_follows_the_order_only_across_a_dora(tiny_model, save):
    a, b = (save(lora("kohya", seed), f"{seed}.safetensors") for seed in (1, 2))
    dora = save(lora("kohya") | {FIRST + ".dora_scale": torch.ones(256, 1)})
    assert identity(tiny_model, lora=[a, b, dora]) == identity(tiny_model, lora=[b, a, dora])
    orders = [[a, b, dora], [a, dora, b], [b, dora, a], [dora, a, b]]
    assert len({str(identity(tiny_model, lora=order)) for order in orders}) == len(orders)


def test_the_same_magnitudes_on_the_other_axis_are_another_identity(tiny_model, save):
    key = "lora_te1_text_model_encoder_layers_0_self_attn_q_proj.dora_scale"
    files = [save(lora("kohya") | {key: torch.ones(shape)}, f"{shape}.safetensors") for shape in ((64, 1), (1, 64))]
    assert identity(tiny_model, lora=files[0]) != identity(tiny_model, lora=files[1])
