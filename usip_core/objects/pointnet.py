"""A PointNet crop encoder whose per-point layers are conditioned on the previous layer's maximum.

It has no farthest-point sampling and no neighbor search, so its output is continuous in the points.
"""

import math

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.networks.layers import Dense, Mlp
from usip_core.objects.config import ObjectClass
from usip_core.objects.crops import POINT_FEATURE_COUNT, Crops

_EXTRA_FEATURE_COUNT = 10
_BLOCK_SIZE = 16  # points; a block that only repeats earlier points is skipped
_WAVELENGTH = 0.6  # of the sinusoidal features, in lengths of the class's anchor box


class PointNetEncoder(nn.Module):
    def __init__(self, object_class: ObjectClass, context_width: int, code_width: int) -> None:
        super().__init__()
        width = object_class.pointnet_width
        self.frequency = 2 * math.pi / (_WAVELENGTH * object_class.typical_size[0])
        self.stem = Mlp(POINT_FEATURE_COUNT + _EXTRA_FEATURE_COUNT, (width // 2, width))
        self.summaries = nn.ModuleList(Dense(width + context_width, width) for _ in range(3))
        self.blocks = Mlp(width, ())
        self.blocks.extend(Dense(2 * width, factor * width) for factor in (1, 1, 2))
        self.output = Dense(5 * width, code_width)

    def forward(self, points: Tensor, crops: Crops, context: Tensor) -> Tensor:
        """Return (P, code_width) codes of (P, N, 7) `points` of `crops` and (P, C) `context`."""
        (crop_count, point_count, _), dtype = points.shape, self.output.weight.dtype
        features = self._build_features(points, crops.proposal_point_counts, crops.sizes).to(dtype)
        # Repeated points do not change a maximum, so the cost follows the scan's density.
        is_ragged = ops.is_cpu_float32(features) and not (
            self.training or point_count % _BLOCK_SIZE
        )
        block_size = _BLOCK_SIZE if is_ragged else point_count
        block_crops = torch.arange(crop_count, device=points.device)
        if is_ragged:
            is_new = torch.arange(0, point_count, block_size) < crops.point_counts[:, None].clamp(
                min=1
            )
            block_crops, blocks = is_new.nonzero(as_tuple=True)
            features = features.view(crop_count, -1, block_size, features.shape[2])[
                block_crops, blocks
            ]
        crop_indices = block_crops[:, None].expand(-1, block_size).flatten()

        def pool_blocks(rows: Tensor) -> Tensor:
            return ops.compute_segment_max(rows, block_crops, crop_count) if is_ragged else rows

        rows, maxima, context = self.stem(features.flatten(0, 1)), [], context.to(dtype)
        layers = zip(self.summaries, self.blocks.get_layers(), (1, 1, block_size), strict=True)
        for summary, layer, group_size in layers:
            maxima.append(pool_blocks(ops.compute_group_max(rows, block_size)))
            shared = summary(torch.cat([maxima[-1], context], dim=1))
            rows = layer.forward_concatenated(rows, shared, crop_indices, group_size)
        return self.output(torch.cat([*maxima, pool_blocks(rows)], dim=1)).float()

    def _build_features(self, points: Tensor, inner_counts: Tensor, sizes: Tensor) -> Tensor:
        xy, slots = points[..., :2], torch.arange(points.shape[1], device=points.device)
        is_inside = (slots < inner_counts[:, None])[..., None]
        # The centroid is more repeatable than the proposal's center.
        centroids = (xy * is_inside).sum(dim=1) / inner_counts[:, None].clamp(min=1)
        phases = self.frequency * torch.cat([xy - centroids[:, None], points[..., 2:3]], dim=2)
        # The tanh spends the first layer's resolution on the object and not on its context.
        compressed = 2 * (0.2 * phases[..., :2]).tanh()
        border_offsets = xy.abs() - sizes[:, None, :2] / 2
        return torch.cat([points, compressed, border_offsets, phases.sin(), phases.cos()], dim=2)
