"""Selection of points by range, height or depth order."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32, as_indices
from usip_core.jit import kernel
from usip_core.ops.dispatch import as_contiguous_float32, operation, remove_nan_rows, remove_padding
from usip_core.ops.lazy_torch import Tensor, torch


@cuda_ext.define_kernel
def _mask_by_range(points: Tensor, low: float, high: float) -> Tensor:
    squared = points.square().sum(dim=1, keepdim=True)
    return points.where((squared > low * low) & (squared <= high * high), math.nan)


def _crop_by_range_gpu(points: Tensor, min_range: float, max_range: float) -> tuple[Tensor, Tensor]:
    limits = float(min_range), float(max_range)
    return remove_nan_rows(_mask_by_range(as_contiguous_float32(points), *limits))


@operation(_crop_by_range_gpu)
def crop_by_range(points: Floats, min_range: float, max_range: float) -> tuple[Floats, Indices]:
    """Return the finite (M, 3) points with min_range < range <= max_range, and (M,) indices."""
    rows, indices = np.empty((len(points), 3), np.float32), np.empty(len(points), np.int64)
    count = _crop_by_range(as_float32(points), float(min_range), float(max_range), rows, indices)
    return rows[:count], indices[:count]


@cuda_ext.define_kernel
def _mask_by_height(points: Tensor, heights: Tensor, low: float, high: float, far: float) -> Tensor:
    is_far = points[:, :2].square().sum(dim=1) > far * far
    is_between = ((heights > low) | (is_far & (heights > -low))) & (heights < high)
    return torch.column_stack([points, heights]).where(is_between[:, None], math.nan)


def _crop_by_height_gpu(
    points: Tensor, heights: Tensor, low: float, high: float, far: float = np.inf
) -> tuple[Tensor, Tensor]:
    points, heights = as_contiguous_float32(points), as_contiguous_float32(heights)
    return remove_nan_rows(_mask_by_height(points, heights, float(low), float(high), float(far)))


@operation(_crop_by_height_gpu)
def crop_by_height(
    points: Floats, heights: Floats, low: float, high: float, far: float = np.inf
) -> tuple[Floats, Indices]:
    """Return (M, 4) rows of x, y, z and height with low < height < high, and (M,) indices.

    Beyond the horizontal range `far`, the lower bound is `-low`.
    """
    limits = float(low), float(high), float(far)
    rows, indices = np.empty((len(points), 4), np.float32), np.empty(len(points), np.int64)
    count = _crop_by_height(as_float32(points), as_float32(heights), limits, rows, indices)
    return rows[:count], indices[:count]


def _find_nearest_per_pixel_gpu(pixels: Tensor, ranges: Tensor, pixel_count: int) -> Tensor:
    # Non-negative floats sort like their bit patterns, so one integer holds range and index.
    indices = torch.arange(len(pixels), device=pixels.device)
    keys = as_contiguous_float32(ranges).view(torch.int32).long() << 32 | indices
    no_key = torch.iinfo(torch.long).max
    slots = pixels.where((pixels >= 0) & (pixels < pixel_count), pixel_count)
    minima = keys.new_full((pixel_count + 1,), no_key).scatter_reduce_(0, slots, keys, "amin")[:-1]
    return remove_padding((minima & 0xFFFFFFFF).where(minima != no_key, -1))


@operation(_find_nearest_per_pixel_gpu)
def find_nearest_per_pixel(pixels: Indices, ranges: Floats, pixel_count: int) -> Indices:
    """Return the index of the nearest point in each occupied pixel of [0, pixel_count)."""
    nearest = np.full(pixel_count, -1, np.int64)
    _fill_depth_buffer(as_indices(pixels), as_float32(ranges), nearest)
    return nearest[nearest >= 0]


@kernel
def _crop_by_range(points: Floats, low: float, high: float, rows: Floats, indices: Indices) -> int:
    count = 0
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        if low * low < x * x + y * y + z * z <= high * high:
            rows[count, 0], rows[count, 1], rows[count, 2] = x, y, z
            indices[count] = i
            count += 1
    return count


@kernel
def _fill_depth_buffer(pixels: Indices, ranges: Floats, nearest: Indices) -> None:
    for i in range(len(pixels)):
        pixel = pixels[i]
        if 0 <= pixel < len(nearest) and (nearest[pixel] < 0 or ranges[i] < ranges[nearest[pixel]]):
            nearest[pixel] = i


@kernel
def _crop_by_height(
    points: Floats, heights: Floats, limits: tuple[float, ...], rows: Floats, indices: Indices
) -> int:
    (low, high, far), count = limits, 0
    for i in range(len(points)):
        is_far = points[i, 0] * points[i, 0] + points[i, 1] * points[i, 1] > far * far
        if (min(low, -low) if is_far else low) < heights[i] < high:
            for axis in range(3):
                rows[count, axis] = points[i, axis]
            rows[count, 3], indices[count] = heights[i], i
            count += 1
    return count
