"""Builds a back end with more LoRAs or another layer, which shares a loaded one's weights and never writes to them.

A plain LoRA stays unmerged, as two thin matrix multiplications beside the shared weight. Any other changed tensor is
read from the checkpoint again and merged. So is a block of CLIP that the loaded model lacks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor, nn

from hachimi_ray.checkpoint.adapters.lora import Lora, LowRank, low_rank_terms
from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.encoder.backends.cpu import pack_weight, product
from hachimi_ray.encoder.backends.cuda import FusedTower
from hachimi_ray.errors import InputError
from hachimi_ray.families.family import Backend
from hachimi_ray.hardware.probe import available_memory
from hachimi_ray.models.clip import ACTIVATIONS, LAYERS, Block, Tower
from hachimi_ray.models.coded_table import CodedTable
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.language import LanguageModel, RmsNorm, sharing
from hachimi_ray.text.clip_tokenizer import ROWS

_NORMS = ("norm1", "norm2")
_EMBEDDINGS = ("token_embedding", "position_embedding")
_SPARE_BYTES = 1 << 30  # that merging must leave for the batches

Step = Callable[[Tensor], Tensor]  # applies one layer to the start row, in fp32
Trace = tuple[Tensor, Tensor]  # the loaded model's start row before and after that layer


class Adapted(NamedTuple):
    backend: Backend
    nbytes: int  # of the tensors that it does not share


class AdaptedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, terms: Sequence[LowRank] = ()) -> None:
        super().__init__()
        self.weight, self.bias, self.terms = weight, bias, terms

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        return product(rows, self.weight, self.bias, self.low_rank(rows)).unflatten(0, x.shape[:-1])

    def low_rank(self, rows: Tensor) -> Tensor | None:
        if not self.terms:
            return None
        inputs = rows.to(self.terms[0].down.dtype)
        result = inputs.new_zeros(len(rows), self.weight.shape[0])
        for outputs, up, down, scale in self.terms:
            result[:, outputs].addmm_(F.linear(inputs, down), up.T, alpha=scale)
        return result.to(rows.dtype)


class PlusLowRank(nn.Module):
    """A language model's layer, whatever its kernel, and the LoRAs that add to all of its outputs."""

    def __init__(self, layer: nn.Module, terms: Sequence[LowRank]) -> None:
        super().__init__()
        self.layer, self.terms = layer, terms

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.to(self.terms[0].down.dtype)  # [rows, in]
        result = self.layer(x).to(inputs.dtype)
        for _, up, down, scale in self.terms:
            result.addmm_(F.linear(inputs, down), up.T, alpha=scale)
        return result.to(x.dtype)


class AdaptedBackends:
    """Those that a loaded model keeps ready, within a bound in bytes. The latest stays whatever its size.

    Only one thread at a time may call `get`.
    """

    def __init__(self, base: Encoders, most_bytes: int) -> None:
        self._base, self._most_bytes = base, most_bytes
        self._kept: LRUCache[str, Adapted] = LRUCache(math.inf, getsizeof=lambda each: each.nbytes)

    @property
    def nbytes(self) -> int:
        return int(self._kept.currsize)

    def get(self, identity: str, checkpoint: Checkpoint) -> Backend:
        if identity not in self._kept:
            self._trim(keep=0)  # so that two oversized ones are never in memory together
            self._kept[identity] = adapt(self._base, checkpoint)
            self._trim(keep=1)
        return self._kept[identity].backend

    def _trim(self, keep: int) -> None:
        while self.nbytes > self._most_bytes and len(self._kept) > keep:
            self._kept.popitem()


def adapt(base: Encoders, checkpoint: Checkpoint) -> Adapted:
    """`checkpoint` is the result of `adapted` on the checkpoint that `base` was loaded from."""
    loaded = (each.tower if isinstance(each, FusedTower) else cast(Tower, each) for each in base.towers)
    builders = [_Builder(*pair, checkpoint.added_loras) for pair in zip(loaded, checkpoint.towers, strict=True)]
    backend = sharing(base)
    backend.towers = nn.ModuleList(builder.tower() for builder in builders)
    nbytes = sum(builder.nbytes for builder in builders)
    if stored := checkpoint.language:
        backend.language, more = _language_model(cast(LanguageModel, base.language), stored, checkpoint.added_loras)
        nbytes += more
    return Adapted(backend, nbytes)


