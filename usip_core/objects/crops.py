"""The network input of each proposal, and transforms between its crop frame and the scan.

A crop frame uses only observable quantities. It is in meters, has its origin on the ground under
the proposal, and its x axis along the proposal, pointing away from the sensor.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usip_core import ops
from usip_core.networks.layers import get_constant
from usip_core.objects.config import ClassGroup, ObjectClass

MAX_PROPOSAL_POINT_FRACTION = 0.75  # of a crop's points; the remainder is context
POINT_FEATURE_COUNT = 7
# Visibility is sampled on this grid around a proposal, in units of its size. Free space tells a
# bush from a partly occluded car, and bounds a car's extent.
VISIBILITY_GRID_SHAPE = (12, 7, 5)
_GRID_X = np.linspace(-0.77, 0.77, VISIBILITY_GRID_SHAPE[0]).tolist()
_GRID_Y = np.linspace(-0.9, 0.9, VISIBILITY_GRID_SHAPE[1]).tolist()
_VISIBILITY_GRID = tuple(itertools.product(_GRID_X, _GRID_Y, (0.08, 0.33, 0.52, 0.8, 1.15)))
VISIBILITY_ROW_TOLERANCE = 2  # range image rows within which an empty pixel takes a return
GLOBAL_FEATURE_COUNT = 8 + len(_VISIBILITY_GRID)
# These map the cosine and the sine of a yaw, and 1, to the flattened axes of its frame.
_AXIS_TERMS = (1.0, 0, 0, 0, 1, 0, 0, 0, 0), (0, 1, 0, -1, 0, 0, 0, 0, 0), (0,) * 8 + (1,)


class Crops(NamedTuple):
    points: Tensor  # (P, N, 4) x, y, z and the ground's z below the point
    sensor_positions: Tensor  # (P, 3)
    sizes: Tensor  # (P, 3) of the proposals
    proposal_point_counts: Tensor  # (P,) count of leading points that lie inside the proposal
    visibility: Tensor  # (P, *VISIBILITY_GRID_SHAPE) 1 free space, -1 occluded, 0 no return
    point_counts: Tensor  # (P,) count of leading points; the others repeat these

    def build_network_inputs(self) -> tuple[Tensor, Tensor]:
        """Return (P, N, 7) point features and (P, GLOBAL_FEATURE_COUNT) global features."""
        ranges = self.sensor_positions[:, :2].norm(dim=1, keepdim=True) + 0.1
        view = torch.cat([self.sensor_positions[:, 1:] / ranges, (ranges / 20).log()], dim=1)
        points = torch.cat([self.points, view[:, None].expand(-1, self.points.shape[1], -1)], 2)
        log_count = ((self.proposal_point_counts + 1) / 64).log()
        features = [view, self.sensor_positions[:, 2] - 1.7, 2 * self.sizes.log() - 1.5, log_count]
        return points, torch.column_stack([*features, 0.3 * self.visibility.flatten(1)])


class CropFrames(NamedTuple):
    origins: Tensor  # (P, 3) in the scan's level frame
    yaws: Tensor  # (P,)
    axes: Tensor  # (P, 3, 3) each frame's x, y and z axis as rows

    def to_crop_points(self, points: Tensor) -> Tensor:
        """Return (P, N, 3) points of the scan's level frame in their crop frames."""
        return (points - self.origins[:, None]) @ self.axes.mT

    def to_scan_points(self, points: Tensor) -> Tensor:
        """Return (P, N, 3) points of the crop frames in the scan's level frame."""
        return torch.baddbmm(self.origins[:, None], points, self.axes)

    def scale_axes(self, sizes: Tensor) -> "CropFrames":
        """Return frames whose `to_scan_points` takes coordinates in units of (P, 3) `sizes`."""
        return self._replace(axes=self.axes * sizes[..., None])

    def compute_sensor_positions(self) -> Tensor:
        """Return the (P, 3) origin of the level frame in each crop frame."""
        return -(self.axes @ self.origins[..., None])[..., 0]

    def to_scan_slopes(self, slopes: Tensor) -> Tensor:
        """Return (P, 2) gradients along the crop frames' x and y along those of the level frame."""
        return (slopes[:, None] @ self.axes[:, :2, :2])[:, 0]

    def to_crop_boxes(self, boxes: Tensor) -> Tensor:
        """Return (P, 7) boxes of the scan's level frame in their crop frames."""
        centers = self.to_crop_points(boxes[:, None, :3])[:, 0]
        return torch.column_stack([centers, boxes[:, 3:6], boxes[:, 6] - self.yaws])

    def to_scan_boxes(self, boxes: Tensor) -> Tensor:
        """Return (P, 7) boxes of the crop frames in the scan's level frame, yaw in [-pi, pi)."""
        yaws = (boxes[:, 6] + self.yaws + math.pi) % (2 * math.pi) - math.pi
        centers = self.to_scan_points(boxes[:, None, :3])[:, 0]
        return torch.column_stack([centers, boxes[:, 3:6], yaws])


