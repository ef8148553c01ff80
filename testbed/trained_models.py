"""Small trained models in the place of a family's language model. Their outliers show what random weights hide."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from hachimi_ray.errors import HachimiError
from testbed.random_models import generate_family

T5_BASE, T5_SMALL = "google/flan-t5-base", "google/flan-t5-small"  # T5-XXL's architecture and tokenizer
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Qwen2's architecture, but without its biases


def trained_flux(out: Path, repo: str = T5_BASE) -> Path:
    """A FLUX.1 folder with this T5's encoder. Its CLIP-L is tiny and random."""
    source = _download(repo)
    generate_family(out, "flux1")
    tensors = {
        key: value
        for key, value in load_file(source / "model.safetensors").items()
        if key.startswith(("shared.", "encoder.block.", "encoder.final"))
    }
    _replace(out / "text_encoder_2", json.loads((source / "config.json").read_text()), tensors)
    _copy_tokenizer(source, out / "tokenizer_2")
    return out


def trained_qwen_image(out: Path, layers: int = 30) -> Path:
    """A Qwen-Image folder with the first layers of a Llama model."""
    source = _download(LLAMA)
    generate_family(out, "qwen-image")
    config, tensors = (
        json.loads((out / "text_encoder/config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    config |= {key: value for key, value in json.loads((source / "config.json").read_text()).items() if key in config}
    config |= {
        "model_type": "qwen2_5_vl",
        "head_dim": 64,
        "rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]},
    }
    config["num_hidden_layers"] = layers
    tensors = {key: value for key, value in tensors.items() if ".layers." not in key or int(key.split(".")[2]) < layers}
    for key in [key for key in tensors if key.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        tensors[key.removesuffix("weight") + "bias"] = tensors[key].new_zeros(len(tensors[key]))
    _replace(out / "text_encoder", config, tensors)
    _copy_tokenizer(source, out / "tokenizer")
    return out


def _download(repo: str) -> Path:
    try:
        return Path(snapshot_download(repo, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"]))
    except Exception as error:  # the hub's client raises many types of error
        raise HachimiError(f"{repo} is not in the Hugging Face cache, and can't be downloaded") from error


def _replace(folder: Path, config: dict, tensors: dict[str, torch.Tensor]) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _copy_tokenizer(source: Path, folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    for file in source.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
