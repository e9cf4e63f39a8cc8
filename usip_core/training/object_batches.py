"""Batches of object training, made on the training device from a buffer of recent scenes.

Generating a scene costs more than a step on it, so each is used many times. No shape depends on
the data, so the host need not wait for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from usip_core.geometry import rotate_z
from usip_core.networks.layers import get_constant
from usip_core.objects import proposer
from usip_core.objects.config import THRESHOLDS, VehicleConfig
from usip_core.objects.crops import VISIBILITY_ROW_TOLERANCE
from usip_core.objects.proposer import SparseBev
from usip_core.ops import bev, range_image
from usip_core.ops.boxes import NO_BOX
from usip_core.training.object_scenes import PADDING_HEIGHT, UNKNOWN, TrainingScene

_CELLS_PER_SCENE = 560  # of a batch's capacity, which is a little above the mean
_GRID_MARGIN = 3  # empty cells at the border, as in `ops.compute_occupancy`
_MAX_VOXEL_DROPOUT = 0.4  # probability
_DROPOUT_PROBABILITY = 0.25  # per scene
_GROUND_SIGMA = 0.02  # m of error in a scene's ground height


class SceneBatch(NamedTuple):
    """Scenes that are rotated by `yaws`, and then mirrored in y. Range images are not."""

    scenes: TrainingScene
    yaws: Tensor  # (S,) rad
    signs: Tensor  # (S,) the factor on y

    def compute_overshoot(self, scene_indices: Tensor, points: Tensor) -> Tensor:
        """Return `ops.compute_ray_overshoot` of (P, M, 3) `points` in (P,) `scene_indices`."""
        points = _mirror_points(points, self.signs[scene_indices, None])
        points = rotate_z(points, -self.yaws[scene_indices, None])
        pixels, ranges, is_inside = range_image.project_tensor_points(points, is_spherical=False)
        filled = images = self.scenes.range_image
        margin, row_count = VISIBILITY_ROW_TOLERANCE, images.shape[1]
        padded = torch.nn.functional.pad(images, (0, 0, margin, margin), value=math.inf)
        for step in (sign * size for size in range(1, margin + 1) for sign in (1, -1)):
            filled = filled.where(filled < math.inf, padded.narrow(1, margin + step, row_count))
        overshoot = filled.flatten(1)[scene_indices[:, None], pixels] - ranges
        return overshoot.where(is_inside & (overshoot < math.inf), math.nan)


class SceneBuffer:
    """A ring buffer of scenes on one device."""

    def __init__(self, example: TrainingScene, capacity: int, device: torch.device) -> None:
        columns = (field.new_empty(capacity, *field.shape, device=device) for field in example)
        self._scenes, self._capacity, self._added_count = TrainingScene(*columns), capacity, 0
        self._count = torch.zeros((), device=device)

    def add_scene(self, scene: TrainingScene) -> None:
        """Add `scene`, in place of the oldest one if the buffer is full."""
        for column, field in zip(self._scenes, scene, strict=True):
            column[self._added_count % self._capacity] = field
        self._added_count += 1
        self._count.fill_(min(self._added_count, self._capacity))

    def sample_batch(self, size: int) -> SceneBatch:
        """Return `size` random scenes, randomly rotated, mirrored and thinned."""
        draws, yaws, signs, thinning, rates = torch.rand(5, size, device=self._count.device)
        rows = (draws * self._count).minimum(self._count - 1).long()
        scenes = TrainingScene(*(column[rows] for column in self._scenes))
        yaws, signs = 2 * math.pi * yaws, 1 - 2.0 * (signs < 0.5)
        voxels = _mirror_points(rotate_z(scenes.voxels, yaws[:, None]), signs[:, None])
        rates = _MAX_VOXEL_DROPOUT * rates * (thinning < _DROPOUT_PROBABILITY)
        heights = voxels[..., 3] + _GROUND_SIGMA * torch.randn_like(yaws)[:, None]
        voxels[..., 3] = heights.where(torch.rand_like(heights) >= rates[:, None], PADDING_HEIGHT)
        boxes = _mirror_points(rotate_z(scenes.boxes, yaws[:, None]), signs[:, None])
        boxes[..., 6] = (boxes[..., 6] + yaws[:, None]) * signs[:, None]
        slopes = _mirror_points(scenes.slopes, signs[:, None])
        return SceneBatch(scenes._replace(voxels=voxels, boxes=boxes, slopes=slopes), yaws, signs)


def _mirror_points(points: Tensor, signs: Tensor) -> Tensor:
    mirrored = points.clone()
    mirrored[..., 1] *= signs
    return mirrored


class BevSamples(NamedTuple):
    """The occupied cells of all scenes, and per class group the targets of their votes."""

    bev: SparseBev
    cell_rows: Tensor  # (S, grid cells) 1 + the row of each cell, or 0 if it is empty
    box_indices: list[Tensor]  # (votes,) into the batch's flattened boxes, NO_BOX or UNKNOWN


def make_bev_samples(scenes: TrainingScene, config: VehicleConfig) -> BevSamples:
    """Return what `build_sparse_bev` computes, for a batch of `scenes`.

    Cells beyond the capacity are dropped. Too few are repeated, which keeps the batch statistics.
    """
    voxels, size, device = scenes.voxels, config.bev_grid_size, scenes.voxels.device
    scene_count, area, heights = len(voxels), size * size, voxels[..., 3].contiguous()
    is_inside = voxels[..., :2].abs().amax(dim=2) < size // 2 - _GRID_MARGIN
    is_inside &= heights > config.ground_clearance
    u, v = ((voxels[..., :2] + size // 2) * bev.BIN_COUNT).long().unbind(dim=2)
    starts = area * torch.arange(scene_count, device=device)[:, None]
    # The other voxels add 0 to distinct elements, since atomics on a single one would serialize.
    spread = torch.arange(heights.numel(), device=device).view_as(heights)
    voxel_cells = starts + u // bev.BIN_COUNT * size + v // bev.BIN_COUNT
    voxel_cells = voxel_cells.where(is_inside, spread % (scene_count * area))
    counts = heights.new_zeros(scene_count * area)
    counts.index_add_(0, voxel_cells.flatten(), is_inside.flatten().float())

    capacity, is_occupied = (
        _CELLS_PER_SCENE * scene_count,
        counts >= THRESHOLDS.min_cell_voxel_count,
    )
    ranks = is_occupied.cumsum(dim=0)
    cell_rows = ranks.where(is_occupied & (ranks <= capacity), 0)
    rows = 1 + torch.arange(capacity, device=device) % ranks[-1].clamp(min=1)
    cells = torch.searchsorted(ranks, rows) % len(ranks)
    voxel_rows = cell_rows[voxel_cells] * is_inside

    levels = torch.bucketize(heights, get_constant(config.bev_levels, device))
    u, v = u % bev.BIN_COUNT, v % bev.BIN_COUNT
    patterns = heights.new_zeros(1 + capacity, bev.get_pattern_size(config.bev_layer_heights))
    slots = voxel_rows * patterns.shape[1] + (levels * bev.BIN_COUNT + u) * bev.BIN_COUNT + v
    patterns.view(-1).index_fill_(0, slots.flatten(), 1)
    neighbors = cell_rows[proposer.compute_neighbor_cells(cells, size) % len(ranks)]
    centers = proposer.compute_cell_centers(cells % area, size)
    view = SparseBev(cells, is_occupied[cells], patterns[rows], centers, neighbors)

    targets, box_count = [], scenes.boxes.shape[1]
    for group, side in enumerate((1, config.person_subdivision)):
        indices, bins = scenes.box_indices[:, group].long(), bev.BIN_COUNT // side
        # In this encoding a box outranks UNKNOWN, which outranks NO_BOX.
        codes = (indices + 2 + starts // area * box_count).where(indices >= 0, NO_BOX - indices)
        codes, maxima = codes * (voxel_rows > 0), ranks.new_zeros((1 + capacity) * side**2)
        slots = ((voxel_rows * side + u // bins) * side + v // bins).where(
            codes > 0, spread % len(maxima)
        )
        maxima.scatter_reduce_(0, slots.flatten(), codes.flatten(), "amax")
        codes = maxima.view(-1, side**2)[rows].flatten()
        targets.append((codes - 2).where(codes > NO_BOX - UNKNOWN, NO_BOX - codes))
    return BevSamples(view, cell_rows.view(scene_count, area), targets)
