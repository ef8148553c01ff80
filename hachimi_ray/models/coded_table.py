"""A token table that stays in a quantized file's codes."""

import torch
from torch import Tensor, nn

from hachimi_ray.checkpoint.formats.quantized import CodedRows


class CodedTable(nn.Module):
    """Decodes the rows that are looked up, exactly. In fp32, umT5's whole table would take 4 GB."""

    def __init__(self, rows: CodedRows, device: torch.device) -> None:
        super().__init__()
        self.codes, self.decode = nn.Parameter(rows.codes.to(device), requires_grad=False), rows.decode

    def forward(self, ids: Tensor) -> Tensor:
        if not ids.numel():  # the decoder needs a row
            return self(ids.new_zeros(1))[ids]
        distinct, places = ids.unique(return_inverse=True)
        return self.decode(self.codes[distinct].cpu()).to(self.codes.device)[places]
