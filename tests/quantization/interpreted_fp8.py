"""Checks of the fused fp8 path without a GPU. Each needs a process of its own, because Triton decides
between compiling and interpreting when it is imported."""

import sys

import torch
import torch.nn.functional as F

from hachimi_ray.encoder.backends import fp8_kernels
from tests.quantization.conftest import relative


def interpret(model):
    from hachimi_ray.checkpoint.opening import open_checkpoint
    from hachimi_ray.encoder.backends.fp8 import Fp8Tower, fuse_fp8
    from hachimi_ray.encoder.quantize.calibration import quantizing, run_calibration
    from hachimi_ray.encoder.quantize.samples import choose_sample
    from hachimi_ray.models.clip import ACTIVATIONS
    from hachimi_ray.models.loading import load_model
    from hachimi_ray.options import ModelOptions
    from hachimi_ray.text.clip_windows import ClipWindower

    torch.manual_seed(0)
    x, update, gain, offset = torch.randn(19, 300), torch.randn(19, 300), 200 * torch.randn(300), torch.randn(300)
    for name, activate in (*ACTIVATIONS.items(), (None, torch.clone)):
        exact = (activate(x) * gain + offset).clamp(-448, 448)
        assert relative(fp8_kernels.cast(x, gain, offset, name, torch.float32), exact) < 1e-3
    total = x + update
    exact = F.layer_norm(total, (300,), gain, offset, 0.1).clamp(-448, 448)
    assert relative(fp8_kernels.add_norm(x, update, gain, offset, 0.1, torch.float32), exact) < 1e-5
    assert torch.equal(x, total)

    # The interpreter's own rounding to fp8 is not the hardware's, so torch does that last step.
    for name in ("cast", "add_norm"):
        kernel = getattr(fp8_kernels, name)
        setattr(fp8_kernels, name, lambda *a, k=kernel: k(*a, dtype=torch.float32).to(torch.float8_e4m3fn))
    cpu, checkpoint = torch.device("cpu"), open_checkpoint(ModelOptions(model=model, layer=-3))
    observed = run_calibration(checkpoint, choose_sample(ClipWindower(checkpoint.tokenizers), [], 1), cpu)
    ids, exact = observed.reference.ids[:, 1], (observed.reference.hidden[..., 64:], observed.reference.pooled)
    stored = checkpoint.towers[1]
    tower = load_model(stored, torch.float16, cpu, quantizing(stored, "fp8", observed.calibration("fp8")))
    fused = fuse_fp8(tower)
    assert isinstance(fused, Fp8Tower)
    (hidden, pooled), (plain_hidden, plain_pooled) = fused(ids), tower(ids)
    assert torch.equal(hidden[:, 0], plain_hidden[:, 0])
    assert relative(hidden[:, 1:], exact[0]) < 1.1 * relative(plain_hidden[:, 1:], exact[0])
    assert relative(pooled, exact[1]) < 1.3 * relative(plain_pooled, exact[1])
    alike = ids[[0, 0, 0]]
    alike[1:, 3] += 1
    for shared, whole in zip(fused(alike, 2 * 76), fused(alike), strict=True):
        assert relative(shared, whole) < 1e-3


def compile_ahead(model):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    norm = {"ADD": True, "WIDTH": 1280, "PADDED": 2048}
    cast = {"LINEAR": 1.6, "CUBIC": 0.07, "WIDTH": 5120, "TILE_ROWS": 16, "TILE_COLUMNS": 256}
    for kernel, types, constants, architecture, warps in (
        (fp8_kernels.add_norm_kernel, ["*fp16", "*fp16", "*fp32", "*fp32", "*fp8e4nv", "fp32"], norm, 89, 4),
        (fp8_kernels.cast_kernel, ["*fp16", "*fp32", "*fp32", "*fp8e4nv", "i32"], cast, 90, 8),
    ):
        signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind[0] == "*"}
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
        ptx = triton.compile(source, target=target, options={"num_warps": warps}).asm["ptx"]
        assert "cvt.rn.satfinite.e4m3x2" in ptx, "the cast is not the hardware's"
        assert "ld.global.v4" in ptx, "the kernel does not load 16 bytes at a time"


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_ahead}[sys.argv[1]](sys.argv[2])