def _language_model(base: LanguageModel, stored: StoredEncoder, loras: Sequence[Lora]) -> tuple[LanguageModel, int]:
    """The model with the LoRAs' layers replaced, and the bytes that those take."""
    kind, shapes, nbytes = stored.slot.kind, stored.shapes, 0
    precision = next(each.dtype for each in base.blocks.modules() if isinstance(each, RmsNorm))
    layers: dict[str, nn.Module] = {}
    for name in sorted({name for lora in loras for own, name in lora.updates if own == kind}):  # a bias comes first
        path, _, parameter = name.rpartition(".")
        layer = layers.get(path) or base.get_submodule(path)
        if isinstance(layer, CodedTable):  # the merged table has no codes, so it takes the place of a plain one
            layer = nn.Embedding.from_pretrained(torch.zeros((), device=layer.codes.device).expand(shapes[name]))
        loaded: Tensor = getattr(layer, parameter)
        is_table = isinstance(layer, nn.Embedding)  # loading leaves one as narrow as its file has it
        if not is_table and (terms := low_rank_terms(loras, kind, name, shapes[name])):
            keep = partial(Tensor.to, device=loaded.device, dtype=_low_rank_dtype(loaded.dtype))
            terms = [each._replace(up=keep(each.up), down=keep(each.down)) for each in terms]
            layers[path] = PlusLowRank(layer, terms)
            nbytes += sum(each.up.nbytes + each.down.nbytes for each in terms)
            continue
        if loaded.is_cpu and available_memory() < _SPARE_BYTES + 8 * loaded.numel():  # two copies in fp32
            raise InputError(
                f"There is too little memory for a second copy of the layers of {stored.slot.title} that these loras "
                "change. Only a plain LoRA needs none. Start the server with them as --lora."
            )
        merged = stored.read(name).to(loaded.device, precision if is_table else loaded.dtype)
        layers[path], nbytes = sharing(layer), nbytes + merged.nbytes
        if loaded.is_mkldnn:
            setattr(layers[path], parameter, pack_weight(merged, ROWS - 1))
        else:
            setattr(layers[path], parameter, nn.Parameter(merged, False))
    return base.with_layers(layers) if layers else base, nbytes


def _low_rank_dtype(dtype: torch.dtype) -> torch.dtype:
    # Rounding both factors and their product to bf16 would add a quarter to the encoder's error.
    return torch.float32 if dtype == torch.bfloat16 else dtype


