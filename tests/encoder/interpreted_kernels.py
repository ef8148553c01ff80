"""Checks of the Triton kernels without a GPU. test_kernels.py runs each in a process of its own,
because Triton decides between compiling and interpreting when it is imported."""

import sys

import torch
from torch import nn

from hachimi_ray.encoder import fused, kernels, tower


def relative(ours, exact):
    return ((ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def interpret(model):
    from tests.encoder.towers import half_towers, some_ids

    torch.manual_seed(0)
    for width in (64, 768, 1280):
        norm = nn.LayerNorm(width, eps=0.1).requires_grad_(False)
        norm.weight.normal_(), norm.bias.normal_()
        x, shift = torch.randn(5, width).half(), torch.randn(width) + 3
        x[0, 1] = 900  # its square overflows fp16
        exact = norm.half().float()(x.float() + shift)
        assert relative(kernels.shifted_norm(x, shift, norm.half()), exact) < 1e-3

    for spread in (1, 8):  # at 8, scores overflow unless the largest is taken off first
        qkv, start = (spread * torch.randn(2, 76, 3 * 192)).half(), (spread * torch.randn(3 * 192)).half()
        assert relative(kernels.attend(qkv, start, 3), tower.attend(qkv.float(), start.float(), 3)) < 1e-3

    ids = some_ids(model, 2)
    exact = tower.Towers(half_towers(model, torch.float32))(ids)
    for capability, attention in (((9, 0), kernels.attend), ((7, 5), tower.attend)):
        backend = fused.FusedTowers(half_towers(model, torch.float16), capability)
        assert {part.blocks[0].kernels for part in backend.towers} == {(kernels.shifted_norm, attention)}
        if attention is kernels.attend:
            assert max(map(relative, backend(ids), exact)) < 4e-3


def compile_ahead(model):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(kernel, types, constants, architecture, warps):
        signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind[0] == "*"}
        source = ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": warps})

    for architecture, half in ((75, "*fp16"), (90, "*fp16"), (80, "*bf16")):
        types = [half, "*fp32", half, half, half, "fp32"]
        assert build(kernels.norm_kernel, types, {"WIDTH": 1280, "PADDED": 2048}, architecture, 2).asm["cubin"]
        if architecture >= 80:
            built = build(kernels.attention_kernel, [half] * 3, {"WIDTH": 1280}, architecture, 4)
            assert built.asm["cubin"]
            assert "mma" in built.asm["ptx"], "attention does not use the tensor cores"
            assert "ld.global.v4" in built.asm["ptx"], "attention does not load 16 bytes at a time"
            assert built.metadata.shared <= 48 * 1024


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_ahead}[sys.argv[1]](sys.argv[2])
