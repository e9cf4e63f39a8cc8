"""A bird's-eye-view (BEV) grid of 1 m cells, each with a small 3D occupancy pattern."""

from collections.abc import Sequence

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel
from usip_core.ops.dispatch import operation
from usip_core.ops.lazy_torch import Tensor, torch

MARGIN = 3  # empty cells at the grid's border, so that every occupied cell has neighbors
BIN_COUNT = 4  # subdivisions of a cell along x and along y


def get_pattern_size(levels: Sequence[float]) -> int:
    """Return the length of a cell's occupancy pattern."""
    return BIN_COUNT * BIN_COUNT * len(levels)


@cuda_ext.define_kernel
def _occupancy(points: Tensor, levels: Sequence[float], side: int) -> tuple[Tensor, Tensor, Tensor]:
    size = get_pattern_size(levels)
    is_inside = (points[:, :2].abs() < side // 2 - MARGIN).all(dim=1) & (points[:, 3] > levels[0])
    u, v = ((points[:, :2].double() + side // 2) * BIN_COUNT).long().unbind(dim=1)
    level = torch.stack([points[:, 3] > edge for edge in levels[1:]]).sum(dim=0)
    cells = (u // BIN_COUNT * side + v // BIN_COUNT).where(is_inside, 0)
    slots = (cells * size + (level * BIN_COUNT + u % BIN_COUNT) * BIN_COUNT + v % BIN_COUNT).where(
        is_inside, 0
    )
    patterns = torch.zeros(side * side * size, dtype=torch.uint8, device=points.device)
    patterns.scatter_(0, slots, is_inside.to(torch.uint8))
    counts = torch.zeros(side * side, dtype=torch.int32, device=points.device)
    return patterns.view(-1, size), counts.index_add_(0, cells, is_inside.int()), cells


@operation(_occupancy)
def compute_occupancy(
    points: Floats, levels: Sequence[float], side: int
) -> tuple[Indices, Indices, Indices]:
    """Return (side², P) binary patterns, (side²,) point counts and each point's (N,) cell index.

    `points` is (N, 4): x, y, z and height above ground in m. `levels` are the lower bounds of the
    height layers. Cell 0 stays empty, and indexes points outside the grid or below `levels[0]`.
    """
    patterns = np.zeros((side * side, get_pattern_size(levels)), np.uint8)
    counts, cells = np.zeros(side * side, np.int32), np.zeros(len(points), np.int64)
    _fill_occupancy(as_float32(points), np.array(levels, float), side, patterns, counts, cells)
    return patterns, counts, cells


@kernel
def _fill_occupancy(
    points: Floats, levels: Floats, side: int, patterns: Indices, counts: Indices, cells: Indices
) -> None:
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        if max(abs(x), abs(y)) < side // 2 - MARGIN and points[i, 3] > levels[0]:
            u, v = int((x + side // 2) * BIN_COUNT), int((y + side // 2) * BIN_COUNT)
            level = 0
            for edge in range(1, len(levels)):
                level += points[i, 3] > levels[edge]
            cells[i] = cell = u // BIN_COUNT * side + v // BIN_COUNT
            patterns[cell, (level * BIN_COUNT + u % BIN_COUNT) * BIN_COUNT + v % BIN_COUNT] = 1
            counts[cell] += 1