class _Builder:
    """Adapts one tower, and counts the bytes that this takes."""

    def __init__(self, base: Tower, stored: StoredEncoder, loras: Sequence[Lora]) -> None:
        self._base, self._stored, self._loras = base, stored, loras
        self._device, self._dtype = base.start_hidden.device, base.layers()[0].start_qkv.dtype
        self._changed = {name for lora in self._loras for tower, name in lora.updates if tower == base.config.name}
        self.nbytes = 0

    def tower(self) -> Tower:
        base, tower = self._base, sharing(self._base)
        start, blocks = self._embeddings(tower), []
        for n in range(self._stored.blocks):
            block, start = self._block(n, start)
            blocks.append(block)
            if n + 1 == self._stored.depth:
                tower.start_hidden = self._keep(start, base.start_hidden.dtype)
        tower.depth, tower.blocks = self._stored.depth, nn.ModuleList(blocks)
        if base.slot.pooled or base.slot.normed:
            tower.final_norm = self._norm("final_norm", base.final_norm, None)[0]
        if base.config.projection:
            tower.projection = self._linear("projection", base.projection, None)[0]  # type: ignore[assignment]
        return tower

    def _embeddings(self, tower: Tower) -> Tensor:
        """Replace the tower's embeddings if they change, and return the start row."""
        if not any(map(self._changes, _EMBEDDINGS)):
            return tower.layers()[0].start_trace["block"][0]
        tokens, positions = (self._read(f"{name}.weight") for name in _EMBEDDINGS)
        tower.token_embedding = nn.Embedding.from_pretrained(self._keep(tokens, self._dtype))
        tower.position_embedding = nn.Embedding.from_pretrained(self._keep(positions, torch.float32))
        return tokens[self._base.start_id] + positions[0]

    def _block(self, n: int, start: Tensor) -> tuple[Block, Tensor]:
        """The block, and the start row after it."""
        loaded, paths = self._base.layers(), {name: f"blocks.{n}.{name}" for name in (*_NORMS, *LAYERS)}
        base = loaded[min(n, len(loaded) - 1)]  # a block that was never loaded takes only its structure from this one
        trace = base.start_trace if n < len(loaded) else {}
        if not trace:
            self._changed |= {f"{path}.{kind}" for path in paths.values() for kind in ("weight", "bias")}
        changes = any(map(self._changes, paths.values()))
        if not changes and start is trace["block"][0]:
            return base, trace["block"][1]
        block, steps = sharing(base), {}
        for name, path in paths.items():
            build = self._norm if name in _NORMS else self._linear
            layer, steps[name] = build(path, getattr(base, name), trace.get(name))
            if changes:
                setattr(block, name, layer)
        if changes:
            del block.activate  # on a CPU it may be fused into the loaded fc1
            block.activate = ACTIVATIONS[block.activation]
        qkv, start = block.run_start(start, lambda name, x: steps[name](x))
        block.start_qkv = self._keep(qkv, self._dtype)
        return block, start

    def _norm(self, path: str, base: nn.LayerNorm, trace: Trace | None) -> tuple[nn.LayerNorm, Step]:
        if not self._changes(path):
            weight, bias = base.weight.float(), base.bias.float()
            run = partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=base.eps)
            return base, lambda x: trace[1] + (run(x) - run(trace[0])) if trace else run(x)
        norm, weight, bias = sharing(base), self._read(f"{path}.weight"), self._read(f"{path}.bias")
        norm.weight, norm.bias = (nn.Parameter(self._keep(each, base.weight.dtype), False) for each in (weight, bias))
        return norm, partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=base.eps)

    def _linear(self, path: str, base: nn.Linear, trace: Trace | None) -> tuple[AdaptedLinear, Step]:
        name, weight = f"{path}.weight", base.weight
        bias: Tensor | None = base.bias
        terms = low_rank_terms(self._loras, self._base.config.name, name, tuple(weight.shape))
        is_loaded = trace is not None or bias is None  # the projection alone has neither a trace nor a bias
        if not is_loaded or (name in self._changed and not terms):
            merged, exact_bias = self._read(name), None if bias is None else self._read(f"{path}.bias")
            kept = self._keep(merged, self._dtype)
            kept_bias = None if exact_bias is None else self._keep(exact_bias, self._dtype)
            layer = AdaptedLinear(pack_weight(kept, ROWS - 1) if weight.is_mkldnn else kept, kept_bias)
            return layer, partial(F.linear, weight=merged, bias=exact_bias)
        shift = None
        if bias is not None and f"{path}.bias" in self._changed:
            new_bias = self._read(f"{path}.bias")
            shift, bias = new_bias - bias.float(), self._keep(new_bias, self._dtype)
        keep = partial(self._keep, dtype=_low_rank_dtype(self._dtype))
        layer = AdaptedLinear(weight, bias, [each._replace(up=keep(each.up), down=keep(each.down)) for each in terms])

        def step(x: Tensor) -> Tensor:
            # The start row's huge values come from the fp32 trace. Only their change meets the rounded weights.
            assert trace is not None
            change, whole = (each.to(self._dtype)[None] for each in (x - trace[0], x))
            result = trace[1] + product(change, weight, None, layer.low_rank(whole))[0]
            return result if shift is None else result + shift

        return layer, step

    def _changes(self, path: str) -> bool:
        return f"{path}.weight" in self._changed or f"{path}.bias" in self._changed

    def _read(self, name: str) -> Tensor:
        return self._stored.read(name).to(self._device).float()

    def _keep(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        self.nbytes += tensor.numel() * dtype.itemsize
        return tensor.to(self._device, dtype)
