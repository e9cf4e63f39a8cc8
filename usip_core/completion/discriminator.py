"""The discriminator for adversarial training."""

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.networks.attention import DualAttention
from usip_core.networks.layers import Mlp


class Discriminator(nn.Module):
    """Maps (B, M, 3) surfaces to (B,) logits, high for real ones and low for generated ones.

    It pools `width` features (512 in the paper) from four per-point layers. PF-Net's version has
    no attention and does not pool the first layer.
    """

    def __init__(self, width: int, has_attention: bool = True) -> None:
        super().__init__()
        unit, self.first_pooled = width // 8, 0 if has_attention else 1
        self.pointwise = Mlp(3, (unit, unit, 2 * unit, 4 * unit))
        self.attention = DualAttention(4 * unit) if has_attention else nn.Identity()
        # The classifier. Checkpoints store the names of all layers.
        self.judge = Mlp((8 - self.first_pooled) * unit, (4 * unit, 2 * unit, 16, 1), "relu", True)

    def forward(self, clouds: Tensor) -> Tensor:
        levels = self.pointwise.collect_layer_outputs(clouds.flatten(0, 1))[self.first_pooled :]
        levels[-1] = self.attention(levels[-1].unflatten(0, clouds.shape[:2])).flatten(0, 1)
        pooled = [ops.compute_group_max(level, clouds.shape[1]) for level in levels]
        return self.judge(torch.cat(pooled, dim=1))[:, 0].float()
