"""Multi-scale encoders, which map a partial cloud to a latent code."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.completion.config import CompletionConfig
from usip_core.networks.attention import DualAttention
from usip_core.networks.do_conv import DoConv
from usip_core.networks.layers import Dense, Mlp

_DOWNSAMPLING = 4


def sample_in_fps_order(points: Tensor, count: int) -> Tensor:
    """Return (B, count, 3 + C) of `points` in farthest-point order, repeated if too few.

    Every prefix is then a farthest-point sample, so one pass serves all scales and layers.
    """
    indices = ops.sample_farthest_points(points[..., :3], count)
    if indices.shape[1] < count:
        indices = indices[:, torch.arange(count, device=indices.device) % indices.shape[1]]
    return ops.gather_rows(points, indices)


class Aggregation(nn.Module):
    """Keeps the first quarter of the points, and convolves their neighbors in distance order."""

    def __init__(self, inputs: int, hidden: int, outputs: int, config: CompletionConfig) -> None:
        super().__init__()
        self.window = k = config.window
        width = 3 + inputs
        self.convolution = DoConv(k, width, hidden) if config.do_conv else Dense(k * width, hidden)
        self.pointwise = Dense(hidden, outputs)

    def forward(self, xyz: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        centers = xyz[:, : xyz.shape[1] // _DOWNSAMPLING]
        neighbors = ops.find_k_nearest(centers, xyz, self.window)
        rows = self.pointwise(self.convolution(ops.gather_neighborhoods(xyz, features, neighbors)))
        return centers, rows.unflatten(0, centers.shape[:2])


def _build_attention(config: CompletionConfig) -> nn.Sequential:
    layers = (DualAttention(config.widths[-1]) for _ in range(config.attention_layers))
    return nn.Sequential(*layers)


class ScaleEncoder(nn.Module):
    """Maps (B, N, inputs) points to (B, N / 16, C) features of regions around the first ones."""

    def __init__(self, inputs: int, config: CompletionConfig) -> None:
        super().__init__()
        widths = config.widths
        self.stem = Dense(inputs, widths[0])
        self.first = Aggregation(widths[0], widths[1], widths[2], config)
        self.second = Aggregation(widths[2], widths[3], widths[4], config)
        self.attention = _build_attention(config)

    def forward(self, points: Tensor) -> Tensor:
        features = self.stem(points.flatten(0, 1).to(self.stem.weight.dtype))
        features = features.unflatten(0, points.shape[:2])
        _, features = self.second(*self.first(points[..., :3], features))
        return self.attention(features)


class Encoding(NamedTuple):
    code: Tensor  # (B, code_width)
    regions: Tensor | None = None  # (B, T, C) features around the first T points


class Encoder(nn.Module):
    """The paper's encoder: neighborhood convolutions at each scale, pooled and fused."""

    def __init__(self, inputs: int, config: CompletionConfig) -> None:
        super().__init__()
        self.scales = nn.ModuleList(ScaleEncoder(inputs, config) for _ in range(config.scales))
        self.fusion = Dense(config.scales * config.widths[-1], config.code_width)

    def forward(self, points: Tensor) -> Encoding:
        regions = [scale(points[:, : points.shape[1] >> i]) for i, scale in enumerate(self.scales)]
        pooled = [ops.compute_group_max(rows.flatten(0, 1), rows.shape[1]) for rows in regions]
        return Encoding(self.fusion(torch.cat(pooled, dim=1)), regions[0])


class PointwiseEncoder(nn.Module):
    """PF-Net's encoder: per-point layers at each scale, of which the last four are pooled.

    DO-Conv applies only to the first layer, whose kernel spans x, y and z; on a 1x1 kernel it is
    a plain convolution. Attention comes between the last layer and its pooling.
    """

    def __init__(self, inputs: int, config: CompletionConfig) -> None:
        super().__init__()
        self._mlps = [Mlp(inputs, config.widths) for _ in range(config.scales)]
        for mlp in self._mlps if config.do_conv else ():
            mlp[0] = DoConv(inputs, 1, config.widths[0])
        self.scales = nn.ModuleList(self._mlps)
        self.attention = nn.ModuleList(_build_attention(config) for _ in range(config.scales))
        self.fusion = Dense(config.scales, 1)

    def forward(self, points: Tensor) -> Encoding:
        codes = []
        for index, mlp in enumerate(self._mlps):
            count = points.shape[1] >> index
            *levels, last = mlp.collect_layer_outputs(points[:, :count].flatten(0, 1))[-4:]
            levels.append(self.attention[index](last.unflatten(0, (-1, count))).flatten(0, 1))
            codes.append(torch.cat([ops.compute_group_max(rows, count) for rows in levels], dim=1))
        return Encoding(self.fusion(torch.stack(codes, dim=2).flatten(0, 1)).view(len(points), -1))


def build_encoder(inputs: int, config: CompletionConfig) -> Encoder | PointwiseEncoder:
    """Return an encoder of (B, N, inputs) points, x y z first, in farthest-point order."""
    return (Encoder if config.window else PointwiseEncoder)(inputs, config)
