"""The street descriptor: a polar bird's-eye-view patch around each keypoint.

Sectors start at the line of sight, which gives invariance to the sensor's yaw. Circular
convolutions and Fourier magnitudes then remove the dependence on the sensor's position.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from usip_core.keypoints.config import DescriptorConfig
from usip_core.keypoints.views import View
from usip_core.networks.layers import Dense, Mlp, get_constant

_EXTENT = 64.0  # m from the sensor to each edge of a bird's-eye view
_SECTORS = 24
_HARMONICS = 3
_SAMPLES = _SECTORS // 2  # around the circle, after the strided convolution
_FOURIER_BASIS = tuple(
    tuple(function(2 * math.pi * order * i / _SAMPLES) / _SAMPLES**0.5 for i in range(_SAMPLES))
    for function in (math.cos, math.sin)
    for order in range(1, _HARMONICS + 1)
)


@torch.no_grad()
def extract_polar_patches(view: View, keypoints: Tensor, config: DescriptorConfig) -> Tensor:
    """Return (K, sectors, rings * layers + 1): occupancies, then the keypoint's log range."""
    device, xy = keypoints.device, keypoints[:, :2].nan_to_num()
    layer_count = len(config.bev_levels) + 1
    layers = torch.stack([view.heights > level for level in config.bev_levels]).sum(dim=0)
    is_inside = (view.points[:, :2].abs() < _EXTENT - 0.01).all(dim=1)
    positions = view.points[:, :2].where(is_inside[:, None], -_EXTENT) + _EXTENT
    azimuths = torch.arange(_SECTORS, device=device) * (2 * math.pi / _SECTORS)
    angles = torch.atan2(xy[:, 1:], xy[:, :1]) + azimuths
    directions = torch.stack([angles.cos(), angles.sin()], dim=2)

    parts = []
    for cell_size, radii in config.rings:
        size = round(2 * _EXTENT / cell_size)
        column, row = (positions / cell_size).long().unbind(dim=1)
        image = positions.new_zeros(layer_count * size * size)
        image.scatter_(0, (layers * size + row) * size + column, 1.0)
        samples = xy[:, None, None] + directions[:, :, None] * get_constant(radii, device)[:, None]
        grid = samples.view(1, -1, len(radii), 2) / _EXTENT
        rings = functional.grid_sample(image.view(1, -1, size, size), grid, align_corners=False)
        parts.append(rings[0].permute(1, 0, 2).reshape(len(xy), _SECTORS, layer_count * len(radii)))
    log_range = ((xy.norm(dim=1) + 1) / 20).log()
    return torch.cat([*parts, log_range[:, None, None].expand(-1, _SECTORS, 1)], dim=2)


def _gather_windows(rows: Tensor, stride: int) -> Tensor:
    """Return (K * S / stride, 3 C) circular windows of three of the (K, S, C) sectors."""
    shifted = rows.roll(1, dims=1), rows, rows.roll(-1, dims=1)
    return torch.cat([part[:, ::stride] for part in shifted], dim=2).flatten(0, 1)


class DescriptorNetwork(nn.Module):
    """Maps K polar patches to (K, size) unit vectors."""

    def __init__(self, config: DescriptorConfig) -> None:
        super().__init__()
        self.config, width = config, config.sector_width
        self.first = Dense(3 * (len(config.ring_radii) * (len(config.bev_levels) + 1) + 1), width)
        self.second = Dense(3 * width, width)
        head_widths = config.head_width, config.size
        self.head = Mlp((2 + _HARMONICS) * width, head_widths, linear_output=True)

    def forward(self, patches: Tensor) -> Tensor:
        shape = len(patches), _SAMPLES
        rows = self.first(_gather_windows(patches, _SECTORS // _SAMPLES)).unflatten(0, shape)
        rows = (rows + self.second(_gather_windows(rows, 1)).unflatten(0, shape)).float()
        cos, sin = (get_constant(_FOURIER_BASIS, rows.device) @ rows).float().chunk(2, dim=1)
        magnitudes = (cos * cos + sin * sin + 1e-4).sqrt().flatten(1)
        pooled = torch.cat([rows.mean(dim=1), rows.amax(dim=1), magnitudes], dim=1)
        return functional.normalize(self.head(pooled).float(), dim=1)
