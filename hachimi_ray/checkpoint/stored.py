"""One text encoder in a checkpoint's files: checking its tensors, and reading them with its adapters merged in."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.adapters.inversion import Inversion
from hachimi_ray.checkpoint.adapters.lora import Lora
from hachimi_ray.checkpoint.adapters.lora_file import Target
from hachimi_ray.checkpoint.built_tokenizers import embedded_sentencepiece
from hachimi_ray.checkpoint.configs import Config, Shape
from hachimi_ray.checkpoint.formats.files import read_bytes, values_digest
from hachimi_ray.checkpoint.formats.folder_layout import SENTENCEPIECE
from hachimi_ray.checkpoint.formats.quantized import (
    ADVICE,
    CodedRows,
    checked_pieces,
    decode,
    is_quantizers_part,
    quantized_form,
)
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS, Slot
from hachimi_ray.text.clip_tokenizer import ROWS

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_IGNORED = ("scale_input", "input_scale", "inv_freq")  # none of these changes a weight
_LONG_CLIP_ROWS = 248


@dataclass(frozen=True)
class StoredEncoder:
    """An encoder as a family uses it. Each access reads from its files, which keeps memory use low."""

    slot: Slot  # with the layer that was chosen
    config: Config  # as its files have it
    table: KeyTable  # without files in a quantized folder
    origin: str  # its file or folder, for messages
    is_in_folder: bool = False  # whether its files are a folder that transformers can read
    tokenizer: Any = field(default=None, repr=False)  # a TokenizerData for CLIP, and otherwise a LanguageTokenizer
    tokenizer_folder: Path | None = None
    loras: tuple[Lora, ...] = field(default=(), repr=False)  # in the order of merging
    inversions: tuple[Inversion, ...] = field(default=(), repr=False)

    @property
    def depth(self) -> int:
        """The number of blocks that run before the last hidden state is taken."""
        return self.slot.layers[-1] if self.slot.layers else self.config.layers + 1 + (self.slot.layer or -1)

    @property
    def depths(self) -> tuple[int, ...]:
        """The same for each hidden state that is taken."""
        return self.slot.layers or (self.depth,)

    @property
    def blocks(self) -> int:
        """The number of blocks that run at all."""
        return self.config.layers if self.slot.pooled else self.depth

    @property
    def shapes(self) -> dict[str, Shape]:
        """The tensors in use, as the files should have them."""
        return self.config.tensor_shapes(self.blocks, normed=self.slot.normed or bool(self.slot.pooled))

    @property
    def extended_config(self) -> Config:
        """The config with the rows that textual inversions add to the vocabulary."""
        return replace(self.config, vocab=max(self.config.vocab, self.tokenizer.size))

    @property
    def lora_target(self) -> Target:
        return Target(self.slot.kind, self.config, frozenset(self.shapes))

    def at_layer(self, layer: int | None, option: str) -> "StoredEncoder":
        """The encoder at this layer, or at its slot's, after checking that the files have the tensors for that."""
        chosen = replace(self, slot=replace(self.slot, layer=layer)) if layer and self.slot.layer else self
        if chosen.depth < 1:
            raise CheckpointError(
                f"{option} {chosen.slot.layer} is out of range: this model's {self.slot.title} encoder has "
                f"{self.config.layers} layers, so the lowest is -{self.config.layers}."
            )
        chosen._refuse_unknown_tensors()
        chosen._require_tensors()
        return chosen

    def sentencepiece(self) -> bytes | None:
        """The SentencePiece model of a T5 or umT5, if its tokenizer's folder or its own files have one."""
        if self.tokenizer_folder and (path := self.tokenizer_folder / SENTENCEPIECE).exists():
            return read_bytes(path)
        return embedded_sentencepiece(self.table)

    def is_quantized(self, name: str) -> bool:
        """Whether the tensor is decoded from codes and scales."""
        return any(quantized_form(self.table.files, key) for key in self.table.keys(name) if key in self.table.files)

    def read(self, name: str, dtype: "torch.dtype | None" = None) -> "Tensor":
        """A tensor under our model's name for it, with the adapters merged in.

        If it will be converted to `dtype`, passing that saves a quantized one from being in memory in fp32.
        """
        import torch

        tensor = self.read_bare(name, None if self._is_adapted(name) else dtype)
        if name == "token_embedding.weight" and self.inversions:
            parts = [tensor, *(each.read(self.slot.kind) for each in self.inversions)]
            same = all(part.dtype == tensor.dtype for part in parts)
            tensor = torch.cat(parts if same else [part.float() for part in parts])
        for lora in self.loras:
            tensor = lora.merge(self.slot.kind, name, tensor)
        return tensor

    def read_bare(self, name: str, dtype: "torch.dtype | None" = None) -> "Tensor":
        import torch

        parts = [self._decoded(key, dtype) for key in self.table.keys(name)]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return tensor.T.contiguous() if self.table.is_transposed(name) else tensor

    def digest(self, name: str) -> str:
        """The hash of a tensor without adapters. A quantized one is never in memory whole."""
        keys = self.table.keys(name)
        what = f"{self.origin}: the tensor {' or '.join(keys)}"
        is_as_stored = len(keys) == 1 and not self.table.is_transposed(name)
        form = quantized_form(self.table.files, keys[0]) if is_as_stored else None
        return values_digest(checked_pieces(form, what) if form else [self.read_bare(name)], what)

    def coded_table(self) -> CodedRows | None:
        """A language model's token table as its file's codes, if it is quantized row by row."""
        form = None if self.slot.is_clip else quantized_form(self.table.files, *self.table.keys("embedding.weight"))
        return form.coded_rows() if form and form.coded_rows and not self._is_adapted("embedding.weight") else None

    def _is_adapted(self, name: str) -> bool:
        return any((self.slot.kind, name) in lora.updates for lora in self.loras)

    def _decoded(self, key: str, dtype: "torch.dtype | None") -> "Tensor":
        import torch

        if form := quantized_form(self.table.files, key):
            return decode(form, dtype or torch.float32, f"{self.origin}: {key}")
        tensor = self.table.files[key].read(key)
        if not tensor.is_floating_point():
            raise CheckpointError(f"{self.origin}: {key} holds {tensor.dtype} values, and has no scales. {ADVICE}")
        # torch supports few operations in fp8, and bf16 represents every fp8 value exactly.
        return tensor.bfloat16() if tensor.itemsize == 1 else tensor

    def _refuse_unknown_tensors(self) -> None:
        """Merged CLIP checkpoints often hold stray tensors. In a language model's blocks, one changes the meaning."""
        table, files = self.table, self.table.files
        own = [key for name in self.config.tensor_shapes() for key in table.keys(name)]
        forms = [form for key in own if key in files and (form := quantized_form(files, key))]
        known = {*own, *(part for form in forms for part in form.parts)}
        layers = (table.block_prefix, *(key.removesuffix("weight") for key in own if key.endswith(".weight")))
        for key in files:
            if not key.startswith(layers) or key in known or key.endswith(_IGNORED):
                continue
            if is_quantizers_part(key.removeprefix(table.prefix)):
                raise CheckpointError(f"{self.origin} is quantized in a form that is not supported ({key}). {ADVICE}")
            if not self.slot.is_clip and key.startswith(table.block_prefix):
                raise CheckpointError(
                    f"{self.origin} has the tensor {key}, which {self.slot.title} of this size does not have. It is "
                    f"another model, or is quantized in a form that is not supported. {ADVICE}"
                )

    def _require_tensors(self) -> None:
        table, title = self.table, self.slot.title
        for name, (rows, *rest) in self.shapes.items():
            keys = table.keys(name)
            shape = [rows // len(keys), *rest][:: -1 if table.is_transposed(name) else 1]
            for key in keys:
                if key not in table.files:
                    raise missing_tensor(self.origin, key, self.slot.kind)
                found = list(table.shape(key))
                if name == "position_embedding.weight" and found == [_LONG_CLIP_ROWS, *rest]:
                    raise CheckpointError(
                        f"{self.origin} has a Long-CLIP encoder in the place of {title}: it takes {_LONG_CLIP_ROWS} "
                        f"tokens instead of {ROWS}, which is not supported. Use a checkpoint with the standard "
                        "encoder, and --max-windows for long prompts."
                    )
                if found != shape:
                    raise CheckpointError(
                        f"{self.origin}: the tensor {key} has shape {found}, where the {title} encoder of this size "
                        f"has {shape}. It is another model, or is quantized in a form that is not supported."
                    )


def missing_tensor(origin: str, key: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{origin} lacks the tensor {key}, which the {KINDS[kind].title} encoder needs. "
        "Use a complete copy of the checkpoint."
    )
