"""Depthwise over-parameterized convolution (Cao et al., 2022) over neighborhood windows."""

import torch
from torch import Tensor, nn

from usip_core.networks.layers import Dense


class DoConv(Dense):
    """Maps (N, window * channels) rows, position by position, to (N, outputs).

    A depthwise kernel, initialized as the identity, is composed with the ordinary one. That
    changes the optimization but not the function class, so folding leaves a plain layer.
    """

    def __init__(self, window: int, channels: int, outputs: int) -> None:
        super().__init__(window * channels, outputs)
        self.depthwise: nn.Parameter | None = nn.Parameter(torch.zeros(channels, window, window))

    def compute_effective_weight(self) -> Tensor:
        """Return the (outputs, window * channels) composition of both kernels."""
        if self.depthwise is None:
            return self.weight
        channels, window, _ = self.depthwise.shape
        kernel = self.weight.view(-1, window, channels)
        return (kernel + torch.einsum("csd,odc->osc", self.depthwise, kernel)).flatten(1)

    def fold_parameters(self) -> None:
        """Also fold the depthwise kernel into `weight`."""
        super().fold_parameters()
        self.depthwise = None
