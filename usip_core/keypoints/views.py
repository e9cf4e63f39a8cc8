"""Samples the street network's points and nodes from a level cloud."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from usip_core import ops
from usip_core.keypoints.config import DetectorConfig
from usip_core.preprocessing.preprocessed_scan import LevelCloud


class View(NamedTuple):
    points: Tensor  # (N, 3) m, level frame
    attributes: Tensor  # (N, 2) scaled height and log range, or (N, 4) normal and curvature
    nodes: Tensor  # (M, 3) a farthest-point sample; empty if a grid gives the nodes

    @property
    def heights(self) -> Tensor:
        """(N,) meters above the ground. Requires height attributes."""
        return 2 * self.attributes[:, 0]

    @property
    def refiner_points(self) -> Tensor:
        """(N, 4) points with their scaled heights. Requires height attributes."""
        return torch.cat([self.points, self.attributes[:, :1]], dim=1)


def compute_point_attributes(cloud: LevelCloud, config: DetectorConfig) -> Tensor:
    """Return (N, 3 + A): the voxel-downsampled points within range, and their attributes."""
    min_height = config.ground_clearance or -math.inf
    cropped, _ = ops.crop_by_height(cloud.xyz, cloud.height, min_height, math.inf)
    voxels = ops.downsample_voxels(cropped, config.voxel_size)
    squared_ranges = voxels[:, 0] * voxels[:, 0] + voxels[:, 1] * voxels[:, 1]
    if config.attributes == "normals":
        points, _ = ops.filter_rows(voxels[:, :3], squared_ranges <= config.radius**2)
        return torch.column_stack([points, *ops.estimate_normals_and_curvature(points)])
    rows = torch.nn.functional.pad(voxels, (0, 1))
    rows[:, 3], rows[:, 4] = voxels[:, 3].clamp(max=6) / 2, ((squared_ranges + 1) / 400).log() / 2
    return ops.filter_rows(rows, squared_ranges <= config.radius**2)[0]


def sample_view(rows: Tensor, config: DetectorConfig) -> View:
    """Return a view, possibly empty, of (N, 3 + A) `rows`. Shuffle them for a random sample."""
    rows = ops.sample_evenly(rows, config.points)
    if config.pad and len(rows):
        rows = rows[torch.arange(config.points, device=rows.device) % len(rows)]
    points = rows[:, :3].contiguous()
    if config.node_voxel_size:
        return View(points, rows[:, 3:], points[:0])
    candidates = ops.sample_evenly(points, max(int(len(points) * config.node_pool), 1))
    node_indices = ops.sample_farthest_points(candidates, config.nodes)
    return View(points, rows[:, 3:], ops.take_rows(candidates, node_indices))
