"""A scan's range image, and visibility queries against it."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel
from usip_core.ops.dispatch import operation
from usip_core.ops.lazy_torch import Tensor, torch

# The default projection is cylindrical: it stores horizontal ranges, in pixels of about 0.5° within
# elevations of ±32°. The spherical projection stores Euclidean ranges in all directions.
ROWS = 160
COLUMNS = 768
ROW_SLOPE = 0.008
SPHERICAL_COLUMNS = 400


def get_resolution(is_spherical: bool) -> tuple[int, float]:
    """Return the column count, and the rows per unit of z / range."""
    return (SPHERICAL_COLUMNS, ROWS / 2) if is_spherical else (COLUMNS, 1 / ROW_SLOPE)


def project_tensor_points(points: Tensor, is_spherical: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return pixel indices (0 outside the image), ranges and an in-image mask."""
    (x, y, z), (columns, row_scale) = points.unbind(dim=-1), get_resolution(is_spherical)
    ranges = points.norm(dim=-1) if is_spherical else (x * x + y * y).sqrt()
    x_ratio = x / (x.abs() + y.abs())
    column = (torch.where(y >= 0, 1 - x_ratio, 3 + x_ratio) * (columns / 4)).clamp(max=columns - 1)
    row = z / ranges * row_scale + ROWS / 2
    is_inside = (row >= 0) & (row < ROWS) & (column >= 0)
    return (row.long() * columns + column.long()).where(is_inside, 0), ranges, is_inside


@cuda_ext.define_kernel
def _range_image(points: Tensor, is_spherical: bool = False) -> Tensor:
    pixels, ranges, is_inside = project_tensor_points(points, is_spherical)
    image = points.new_full((ROWS * get_resolution(is_spherical)[0],), math.inf)
    image.scatter_reduce_(0, pixels, ranges.where(is_inside, math.inf), "amin")
    return image.view(ROWS, -1)


@operation(_range_image)
def render_range_image(points: Floats, is_spherical: bool = False) -> Floats:
    """Return the (ROWS, columns) minimum range of (N, 3) `points` per pixel; infinite if empty."""
    image = np.full((ROWS, get_resolution(is_spherical)[0]), np.inf, np.float32)
    _scatter_minimum(*project_to_pixels(points, is_spherical), image.reshape(-1))
    return image


@cuda_ext.define_kernel
def _ray_overshoot(image: Tensor, points: Tensor, rows: int) -> Tensor:
    pixels, ranges, is_inside = project_tensor_points(points, is_spherical=False)
    filled, padded = image, torch.nn.functional.pad(image, (0, 0, rows, rows), value=math.inf)
    for step in (sign * size for size in range(1, rows + 1) for sign in (1, -1)):
        filled = filled.where(filled < math.inf, padded[rows + step :][:ROWS])
    overshoot = filled.take(pixels) - ranges
    return overshoot.where(is_inside & (overshoot < math.inf), math.nan)


@operation(_ray_overshoot)
def compute_ray_overshoot(image: Floats, points: Floats, rows: int) -> Floats:
    """Return the (...) measured range minus the range of (..., 3) `points`; negative if occluded.

    `image` is cylindrical. An empty pixel takes the nearest return within `rows` rows, or NaN.
    """
    pixels, ranges = project_to_pixels(points)
    _lookup_ranges(as_float32(image).reshape(-1), pixels, rows, measured := np.empty_like(ranges))
    return (measured - ranges).reshape(points.shape[:-1])


def project_to_pixels(points: Floats, is_spherical: bool = False) -> tuple[Indices, Floats]:
    """Return the (N,) flat pixel indices of (..., 3) `points`, -1 outside, and their ranges."""
    pixels, ranges = np.empty(points.size // 3, np.int32), np.empty(points.size // 3, np.float32)
    resolution = get_resolution(is_spherical)
    _project_points(as_float32(points).reshape(-1), is_spherical, resolution, pixels, ranges)
    return pixels, ranges


@kernel
def _project_points(
    coordinates: Floats, is_spherical: bool, resolution: tuple, pixels: Indices, ranges: Floats
) -> None:
    columns, row_scale = np.int32(resolution[0]), np.float32(resolution[1])
    for i in range(len(pixels)):
        x, y, z = coordinates[3 * i], coordinates[3 * i + 1], coordinates[3 * i + 2]
        ranges[i] = distance = np.sqrt(x * x + y * y + (z * z if is_spherical else np.float32(0)))
        # A pseudo-angle in [0, 4] that is monotonic in the azimuth and needs no arctangent.
        x_ratio = x / (abs(x) + abs(y))
        azimuth = np.float32(1) - x_ratio if y >= 0 else np.float32(3) + x_ratio
        column = min(azimuth * np.float32(columns / 4), np.float32(columns - 1))
        row = z / distance * row_scale + np.float32(ROWS / 2)
        is_inside = (row >= 0) & (row < np.float32(ROWS)) & (azimuth >= 0)
        pixels[i] = np.int32(row) * columns + np.int32(column) if is_inside else -1


@kernel
def _scatter_minimum(pixels: Indices, ranges: Floats, image: Floats) -> None:
    for i in range(len(pixels)):
        if pixels[i] >= 0:
            pixel = np.uint32(pixels[i])
            image[pixel] = min(image[pixel], ranges[i])


@kernel
def _lookup_ranges(image: Floats, pixels: Indices, rows: int, measured: Floats) -> None:
    for i in range(len(pixels)):
        measured[i] = np.nan
        for step in range(2 * rows + 1 if pixels[i] >= 0 else 0):
            pixel = pixels[i] + (step + 1) // 2 * (COLUMNS if step % 2 else -COLUMNS)
            if 0 <= pixel < len(image) and image[pixel] < np.inf:
                measured[i] = image[pixel]
                break
