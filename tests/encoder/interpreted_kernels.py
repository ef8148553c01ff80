"""Checks of the Triton kernels without a GPU. test_kernels.py runs each in a process of its own,
because Triton decides between compiling and interpreting when it is imported."""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hachimi_ray.encoder.backends import cuda_gelu, cuda_kernels
from hachimi_ray.models import clip
from hachimi_ray.models.clip_rows import Rows, SharedRows
from hachimi_ray.models.encoders import Encoders


def relative(ours, exact):
    return ((ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def teach_the_interpreter_bf16():
    """Triton's interpreter stores bf16 as integers, multiplies them as integers, and rounds towards zero."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return TensorHandle(value.data.astype(np.float32), tl.float32)
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, value, target):
        if (value.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return widened(value)
        if target.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(widened(value).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return plain_cast(self, value, target)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: plain_dot(self, widened(a), widened(b), *rest)
    # numpy has no erf, and the interpreter calls Python's for each value.
    InterpreterBuilder.create_erf = lambda self, x: TensorHandle(torch.tensor(x.data).erf().numpy(), x.dtype.scalar)


def hurry_the_interpreter():
    """The interpreter patches all of Triton's language again for every `tl.sum`, which takes most of its time."""
    from triton.runtime import interpreter

    plain_call, called = interpreter.InterpretedFunction.__call__, set()

    def call(self, *arguments, **keywords):
        if self.fn in called:
            return self.rewrite()(*arguments, **keywords)
        called.add(self.fn)
        return plain_call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call


def let_triton_win():
    cuda_gelu.gpu_milliseconds = lambda step: 2.0 if step.func is cuda_gelu.linear_gelu else 1.0


def interpret(model):
    from tests.encoder.towers import fused_backend, half_towers, some_ids

    teach_the_interpreter_bf16()
    hurry_the_interpreter()
    let_triton_win()
    torch.manual_seed(0)
    for dtype, tile, rows in itertools.product((torch.float16, torch.bfloat16), cuda_kernels.TILES, (1, 128, 152)):
        linear, x = nn.Linear(192, 512).requires_grad_(False).to(dtype), 3 * torch.randn(rows, 192).to(dtype)
        exact = F.gelu(F.linear(x.double(), linear.weight.double(), linear.bias.double()))
        # Every value is within one rounding. The tanh form is off by up to 5e-4 where GELU is near zero.
        ours = cuda_kernels.linear_gelu(x, linear, tile).double()
        torch.testing.assert_close(ours, exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)

    for width in (64, 768, 1280):
        norm = nn.LayerNorm(width, eps=0.1).requires_grad_(False)
        norm.weight.normal_(), norm.bias.normal_()
        x, shift = torch.randn(5, width).half(), torch.randn(width) + 3
        x[0, 1] = 900  # its square overflows fp16
        exact = norm.half().float()(x.float() + shift)
        assert relative(cuda_kernels.shifted_norm(x, shift, norm.half()), exact) < 1e-3

    for spread, rows in ((1, 76), (8, 76), (1, 9)):  # at 8, scores overflow unless the largest is taken off first
        qkv, start = (spread * torch.randn(2, rows, 3 * 192)).half(), (spread * torch.randn(3 * 192)).half()
        assert relative(cuda_kernels.attend(qkv, start, 3), clip.attend(qkv.float(), start.float(), 3)) < 1e-3

    # Windows that share nothing, a part of the early tile, a part of the late one, and everything. Two rows are spare.
    first = torch.tensor([0, 30, 70, 76])
    for visible in (None, torch.tensor([77, 40, 72, 72])):
        qkv, start = torch.randn(130, 3 * 64).half(), torch.randn(3 * 64).half()
        rows = SharedRows(first, 76, len(qkv), visible)
        whole = clip.attend(rows.spread(qkv).float(), start.float(), 1, Rows(visible))
        assert relative(cuda_kernels.attend(qkv, start, 1, rows)[:128], rows.pack(whole)[:128]) < 1e-3
        assert relative(cuda_kernels.attend(rows.spread(qkv), start, 1, Rows(visible)), whole) < 1e-3

    ids = some_ids(model, 2)
    exact = Encoders(half_towers(model, torch.float32))(ids)
    for capability, attention in (((9, 0), cuda_kernels.attend), ((7, 5), clip.attend)):
        backend = fused_backend(half_towers(model, torch.float16), capability)
        assert {part.blocks[0].kernels[:2] for part in backend.towers} == {(cuda_kernels.shifted_norm, attention)}
        if attention is cuda_kernels.attend:
            assert max(map(relative, backend(ids), exact)) < 4e-3
            assert_triton_did_gelu(backend)
            twice = [0, 0, 1]
            assert max(map(relative, backend(ids[twice], 2 * 76), (each[twice] for each in exact))) < 4e-3
        else:
            assert backend.towers[-1].blocks[0].kernels.linear_gelu is cuda_gelu.linear_gelu


def assert_triton_did_gelu(backend):
    (chosen,) = backend.towers[-1].blocks[0].kernels.linear_gelu.chosen.values()
    assert chosen.func is cuda_kernels.linear_gelu


def trained(folder):
    """Encodes each model's windows with every Triton kernel, for test_trained.py to judge."""
    from tests.encoder.towers import fused_backend, half_towers
    from tests.encoder.trained import fused_encode

    teach_the_interpreter_bf16()
    hurry_the_interpreter()
    let_triton_win()
    cuda_kernels.TILES = (cuda_kernels.Tile(256, 1024, 256, 4, 3),)  # fewer tiles are faster to interpret
    job, results = torch.load(Path(folder) / "job.pt"), {}
    for (activation, model), dtype in itertools.product(job["models"].items(), (torch.float16, torch.bfloat16)):
        backend = fused_backend(half_towers(model, dtype), (9, 0))
        assert backend.towers[0].blocks[0].kernels[:2] == (cuda_kernels.shifted_norm, cuda_kernels.attend)
        results[activation, dtype] = tuple(fused_encode(backend, job["ids"]))
        if activation == "gelu":
            assert_triton_did_gelu(backend)
    torch.save(results, Path(folder) / "results.pt")


def compile_ahead(model):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(kernel, types, constants, architecture, warps, **options):
        signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind[0] == "*"}
        source = ASTSource(kernel, signature, constants, aligned)
        return triton.compile(
            source, target=GPUTarget("cuda", architecture, 32), options=options | {"num_warps": warps}
        )

    for architecture, half in ((75, "*fp16"), (90, "*fp16"), (80, "*bf16")):
        types = [half, "*fp32", half, half, half, "fp32"]
        assert build(cuda_kernels.norm_kernel, types, {"WIDTH": 1280, "PADDED": 2048}, architecture, 2).asm["cubin"]
        if architecture >= 80:
            for pointers in (0, 2) if architecture == 90 else (3,):  # plain, with shared rows, and with a mask too
                sizes = dict.fromkeys(("index", "first", "visible")[pointers:]) | {"WIDTH": 1280, "LENGTH": 76}
                built = build(cuda_kernels.attention_kernel, [half] * 3 + ["*i64"] * pointers, sizes, architecture, 4)
                assert built.asm["cubin"]
                assert "mma" in built.asm["ptx"], "attention does not use the tensor cores"
                assert "ld.global.v4" in built.asm["ptx"], "attention does not load 16 bytes at a time"
                assert built.metadata.shared <= 48 * 1024
                assert architecture < 90 or not list(resources(built))[1], "attention spills registers"
            for tile in cuda_kernels.TILES:
                sizes = dict(zip(cuda_kernels.linear_gelu_kernel.arg_names[5:], (1280, 5120, *tile[:3]), strict=True))
                types = [*[half] * 4, "i32"]
                built = build(
                    cuda_kernels.linear_gelu_kernel, types, sizes, architecture, tile.warps, num_stages=tile.stages
                )
                assert ("wgmma" if architecture == 90 else "mma.sync") in built.asm["ptx"]
                assert "cp.async" in built.asm["ptx"], "the matmul's loads are not pipelined"
                assert "st.global.v4" in built.asm["ptx"], "the matmul does not store 16 bytes at a time"
                assert built.metadata.shared <= (227 if architecture == 90 else 99) * 1024
                registers, spilled = resources(built)
                assert spilled <= (128 if tile.columns == 256 else 0)  # the largest tile has few registers left for erf
                if (architecture, tile) == (90, cuda_kernels.TILES[0]):
                    assert registers <= 128 and built.metadata.shared <= 113 * 1024, "two no longer fit on an SM"


def resources(built):
    """A thread's registers, and the bytes that it spills."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


if __name__ == "__main__":
    {"interpret": interpret, "trained": trained, "compile": compile_ahead}[sys.argv[1]](sys.argv[2])
