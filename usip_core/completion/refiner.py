"""Local refinement, which the paper lacks: predicted points read the input around them."""

import torch
from torch import Tensor, nn

from usip_core.completion.symmetry import MIRRORS, encode_windows, gather_mirror_windows
from usip_core.networks.layers import build_perceptron

_HEAD_COUNT = 2
_WINDOW_SIZE = 6
_FREQUENCIES = (3.0, 8.0)  # of the Fourier features, which separate nearby positions
POSITION_WIDTH = 3 * (1 + 2 * len(_FREQUENCIES))


def encode_positions(points: Tensor) -> Tensor:
    """Return the (B, N, POSITION_WIDTH) positional encoding of (B, N, 3) `points`."""
    angles = torch.cat([points.detach() * frequency for frequency in _FREQUENCIES], dim=2)
    return torch.cat([2 * points, angles.sin(), angles.cos()], dim=2)


def append_features(rows: Tensor, *features: Tensor) -> Tensor:
    """Return the concatenation along the last axis, in the dtype of `rows`."""
    return torch.cat([rows, *(tensor.to(rows.dtype) for tensor in features)], dim=-1)


class TransformerLayer(nn.Module):
    """Pre-norm self-attention and a perceptron, over (B, T, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), build_perceptron(width, 2 * width, width))

    @torch.no_grad()
    def reset_to_identity(self) -> None:
        """Zero the last layer of both residual branches."""
        for weight in (*self.merge.parameters(), *self.mix.get_submodule("1.2").parameters()):
            weight.zero_()

    def forward(self, rows: Tensor) -> Tensor:
        projections = self.project(rows).unflatten(2, (3, _HEAD_COUNT, -1))
        query, key, value = projections.permute(2, 0, 3, 1, 4)
        if rows.is_cpu and rows.requires_grad:  # fused attention's backward pass is far slower here
            messages = torch.softmax((query * key.shape[3] ** -0.5) @ key.mT, dim=3) @ value
        else:
            messages = nn.functional.scaled_dot_product_attention(query, key, value)
        rows = rows + self.merge(messages.transpose(1, 2).flatten(2))
        return rows + self.mix(rows)


class FeatureRefiner(nn.Module):
    """Updates predicted points' features from the input, its mirror images and each other."""

    def __init__(self, inputs: int, width: int, depth: int, region_width: int = 0) -> None:
        super().__init__()
        window_width = len(MIRRORS) * (3 * _WINDOW_SIZE + 1)
        self.look = build_perceptron(inputs + POSITION_WIDTH + window_width, width, width)
        self.regions = nn.Linear(region_width + POSITION_WIDTH, width) if region_width else None
        self.exchange = nn.Sequential(*(TransformerLayer(width) for _ in range(depth)))

    def forward(
        self, points: Tensor, rows: Tensor, cloud: Tensor, regions: Tensor | None = None
    ) -> Tensor:
        features = encode_windows(gather_mirror_windows(points, cloud, _WINDOW_SIZE))
        rows = self.look(append_features(rows, encode_positions(points), features))
        if self.regions is not None and regions is not None:
            positions = encode_positions(cloud[:, : regions.shape[1]])
            rows = torch.cat([rows, self.regions(append_features(regions, positions))], dim=1)
        return self.exchange(rows)[:, : points.shape[1]]


class PositionRefiner(nn.Module):
    """Moves each fine point, partly toward its nearest neighbor in each image of the input."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.inherit = nn.Linear(inputs, width, bias=False)
        self.look = nn.Linear(3 + 4 * len(MIRRORS), width)
        self.decide = build_perceptron(width, width, 3 + len(MIRRORS))

    def forward(self, points: Tensor, parents: Tensor, rows: Tensor, cloud: Tensor) -> Tensor:
        windows = gather_mirror_windows(points, cloud, 1)
        offsets = points.unflatten(1, (parents.shape[1], -1)) - parents[:, :, None]
        features = encode_windows(windows).unflatten(1, offsets.shape[1:3])
        hidden = self.look(torch.cat([10 * offsets, features], 3)) + self.inherit(rows)[:, :, None]
        outputs = 0.1 * self.decide(hidden.relu()).flatten(1, 2).float()
        attractions = (outputs[..., 3:, None] * windows[:, :, :, 0]).sum(dim=2)
        return points + 0.2 * outputs[..., :3] + attractions
