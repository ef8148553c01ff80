"""A linear layer with NF4 weights, which uses bitsandbytes' layout and kernels."""

import logging
import sys
from types import ModuleType

import torch
from torch import Tensor, nn

from hachimi_ray.quantization.calibration import InputRange
from hachimi_ray.quantization.linear import TINY, QuantizedLinear, Smoothing, balance

BLOCK = 64


def import_bitsandbytes() -> ModuleType:
    """Import bitsandbytes without letting it download a CPU kernel, which could stall a worker."""
    if sys.modules.get("bitsandbytes") is None:
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        kernels, disabled = sys.modules.get("kernels"), logger.disabled
        sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
        try:
            import bitsandbytes  # noqa: F401
        finally:
            del sys.modules["kernels"]
            logger.disabled = disabled
            if kernels is not None:
                sys.modules["kernels"] = kernels
    return sys.modules["bitsandbytes"]


class Int4Linear(QuantizedLinear):
    """`codes` is [out, in / 2] and `scale` [out, in / 64], with `in` padded to whole blocks."""

    @staticmethod
    def smoothing(seen: InputRange, columns: Tensor) -> Smoothing:
        return Smoothing(seen.mean, balance(seen.deviation, columns))

    @staticmethod
    def encode(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
        # bitsandbytes' own quantizer does not accept given scales, so it can't use per-tensor or 16-bit ones.
        levels = import_bitsandbytes().functional.get_4bit_type("nf4", device=weight.device)
        blocks = _whole_blocks(weight).unflatten(1, (-1, BLOCK))
        reach = blocks.abs().amax(2)
        scale = (reach if per_channel else reach.max().expand_as(reach)).clamp_min(TINY).bfloat16()
        codes = torch.bucketize(blocks / scale[..., None], (levels[1:] + levels[:-1]) / 2, out_int32=True)
        codes = codes.to(torch.uint8).flatten(1)
        return codes[:, 0::2] << 4 | codes[:, 1::2], scale

    def decode(self) -> Tensor:
        functional = import_bitsandbytes().functional
        weight = functional.dequantize_4bit(self.codes.view(-1, 1), self._quant_state(torch.float32))
        return weight[:, : self.in_features]

    def multiply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        dtype = dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32
        output = import_bitsandbytes().matmul_4bit(
            _whole_blocks(rows.to(dtype)), self.codes.view(-1, 1), self._quant_state(dtype)
        )
        return output.add_(self.constant)

    def _quant_state(self, dtype: torch.dtype) -> object:
        return import_bitsandbytes().functional.QuantState(
            absmax=self.scale.flatten().float(),
            shape=torch.Size((self.out_features, 2 * self.codes.shape[1])),
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=dtype,
        )


def _whole_blocks(matrix: Tensor) -> Tensor:
    fill = -matrix.shape[1] % BLOCK
    return nn.functional.pad(matrix, (0, fill)) if fill else matrix