def make_crop_frames(origins: Tensor, yaws: Tensor) -> CropFrames:
    """Return the upright frames at (P, 3) `origins` with (P,) `yaws` in rad."""
    terms = get_constant(_AXIS_TERMS, yaws.device)
    axes = torch.addr(terms[2], yaws.cos(), terms[0]).addr_(yaws.sin(), terms[1])
    return CropFrames(origins, yaws, axes.view(-1, 3, 3))


def compute_crop_regions(proposals: Tensor, object_class: ObjectClass) -> tuple[Tensor, Tensor]:
    """Return the (P, 7) inner and outer boxes of (P, 7) `proposals`, with z above the ground."""
    x, y, _, _, _, height, yaw = proposals.unbind(dim=1)
    yaw = yaw.add(x * yaw.cos() + y * yaw.sin() < 0, alpha=math.pi)
    boxes = torch.column_stack([x, y, height / 2, proposals[:, 3:6], yaw])
    margins = object_class.own_margins, object_class.context_margins
    growth = get_constant(tuple((0, 0, 0, *sides, 0) for sides in margins), boxes.device)
    inner, outer = boxes.add(growth[:, None], alpha=2)
    return inner, outer


def assemble_crops(
    voxels: Tensor,
    indices: Tensor,
    inner_counts: Tensor,
    proposals: Tensor,
    yaws: Tensor,
    compute_overshoot: Callable[[Tensor], Tensor],
) -> tuple[Crops, CropFrames]:
    """Return the crops of the (P, N, 4) sampled `voxels`, and their frames, which have `yaws`.

    `indices` and `inner_counts` are the results of `ops.sample_boxes`.
    `compute_overshoot` is `ops.compute_ray_overshoot` for (P, M, 3) points in the level frame.
    """
    ground, sizes = voxels[..., 2] - voxels[..., 3], proposals[:, 3:6]
    frames = make_crop_frames(torch.column_stack([proposals[:, :2], ground.mean(dim=1)]), yaws)
    columns = [frames.to_crop_points(voxels[..., :3]), (ground - frames.origins[:, 2:])[..., None]]
    grid = get_constant(_VISIBILITY_GRID, yaws.device).expand(len(yaws), -1, -1)
    grid = frames.scale_axes(sizes).to_scan_points(grid)
    visibility = (2 * compute_overshoot(grid)).clamp(-1, 1).nan_to_num()
    visibility = visibility.unflatten(1, VISIBILITY_GRID_SHAPE)
    sensors = frames.compute_sensor_positions()
    # The first point occurs again where the repetition starts.
    point_counts = ((indices == indices[:, :1]).cumsum(dim=1) == 1).sum(dim=1)
    points = torch.cat(columns, dim=2)
    return Crops(points, sensors, sizes, inner_counts, visibility, point_counts), frames


def extract_crops(
    voxels: Tensor, range_image: Tensor, proposals: Tensor, group: ClassGroup
) -> tuple[Crops, CropFrames]:
    """Return the crops of (P, 7) `proposals` in (V, 4) `voxels`, and their frames."""
    inner, outer = compute_crop_regions(proposals, group.object_class)
    flattened = voxels.clone()
    flattened[:, 2] = voxels[:, 3]
    max_inner_count = int(MAX_PROPOSAL_POINT_FRACTION * group.point_count)
    indices, counts = ops.sample_boxes(flattened, inner, outer, group.point_count, max_inner_count)
    rows = ops.take_rows(voxels, indices.flatten()).view(*indices.shape, 4).nan_to_num()

    def compute_overshoot(points: Tensor) -> Tensor:
        return ops.compute_ray_overshoot(range_image, points, VISIBILITY_ROW_TOLERANCE)

    return assemble_crops(rows, indices, counts, proposals, inner[:, 6], compute_overshoot)
