"""Classification of points as movable, by the footprint of their cluster in the top view."""

import math

import numpy as np

from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.registration.config import MOVABLE

_PIXEL_SIZE = 0.4  # m
_GRID_SIZE = 320
_DILATION = 2  # pixels; covers roofs and fragments beside a cluster
MOVABLE_RANGE = (_GRID_SIZE / 2 - _DILATION) * _PIXEL_SIZE  # m; farther points share the border


def find_movable_points(scan: Floats, queries: Floats) -> Mask:
    """Return the (Q,) mask of the queries on a free-standing, vehicle-sized cluster of `scan`.

    Both have rows of x, y and the height above the ground, in m.
    """
    heights = scan[:, 2]
    is_in_band = (heights > MOVABLE.min_cluster_height) & (heights < MOVABLE.max_cluster_height)
    seeds = _compute_pixels(scan)[is_in_band]
    is_occupied, is_covered = np.zeros((2, _GRID_SIZE**2), bool)
    is_occupied[seeds] = True
    pixels, extents = np.empty(len(seeds), np.int32), np.empty((len(seeds), 2))
    count = _measure_clusters(seeds, is_occupied, pixels, extents)
    length, width = extents[:count].T
    is_vehicle = (length > MOVABLE.min_length) & (length < MOVABLE.max_length)
    is_vehicle &= width < MOVABLE.max_width
    is_vehicle |= (width > MOVABLE.min_merged_width) & (width < MOVABLE.max_merged_width)
    steps = np.arange(-_DILATION, _DILATION + 1)
    is_covered[pixels[:count][is_vehicle, None, None] + _GRID_SIZE * steps[:, None] + steps] = True
    return is_covered[_compute_pixels(queries)] & (queries[:, 2] < MOVABLE.max_height)


def _compute_pixels(points: Floats) -> Indices:
    positions = as_float32(points) / _PIXEL_SIZE + _GRID_SIZE / 2
    cells = positions.clip(_DILATION, _GRID_SIZE - 1 - _DILATION).astype(np.int32)
    return cells[:, 0] * _GRID_SIZE + cells[:, 1]


@kernel
def _measure_clusters(seeds: Indices, is_occupied: Mask, pixels: Indices, extents: Floats) -> int:
    """Flood-fill from each seed, clearing `is_occupied`, and return the count of filled `pixels`.

    Each one's row of `extents` gets its 8-connected cluster's length and width in m.
    """
    end = 0
    for seed in seeds:
        if not is_occupied[seed]:
            continue
        start = index = end
        pixels[end], is_occupied[seed], end = seed, False, end + 1
        while index < end:
            for step in range(9):
                neighbor = pixels[index] + (step // 3 - 1) * _GRID_SIZE + step % 3 - 1
                if is_occupied[neighbor]:
                    pixels[end], is_occupied[neighbor], end = neighbor, False, end + 1
            index += 1
        length, width = _compute_extents(pixels, start, end)
        for index in range(start, end):
            extents[index, 0], extents[index, 1] = length, width
    return end


@subroutine
def _compute_extents(pixels: Indices, start: int, end: int) -> tuple[float, float]:
    """Return the extents in m of `pixels[start:end]`, along and across their principal axis."""
    total = squares = 0j
    for index in range(start, end):
        position = complex(pixels[index] // _GRID_SIZE, pixels[index] % _GRID_SIZE)
        total, squares = total + position, squares + position * position
    moment = squares * (end - start) - total * total
    yaw = math.atan2(moment.imag, moment.real) / 2
    rotation = complex(math.cos(yaw), -math.sin(yaw)) * _PIXEL_SIZE
    min_x, max_x, min_y, max_y = math.inf, -math.inf, math.inf, -math.inf
    for index in range(start, end):
        aligned = complex(pixels[index] // _GRID_SIZE, pixels[index] % _GRID_SIZE) * rotation
        min_x, max_x = min(min_x, aligned.real), max(max_x, aligned.real)
        min_y, max_y = min(min_y, aligned.imag), max(max_y, aligned.imag)
    return max_x - min_x, max_y - min_y
