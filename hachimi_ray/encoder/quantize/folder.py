"""The self-contained folder that `hachimi quantize` writes and `--model` loads.

hachimi.json              format version, sizes, identity, fidelity report, the files' checksums
<kind>.safetensors        the state dict of an encoder
<kind>.<n>.safetensors    that of a language model's block, so that the model is never in memory twice
calibration.safetensors   copied into stores, so that a run can continue from the original checkpoint
reference.safetensors     without a language model: built-in windows and their unquantized output, for each run's report
*tokenizer*/
"""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from hachimi_ray.checkpoint.formats.folder_layout import (
    QUANTIZED_FORMAT,
    QUANTIZED_INDEX,
    QUANTIZED_REMEDY,
    TOKENIZER_FILES,
)
from hachimi_ray.checkpoint.tokenizer_files import write_tokenizer
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs
from hachimi_ray.errors import CheckpointError
from hachimi_ray.models.clip import Tower
from hachimi_ray.models.loading import empty_model, linear_names
from hachimi_ray.models.text_model import TextModel
from hachimi_ray.quantization.methods import LINEARS
from hachimi_ray.quantization.rotation import RotatedInt8Linear

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.stored import StoredEncoder
    from hachimi_ray.encoder.identity import EncoderSpec


def write_folder(
    out: Path,
    spec: EncoderSpec,
    checkpoint: Checkpoint,
    build: Callable[[StoredEncoder], TextModel],
    reference: HeldOutOutputs | None,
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

        for stored in checkpoint.encoders:
            for name, state in _states(stored, build(stored)):
                write(name, safetensors.torch.save(state))
        write("calibration", spec.calibration or b"")
        if reference:
            outputs = {name: getattr(reference, name) for name in ("ids", "hidden", "pooled")}
            write("reference", safetensors.torch.save({k: v for k, v in outputs.items() if v is not None}))
        _write_tokenizers(draft, checkpoint)
        family, configs = checkpoint.family, [dataclasses.asdict(each.extended_config) for each in checkpoint.encoders]
        # The first release takes any "towers" for SDXL's, so the other families' encoders have another name.
        named = {"family": family.name, "encoders": configs, "max_length": checkpoint.max_length}
        description = {
            "format_version": QUANTIZED_FORMAT,
            **(named if family.is_recorded else {"towers": configs}),
            "layer": checkpoint.encoders[0].slot.layer,
            "identity_parts": checkpoint.identity_parts,
            "random_weights": checkpoint.random_weights,
            "quantization": {
                "method": spec.method,
                "calibration": spec.parts["calibration"],
                "fidelity": (spec.fidelity or {}) | {"worst": []},  # which would quote the user's prompts
                "held_out_prompts": reference.prompts if reference else [],
                "checksums": checksums,
            },
        }
        (draft / QUANTIZED_INDEX).write_text(json.dumps(description, indent=2) + "\n")
        os.replace(draft, out)


def _states(stored: StoredEncoder, model: TextModel) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each of the encoder's files, by name."""
    kind = stored.slot.kind
    if stored.slot.is_clip:
        for linear in (each for each in model.blocks.modules() if isinstance(each, nn.Linear)):
            linear.weight.data = _narrowest(linear.weight)
        yield kind, model.state_dict()
        return
    for n, block in enumerate(model.blocks):
        yield f"{kind}.{n}", {name: tensor.contiguous() for name, tensor in block.state_dict().items()}
    yield kind, {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("blocks.")}


def _narrowest(tensor: Tensor) -> Tensor:
    """In 16 bits, if that loses nothing."""
    narrow = (tensor.to(dtype) for dtype in (torch.float16, torch.bfloat16))
    return next((each for each in narrow if each.to(tensor.dtype).equal(tensor)), tensor)


def _write_tokenizers(out: Path, checkpoint: Checkpoint) -> None:
    for tower in checkpoint.towers:
        write_tokenizer(tower.tokenizer, out / tower.slot.folder("tokenizer"))
    language, for_ids = checkpoint.language, checkpoint.family.id_tokenizer
    copied = {language.slot.folder("tokenizer"): language.tokenizer_folder} if language else {}
    for name, source in (copied | ({for_ids[1]: checkpoint.id_tokenizer_folder} if for_ids else {})).items():
        assert source is not None
        (out / name).mkdir()
        for file in (file for file in TOKENIZER_FILES if (source / file).exists()):
            shutil.copyfile(source / file, out / name / file)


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


def read_model(checkpoint: Checkpoint, stored: StoredEncoder, dtype: torch.dtype, device: torch.device) -> Any:
    """The encoder's `TextModel`, with everything that is not quantized in `dtype`."""

    def read(name: str) -> dict[str, Tensor]:
        return {key: value.to(device) for key, value in safetensors.torch.load(read_file(checkpoint, name)).items()}

    kind, method = stored.slot.kind, checkpoint.quantization["method"]
    if stored.slot.is_clip:
        model = restore_tower(stored, None if checkpoint.language else method, read(kind))
    else:
        model = empty_model(stored)
        model.load_state_dict(read(kind), strict=False, assign=True)
        for n, block in enumerate(model.blocks):
            state = read(f"{kind}.{n}")
            _restore_linears(block, RotatedInt8Linear if method == "int8" else LINEARS[method], state)
            block.load_state_dict(state, strict=False, assign=True)
            model.set_block_precision(block, dtype)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise CheckpointError(f"{checkpoint.quantized} lacks layers that its hachimi.json lists. {QUANTIZED_REMEDY}")
    model.set_precision(dtype)
    return model


def restore_tower(stored: StoredEncoder, method: str | None, state: Mapping[str, Tensor]) -> Tower:
    """Rebuild a tower from its `state_dict()`. Tensors that the state lacks stay on the meta device."""
    tower: Tower = empty_model(stored)
    if method:
        _restore_linears(tower.blocks, LINEARS[method], _below("blocks", state))
    tower.load_state_dict(state, strict=False, assign=True)
    return tower


def _restore_linears(
    module: nn.Module, quantized: Callable[[int, Mapping[str, Tensor]], nn.Module], state: Mapping[str, Tensor]
) -> None:
    for name in linear_names(module):
        if own := _below(name, state):
            module.set_submodule(name, quantized(module.get_parameter(f"{name}.weight").shape[1], own))


def _below(path: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{path}."): value for key, value in state.items() if key.startswith(f"{path}.")}
