"""The self-contained folder that `hachimi quantize` writes and `--model` loads.

hachimi.json              format version, sizes, identity, fidelity report, the files' checksums
<tower>.safetensors       the state dict of a quantized tower
calibration.safetensors   copied into stores, so that a run can continue from the original checkpoint
reference.safetensors     built-in windows and their unquantized output, for each run's fidelity report
tokenizer*/
"""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hachimi_ray.checkpoint.formats.folder_layout import QUANTIZED_FORMAT, QUANTIZED_INDEX, QUANTIZED_REMEDY
from hachimi_ray.checkpoint.tokenizer_files import write_tokenizer
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs
from hachimi_ray.errors import CheckpointError
from hachimi_ray.models.clip import LAYERS, Tower
from hachimi_ray.models.loading import empty_model
from hachimi_ray.quantization.methods import LINEARS

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.stored import StoredEncoder
    from hachimi_ray.encoder.identity import EncoderSpec


def write_folder(
    out: Path, spec: EncoderSpec, checkpoint: Checkpoint, towers: Iterable[Tower], reference: HeldOutOutputs
) -> None:
    """Write the folder atomically. An existing folder that is not empty is never replaced."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft, checksums = Path(scratch, "draft"), {}
        draft.mkdir()

        def write(name: str, data: bytes) -> None:
            (draft / f"{name}.safetensors").write_bytes(data)
            checksums[name] = xxhash.xxh3_128_hexdigest(data)

        for tower in towers:
            write(tower.config.name, safetensors.torch.save(tower.state_dict()))
        write("calibration", spec.calibration or b"")
        outputs = {"ids": reference.ids, "hidden": reference.hidden, "pooled": reference.pooled}
        write("reference", safetensors.torch.save({name: each for name, each in outputs.items() if each is not None}))
        for stored in checkpoint.towers:
            write_tokenizer(stored.tokenizer, draft / stored.slot.folder("tokenizer"))
        description = {
            "format_version": QUANTIZED_FORMAT,
            "towers": [dataclasses.asdict(stored.extended_config) for stored in checkpoint.towers],
            "layer": checkpoint.towers[0].slot.layer,
            "identity_parts": checkpoint.identity_parts,
            "random_weights": checkpoint.random_weights,
            "quantization": {
                "method": spec.method,
                "calibration": spec.parts["calibration"],
                "fidelity": (spec.fidelity or {}) | {"worst": []},  # which would quote the user's prompts
                "held_out_prompts": reference.prompts,
                "checksums": checksums,
            },
        }
        (draft / QUANTIZED_INDEX).write_text(json.dumps(description, indent=2) + "\n")
        os.replace(draft, out)


def read_file(checkpoint: Checkpoint, name: str) -> bytes:
    assert checkpoint.quantized is not None
    path = checkpoint.quantized / f"{name}.safetensors"
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {QUANTIZED_REMEDY}")
    data = path.read_bytes()
    # Any bytes are valid quantized weights, so a damaged file would otherwise load and silently give wrong results.
    if xxhash.xxh3_128_hexdigest(data) != checkpoint.quantization["checksums"].get(name):
        raise CheckpointError(f"{path} is cut short or changed. {QUANTIZED_REMEDY}")
    return data


def read_reference(checkpoint: Checkpoint) -> HeldOutOutputs:
    outputs = safetensors.torch.load(read_file(checkpoint, "reference"))
    return HeldOutOutputs(prompts=checkpoint.quantization["held_out_prompts"], **outputs)


def read_tower(checkpoint: Checkpoint, stored: StoredEncoder, device: torch.device) -> Tower:
    state = safetensors.torch.load(read_file(checkpoint, stored.slot.kind))
    tower = restore_tower(
        stored, checkpoint.quantization["method"], {name: value.to(device) for name, value in state.items()}
    )
    if any(tensor.is_meta for tensor in tower.state_dict().values()):
        raise CheckpointError(f"{checkpoint.quantized} lacks layers that its hachimi.json lists. {QUANTIZED_REMEDY}")
    return tower


def restore_tower(stored: StoredEncoder, method: str | None, state: Mapping[str, Tensor]) -> Tower:
    """Rebuild a tower from its `state_dict()`. Tensors that the state lacks stay on the meta device."""
    tower: Tower = empty_model(stored)
    for n, block in enumerate(tower.layers()):
        for name in LAYERS:
            prefix = f"blocks.{n}.{name}."
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            if method and own:
                setattr(block, name, LINEARS[method](getattr(block, name).in_features, own))
    tower.load_state_dict(state, strict=False, assign=True)
    return tower
