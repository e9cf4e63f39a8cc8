"""Splits a merged map into tiles that the networks process as single scans."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Indices, Mask
from usip_core.errors import InputError
from usip_core.preprocessing.config import ORIGIN_THRESHOLDS, RangeOptions
from usip_core.preprocessing.origin import compute_virtual_sensor
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sampling import SAMPLE_SIZE, compute_ranges, sample_returns
from usip_core.preprocessing.sensor_frame import SensorFrame

MAX_TILE_COUNT = 10_000
_SIDE = 32.0  # m; the square in which a tile's results count
_MARGIN = 8.0  # m of context around that square
_MAX_OFFSET = np.array([10, 10, np.inf])  # m from center to sensor; keeps the square in range
_KEY_STRIDE = 1 << 20
_RANGES = RangeOptions(min_range=0.0)


class Tile(NamedTuple):
    scan: PreprocessedScan
    indices: Indices  # (N,) of its points in the map
    center: Floats  # (2,) of its square, in the tile's level frame

    def contains_points(self, level_points: Floats, margin: float = 0.0) -> Mask:
        """Return the (N,) mask of (N, 3) `level_points` within `margin` of the tile's square."""
        return (np.abs(level_points[:, :2] - self.center) <= _SIDE / 2 + margin).all(axis=1)


def iterate_tiles(scan: PreprocessedScan) -> Iterator[Tile]:
    """Yield a map's tiles one at a time, so that their memory does not grow with the map."""
    frame, level = scan.frame, scan.frame.to_level_frame(scan.points)
    is_in_range = compute_ranges(level) < ORIGIN_THRESHOLDS.max_map_range
    rows = np.flatnonzero(is_in_range & scan.points.any(axis=1))
    cells = np.rint(level[rows, :2] / _SIDE).astype(np.int64)
    point_keys = cells[:, 0] * _KEY_STRIDE + cells[:, 1]
    order = point_keys.argsort(kind="stable")
    keys, starts, counts = np.unique(point_keys[order], return_index=True, return_counts=True)
    is_tile = counts >= ORIGIN_THRESHOLDS.min_tile_point_count
    if is_tile.sum() > MAX_TILE_COUNT:
        raise InputError(
            f"the map covers {is_tile.sum():,} tiles of {_SIDE:.0f} m and the limit is "
            f"{MAX_TILE_COUNT:,}; split it into parts"
        )
    rows_by_key = dict(zip(keys.tolist(), np.split(rows[order], starts[1:]), strict=False))
    offsets = [u * _KEY_STRIDE + v for u, v in itertools.product((-1, 0, 1), repeat=2)]
    for key, center in zip(keys[is_tile], cells[order[starts[is_tile]]] * _SIDE, strict=True):
        parts = [rows_by_key[key + offset] for offset in offsets if key + offset in rows_by_key]
        indices = np.sort(np.concatenate(parts))
        indices = indices[(np.abs(level[indices, :2] - center) <= _SIDE / 2 + _MARGIN).all(axis=1)]
        # The median ground point is near the densest ground, where the real sensor passed.
        sample = sample_returns(level[indices], 4 * SAMPLE_SIZE)
        sensor = np.r_[center, np.median(sample[:, 2])]
        sensor += compute_virtual_sensor(sample - sensor).clip(-_MAX_OFFSET, _MAX_OFFSET)
        origin = frame.input_from_level[:3, :3] @ sensor + frame.origin
        tile_frame = SensorFrame(origin, frame.level_from_input, frame.unit)
        tile_scan = PreprocessedScan(scan.points[indices], tile_frame, _RANGES)
        yield Tile(tile_scan, indices, center - sensor[:2])


def split_into_scans(scan: PreprocessedScan) -> Iterator[PreprocessedScan]:
    """Return an iterator over a map's tiles, or over `scan` alone if it is no map."""
    return (tile.scan for tile in iterate_tiles(scan)) if scan.frame.is_map else iter([scan])


def select_densest_tile(scan: PreprocessedScan) -> PreprocessedScan:
    """Return the map's tile with the most points, or `scan` if it is no map."""
    return max(split_into_scans(scan), key=lambda tile: len(tile.points), default=scan)
