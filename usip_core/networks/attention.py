"""Dual attention (Fu et al., 2019)."""

import torch
from torch import Tensor, nn

from usip_core import ops


class DualAttention(nn.Module):
    """Spatial, then channel attention over (B, T, C), initialized as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.split_widths = [max(width // 8, 1)] * 2 + [width]
        self.project = nn.Linear(width, sum(self.split_widths), bias=False)
        self.spatial_gain = nn.Parameter(torch.zeros(()))
        self.channel_gain = nn.Parameter(torch.zeros(()))

    def forward(self, rows: Tensor) -> Tensor:
        query, key, value = self.project(rows).split(self.split_widths, dim=-1)
        attention = torch.softmax(query @ key.mT / self.split_widths[0] ** 0.5, dim=-1)
        rows = rows + self.spatial_gain * (attention @ value)
        return rows + self.channel_gain * ops.apply_channel_attention(rows)
