"""A stand-in for a GPU's half-precision arithmetic, which a CPU would round differently or take hours over."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# In inference mode, `linear` and `matmul` arrive whole.
MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten._addmm_activation, aten.linear, aten.matmul)


class LikeCublas(TorchDispatchMode):
    """Half-precision matmuls on the CPU as a GPU does them: summed in fp32 and rounded once.

    The fused GELU is the tanh form there, while torch's CPU version of the same call is exact.
    """

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function.overloadpacket not in MATMULS:
            return function(*arguments, **keywords)
        wide = [None if argument is None else argument.float() for argument in arguments]
        if function.overloadpacket is aten.addmm_:
            return arguments[0].copy_(torch.addmm(*wide, **keywords))
        if keywords.pop("use_gelu", False):
            return F.gelu(torch.addmm(*wide, **keywords), approximate="tanh").to(arguments[0].dtype)
        return function(*wide, **keywords).to(arguments[0].dtype)
