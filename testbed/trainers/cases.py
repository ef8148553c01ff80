"""For each family, the trainer's own way to cache a dataset's text, and the same with `hachimi cache`.

All commands run in one folder, in which `make` has written `models/` and `link_tokenizers` the tokenizers.
"""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
# Where the trainers look for tokenizers before they ask the Hub, and which family's folder has each.
_TOKENIZERS = {
    "tokenizers/openai_clip-vit-large-patch14": "flux1/tokenizer",
    # kohya sets this one's pad id to 0 itself, so it does not pad with "!" and split it off as SDXL's second does.
    "tokenizers/laion_CLIP-ViT-bigG-14-laion2B-39B-b160k": "flux1/tokenizer",
    "tokenizers/google_t5-v1_1-xxl": "flux1/tokenizer_2",
    "Wan-AI/Wan2.1-T2V-14B/google/umt5-xxl": "wan/tokenizer",
    "Tongyi-MAI/Z-Image/tokenizer": "z-image/tokenizer",
    "Qwen/Qwen-Image/tokenizer": "qwen-image/tokenizer",
    "Qwen/Qwen3-4B": "z-image/tokenizer",
    "Qwen/Qwen3-VL-4B-Instruct": "z-image/tokenizer",
    "anima/tokenizer": "z-image/tokenizer",
    "anima/t5_tokenizer": "flux1/tokenizer_2",
}


class Case(NamedTuple):
    trainer: str
    script: str
    settings: dict[str, Any]  # of kohya's training config, or the flags of musubi-tuner's script
    options: tuple[str, ...] = ()  # what `hachimi cache` needs beside the config

    def own_command(self, config: Path) -> list[str]:
        """For `run`."""
        script = str(Path(os.environ[f"{self.trainer.upper()}_DIR"], self.script).absolute())
        if self.trainer == "kohya":
            return ["cache", script, f"--config_file={config}"]
        return [script, f"--dataset_config={config}", *(f"--{key}={value}" for key, value in self.settings.items())]

    def our_command(self, config: Path) -> list[str]:
        return ["cache", str(config), *self.options, "--precision=fp32"]


def _kohya(script: str, model: str, *files: str, options: tuple[str, ...] = (), **more: Any) -> Case:
    settings = {"pretrained_model_name_or_path": f"models/{model}.safetensors", "tokenizer_cache_dir": "tokenizers"}
    settings |= {name: f"models/{name}.safetensors" for name in files}
    flags = ("cache_text_encoder_outputs", "cache_text_encoder_outputs_to_disk", "network_train_unet_only", "sdpa")
    return Case("kohya", f"{script}_train_network.py", settings | dict.fromkeys(flags, True) | more, options)


def _musubi(script: str, family: str, flag: str, file: str, tokenizer: str, **more: str) -> Case:
    options = (f"--model=models/{file}", f"--family={family}", f"--tokenizer={tokenizer}")
    return Case("musubi", f"{script}_cache_text_encoder_outputs.py", {flag: f"models/{file}", **more}, options)


_FLUX, _SD3 = ("clip_l", "t5xxl", "ae"), ("clip_l", "clip_g", "t5xxl")
CASES = {
    "sdxl": _kohya("sdxl", "sdxl"),
    "sdxl-225": _kohya("sdxl", "sdxl", max_token_length=225),
    "flux1": _kohya("flux", "flux1-dev", *_FLUX),
    "flux1-masked": _kohya("flux", "flux1-dev", *_FLUX, apply_t5_attn_mask=True, t5xxl_max_token_length=128),
    "sd3": _kohya("sd3", "sd3", *_SD3),
    "sd3-masked": _kohya("sd3", "sd3", *_SD3, apply_t5_attn_mask=True, apply_lg_attn_mask=True),
    "chroma": _kohya("flux", "chroma", "t5xxl", "ae", model_type="chroma", apply_t5_attn_mask=True),
    "anima": _kohya(
        "anima",
        "anima",
        "qwen3",
        options=("--tokenizer=anima",),
        vae="models/qwen_image_vae.safetensors",
        caption_dropout_rate=0.25,
    ),
    "flux1-schnell": _kohya("flux", "flux1-schnell", *_FLUX),
    "wan": _musubi("wan", "wan", "t5", "umt5.pth", "Wan-AI/Wan2.1-T2V-14B/google/umt5-xxl"),
    "z-image": _musubi("zimage", "z-image", "text_encoder", "qwen3.safetensors", "Tongyi-MAI/Z-Image"),
    "qwen-image": _musubi("qwen_image", "qwen-image", "text_encoder", "qwen2_5_vl.safetensors", "Qwen/Qwen-Image"),
    "flux2-klein": _musubi(
        "flux_2", "flux2-klein", "text_encoder", "qwen3.safetensors", "Qwen/Qwen3-4B", model_version="klein-4b"
    ),
    "krea2": _musubi(
        "krea2", "krea2", "text_encoder", "qwen3_vl.safetensors", "Qwen/Qwen3-VL-4B-Instruct", text_encoder_dtype="fp32"
    ),
}


def link_tokenizers(folder: Path, families: Path) -> None:
    """`families` has a folder for each family, with its real tokenizers."""
    for name, real in _TOKENIZERS.items():
        files = list((families / real).iterdir())
        if real.startswith("z-image"):  # musubi-tuner's slow tokenizer needs these, which every Qwen has alike
            files += [families / "qwen-image/tokenizer" / file for file in ("vocab.json", "merges.txt")]
        (folder / name).mkdir(parents=True)
        for file in files:
            (folder / name / file.name).symlink_to(file.absolute())


def as_toml(settings: dict[str, Any]) -> str:
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def run(trainer: str, folder: Path, *commands: list[str]) -> None:
    """Runs commands of `tiny_kohya` or `tiny_musubi` offline, in one process of the trainer's own Python."""
    checkout, python = (os.environ[f"{trainer.upper()}_{part}"] for part in ("DIR", "PYTHON"))
    path = os.pathsep.join(str(each.absolute()) for each in (Path(checkout), Path(checkout, "src"), ROOT))
    words = [word for command in commands for word in ("--then", *command)]
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [python, "-m", f"testbed.trainers.tiny_{trainer}", *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{trainer} failed:\n{done.stderr[-6000:]}")
