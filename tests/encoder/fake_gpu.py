"""Stand-ins that make the CPU answer as a GPU would, to test which kernels and precisions are chosen there."""

import contextlib
from unittest.mock import Mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)


class FakeGpu(TorchFunctionMode):
    """Tensors that are sent to `GPU` stay on the CPU, where the operations that only CUDA has are done in fp32.

    Like Hopper, it prefers cuDNN's attention. `planned` has the shapes that were left to cuDNN.
    """

    def __init__(self, monkeypatch, capability=(9, 0)):
        super().__init__()
        self.planned, self.efficient_calls, self.half_products = set(), 0, 0
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch._C, "_can_use_mem_efficient_attention", lambda params, debug: True)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        arguments, keywords = tree_map_only(torch.device, _on_cpu, (arguments, keywords or {}))
        keywords.pop("pin_memory", None)
        if function == torch.Tensor.is_cuda.__get__:
            return True
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if function is torch._fused_sdp_choice:
            return int(SDPBackend.CUDNN_ATTENTION)
        if function is F.scaled_dot_product_attention:
            self.planned.add(arguments[0].shape)
        if function is torch._scaled_dot_product_efficient_attention:
            self.efficient_calls += 1
            return _efficient_attention(*arguments, **keywords)
        if function is torch.mm and keywords == {"out_dtype": torch.float32}:
            assert all(matrix.dtype in (torch.float16, torch.bfloat16) for matrix in arguments)
            self.half_products += 1
            return torch.mm(*(matrix.float() for matrix in arguments))
        return function(*arguments, **keywords)


class _Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the captured operations on the same memory, and none of them may read a value."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert torch.Tag.data_dependent_output not in function.tags, f"{function} would wait for the GPU"
        result = function(*arguments, **keywords or {})
        if not function.is_view:
            self.steps.append((function, arguments, keywords or {}, result))
        return result

    def replay(self):
        for function, arguments, keywords, result in self.steps:
            values = function(*arguments, **keywords)
            for target, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
                target.copy_(value)

    def pool(self):
        return None

    def reset(self):
        self.steps = []


def run_streams_at_once(monkeypatch):
    """With `FakeGpu`, this lets a whole engine run. `FakeCuda` is the stand-in that tests the waits between streams."""
    for name, value in {
        "CUDAGraph": _Graph,
        "graph": lambda graph, *_, **__: graph,
        "stream": contextlib.nullcontext,
        "current_device": lambda: 0,
        **dict.fromkeys(("Stream", "Event", "synchronize"), lambda *_, **__: Mock()),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)


def _on_cpu(device):
    return torch.device("cpu") if device.type == "cuda" else device


def _efficient_attention(q, k, v, bias, compute_log_sumexp, *, is_causal, scale):
    """With the CUDA kernel's own demands on its inputs, and the layout of its result."""
    for tensor in (q, k, v) if bias is None else (q, k, v, bias):
        assert tensor.dtype == q.dtype and tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0
        assert all(tensor.stride(n) % 8 == 0 or tensor.shape[n] == 1 for n in range(3))
    assert k.shape[:2] == v.shape[:2] == q.shape[:2]
    assert bias is None or bias.shape == (*q.shape[:3], k.shape[2])
    mixed = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale)
    return mixed.transpose(1, 2).contiguous().transpose(1, 2), None, None, None
