"""Validates, reads and fingerprints a language model's tensors in a checkpoint's files."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.encoders.config import POSITION_BIAS, LanguageConfig
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.stored_tower import missing_tensor, remembered_digest, tensor_digest, without_fp8
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

_WEIGHT_SCALES = ("scale_weight", "weight_scale")  # of ComfyUI's scaled fp8, in its older and its newer form
_IGNORED = ("scale_input", "input_scale", "comfy_quant", "inv_freq")  # none of these changes a weight
_WAN_BLOCK = {
    "layer.0.layer_norm.weight": "norm1.weight",
    **{f"layer.0.SelfAttention.{name}.weight": f"attn.{name}.weight" for name in "qkvo"},
    POSITION_BIAS: "pos_embedding.embedding.weight",
    "layer.1.layer_norm.weight": "norm2.weight",
    "layer.1.DenseReluDense.wi_0.weight": "ffn.gate.0.weight",
    "layer.1.DenseReluDense.wi_1.weight": "ffn.fc1.weight",
    "layer.1.DenseReluDense.wo.weight": "ffn.fc2.weight",
}
# For each scheme: what the blocks' keys start with, the possible keys of the embedding, and that of the final norm.
_SCHEMES = {
    "t5": ("encoder.block.", ("encoder.embed_tokens.weight", "shared.weight"), "encoder.final_layer_norm.weight"),
    "wan": ("blocks.", ("token_embedding.weight",), "norm.weight"),
    "qwen": ("layers.", ("embed_tokens.weight",), "norm.weight"),
}


@dataclass(frozen=True)
class LanguageKeys:
    """The keys of one language model's tensors in its files."""

    scheme: Literal["t5", "wan", "qwen"]
    prefix: str
    files: dict[str, TensorFile]  # by the file's own key

    @property
    def block_prefix(self) -> str:
        return self.prefix + _SCHEMES[self.scheme][0]

    def key(self, name: str) -> str:
        """The key for one of the names in `LanguageConfig.tensor_shapes`."""
        _, embeddings, final_norm = _SCHEMES[self.scheme]
        if name == "embedding.weight":
            keys = [self.prefix + key for key in embeddings]
            return next((key for key in keys if key in self.files), keys[-1])
        if name == "final_norm.weight":
            return self.prefix + final_norm
        _, index, own = name.split(".", 2)
        return f"{self.block_prefix}{index}.{_WAN_BLOCK[own] if self.scheme == 'wan' else own}"


@dataclass(frozen=True)
class StoredLanguageModel:
    config: LanguageConfig
    keys: LanguageKeys
    origin: str

    @property
    def files(self) -> dict[str, TensorFile]:
        return self.keys.files

    def check(self, penultimate: bool) -> None:
        """Raise unless every needed tensor is present and has the right shape, and the blocks have no other."""
        title, shapes = TITLES[self.config.kind], self.config.tensor_shapes(penultimate)
        known = {self.keys.key(name) for name in self.config.tensor_shapes(False)}
        for key in self.files:
            is_known = key in known or key.endswith((*_WEIGHT_SCALES, *_IGNORED))
            if key.startswith(self.keys.block_prefix) and not is_known:
                raise CheckpointError(
                    f"{self.origin} has the tensor {key}, which {title} of this size does not have. It is another "
                    "model, or is quantized in a form that is not supported. Use a bf16, fp16 or scaled fp8 file."
                )
        for name, shape in shapes.items():
            if (key := self.keys.key(name)) not in self.files:
                raise missing_tensor(self.origin, key, self.config.kind)
            if (found := self.files[key].shapes[key]) != shape:
                raise CheckpointError(
                    f"{self.origin}: the tensor {key} has shape {list(found)}, where {title} of this size has "
                    f"{list(shape)}. If the file is quantized, use a bf16, fp16 or scaled fp8 one."
                )

    def read(self, name: str) -> "Tensor":
        key = self.keys.key(name)
        tensor = self.files[key].read(key)
        if not tensor.is_floating_point():
            raise CheckpointError(f"{self.origin}: {key} holds {tensor.dtype} values. Use a bf16, fp16 or fp8 file.")
        scales = [key.removesuffix("weight") + suffix for suffix in _WEIGHT_SCALES if key.endswith(".weight")]
        if scale_key := next((each for each in scales if each in self.files), None):
            scale = self.files[scale_key].read(scale_key)
            if not scale.is_floating_point() or scale.numel() != 1:
                raise CheckpointError(
                    f"{self.origin}: {scale_key} is not one scale for the whole tensor, which is the only form of "
                    "scaled fp8 that is supported. Use the bf16 or fp16 file."
                )
            return tensor.float().mul_(scale.float().reshape(()))
        return without_fp8(tensor)

    def fingerprint(self, penultimate: bool) -> str:
        """A hash of the tensors in use and of the settings that affect the output, whatever the files' layout."""
        config, names = asdict(self.config), list(self.config.tensor_shapes(penultimate))

        def compute() -> str:
            titles = {name: f"{self.origin}: the tensor {self.keys.key(name)}" for name in names}
            return digest([config, {name: tensor_digest(self.read(name), title) for name, title in titles.items()}])

        return remembered_digest(["language model", config, self.keys.prefix, names], self.files, compute)
