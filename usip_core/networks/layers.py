"""Linear layers with foldable batch norm, and multilayer perceptrons."""

import functools
import itertools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from usip_core import ops


@functools.cache
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached tensor, since each copy to a GPU blocks the host."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


class Dense(nn.Module):
    """A linear map of (N, inputs) rows, followed by batch norm and `activation` if that is set."""

    def __init__(self, inputs: int, outputs: int, activation: str | None = "relu") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * (2 / inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.norm = nn.BatchNorm1d(outputs) if activation else None
        self.activation = {"relu": torch.relu_, "elu": functional.elu_, None: None}[activation]
        self.panels: Tensor | None
        self.register_buffer("panels", None, persistent=False)

    def compute_effective_weight(self) -> Tensor:
        """Return the (outputs, inputs) matrix that the layer applies."""
        return self.weight

    def forward(self, rows: Tensor, group_size: int = 1) -> Tensor:
        """Return the outputs, max-pooled over runs of `group_size` rows."""
        if self.panels is not None and ops.is_cpu_float32(rows) and rows.ndim == 2:
            has_relu = self.activation is not None
            return ops.apply_linear(rows, self.panels, self.bias, None, has_relu, group_size)
        rows = functional.linear(rows, self.compute_effective_weight(), self.bias)
        return ops.compute_group_max(self._apply_activation(rows), group_size)

    def forward_concatenated(
        self, rows: Tensor, shared: Tensor, indices: Tensor, group_size: int = 1
    ) -> Tensor:
        """Return forward(cat([rows, shared[indices]])), max-pooled over runs of `group_size`."""
        weights = self.compute_effective_weight().split([rows.shape[1], shared.shape[1]], dim=1)
        biases = functional.linear(shared, weights[1], self.bias)  # once per shared row
        # Under a caller's autocast, `biases` has a lower precision than `rows`.
        if self.panels is not None and all(map(ops.is_cpu_float32, (rows, biases))):
            has_relu = self.activation is not None
            return ops.apply_linear(rows, self.panels, biases, indices, has_relu, group_size)
        outputs = ops.take_rows(biases, indices)
        outputs.addmm_(rows.to(outputs.dtype), weights[0].T.to(outputs.dtype))
        return ops.compute_group_max(self._apply_activation(outputs), group_size)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def fold_parameters(self) -> None:
        """Fold all linear steps into `weight` and `bias`. The eval-mode output is unchanged."""
        weight, norm = self.compute_effective_weight(), cast(Any, self.norm)
        if norm is not None:
            # torch's `fuse_linear_bn_weights` rounds differently, and bfloat16 would amplify that
            # into different keypoints for released weights.
            gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
            self.bias.copy_((self.bias - norm.running_mean) * gain + norm.bias)
            weight = weight * gain[:, None]
        self.weight, self.norm = nn.Parameter(weight.contiguous()), None
        if self.activation is not functional.elu_:
            self.panels = ops.pack_weight_panels(self.weight)

    def _apply_activation(self, rows: Tensor) -> Tensor:
        rows = rows if self.norm is None else self.norm(rows)
        return self.activation(rows) if self.activation else rows


class Mlp(nn.ModuleList):
    """A chain of Dense layers. With `linear_output`, the last has no norm and no activation."""

    def __init__(
        self,
        inputs: int,
        widths: tuple[int, ...],
        activation: str = "relu",
        linear_output: bool = False,
    ) -> None:
        super().__init__(
            Dense(*sizes, None if linear_output and depth == len(widths) else activation)
            for depth, sizes in enumerate(itertools.pairwise((inputs, *widths)), 1)
        )

    def forward(self, rows: Tensor) -> Tensor:
        for layer in self:
            rows = layer(rows)
        return rows

    def forward_concatenated(
        self, rows: Tensor, shared: Tensor, indices: Tensor, group_size: int = 1
    ) -> Tensor:
        """Return forward(cat([rows, shared[indices]])), max-pooled over runs of `group_size`."""
        first, *rest = self.get_layers()
        rows = first.forward_concatenated(rows, shared, indices, 1 if rest else group_size)
        for layer in rest:
            rows = layer(rows, group_size if layer is rest[-1] else 1)
        return rows

    def collect_layer_outputs(self, rows: Tensor) -> list[Tensor]:
        """Return the (N, width) output of every layer."""
        return [rows := layer(rows) for layer in self]

    def get_layers(self) -> list[Dense]:
        """Return the layers, with their static type."""
        return [layer for layer in self if isinstance(layer, Dense)]


def build_perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Return two linear layers with a ReLU between them."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(True), nn.Linear(hidden, outputs))


def fold_for_inference(network: nn.Module) -> None:
    """Fold batch norms and DO-Conv kernels into plain layers, and freeze `network`, in place."""
    for layer in list(network.modules()):
        if isinstance(layer, Dense):
            layer.fold_parameters()
    network.eval().requires_grad_(False)
