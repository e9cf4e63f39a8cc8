"""Ray casting on a grid of columns, and the vote that separates static from moving obstacles.

A column is a grid cell with a 64-bit mask of z slices. The slices wrap around every 8 m, so
masks of any elevation can be compared.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.mapping.grid_config import GRID, GridOptions
from usip_core.mapping.map_scans import MapScan

_SLICE_HEIGHT = 0.125  # m
_SLICE_COUNT = 64
_TIE_BREAK = 0.01  # votes


class Columns(NamedTuple):
    """The K cells in which one scan has obstacle points."""

    cells: Indices  # (K, 2) along x and y, from the map's origin
    slices: np.ndarray  # (K,) uint64; of the points within `hit_radius`
    z: Floats  # (K,) m in the map frame, of one of the points
    # (K, 3) other scans that confirm the obstacle, that contradict it, and that cross its cell
    votes: Indices

    def compute_static_mask(self, resolution: float) -> Mask:
        """Return the (K,) mask of static obstacles. Nearby columns share their mean votes."""
        positions = np.c_[(self.cells - self.cells[:1]) * resolution, np.zeros(len(self.cells))]
        groups, _ = ops.index_voxels(positions, GRID.vote_sharing_size)
        # Rays pass just above and below a table top, in the same slice.
        is_thin = self.slices & (self.slices - np.uint64(1)) == 0
        weights = GRID.min_hit_ratio * np.where(is_thin, GRID.thin_miss_weight, 1.0)
        scores = self.votes[:, 0] - weights * self.votes[:, 1]
        # This only breaks ties: what many scans pass at other heights and none sees is an outlier.
        scores -= _TIE_BREAK * (self.votes[:, 2] >= GRID.min_crossing_count)
        return np.asarray(scores + (np.bincount(groups, scores) / np.bincount(groups))[groups] >= 0)


class ScanWindow:
    """The columns around one scan, up to `ray_range`."""

    def __init__(self, scan: MapScan, options: GridOptions) -> None:
        self._scan, self._options = scan, options
        resolution, limit = options.resolution, options.ray_range
        center = scan.position / (resolution, resolution, _SLICE_HEIGHT)
        self._radius = round(GRID.hit_radius / resolution)
        self.border = math.ceil(scan.max_gap / resolution) + 2
        low, high = (
            np.array([reduce(scan.points[:, axis], initial=0) for axis in (0, 1)])
            for reduce in (np.min, np.max)
        )
        low, high = (center[:2] + ends.clip(-limit, limit) / resolution for ends in (low, high))
        self.corner = np.floor(low).astype(np.int64) - self.border  # (2,) cell of index 0, 0
        self.shape = tuple(np.floor(high).astype(np.int64) + self.border + 1 - self.corner)
        self._center = center - (*self.corner, center[2] // _SLICE_COUNT * _SLICE_COUNT)
        scale = np.array([resolution, resolution, _SLICE_HEIGHT], np.float32)
        self._coordinates = as_float32(scan.points / scale + self._center.astype(np.float32))
        self._is_near = np.einsum("ij,ij->i", scan.points[:, :2], scan.points[:, :2]) < limit**2

    def select_rows(self, min_height: float, max_height: float) -> Indices:
        """Return the (M,) indices of the scan's points in range and between two heights (m)."""
        heights = self._scan.heights
        return np.flatnonzero(self._is_near & (heights >= min_height) & (heights <= max_height))

    def get_indices(self, rows: Indices) -> Indices:
        """Return the (M, 2) window indices of the scan's points `rows`."""
        return self._coordinates[rows, :2].astype(np.int64)

    def find_columns(self) -> tuple[Columns, Indices, Indices]:
        """Return the scan's columns, its (M,) obstacle rows and the (M,) column of each."""
        rows = self.select_rows(self._options.min_height, self._options.max_height)
        indices = self.get_indices(rows)
        column_indices, count = ops.index_voxels(np.c_[indices, np.zeros(len(rows))], 1.0)
        samples = np.empty(count, np.int64)
        samples[column_indices] = np.arange(len(rows))
        indices, z = indices[samples], self._scan.points[rows[samples], 2] + self._scan.position[2]
        slices, votes = self._draw_hits()[*indices.T], np.zeros((count, 3), np.int32)
        return Columns(indices + self.corner, slices, z, votes), rows, column_indices

    def cast_rays(self) -> np.ndarray:
        """Return the window's uint64 masks of the slices that rays crossed below `max_height`."""
        passes, options, scan = np.zeros(self.shape, np.uint64), self._options, self._scan
        if not math.isnan(scan.sensor_height):
            limits = options.max_height, options.ray_range / options.resolution
            heights = as_float32(scan.heights)
            _cast_rays(self._center, scan.sensor_height, self._coordinates, heights, limits, passes)
        return passes

    def add_votes(self, passes: np.ndarray, others: Sequence[Columns]) -> None:
        """Count this scan, with the result of `cast_rays`, for or against other scans' columns."""
        hits, resolution = self._draw_hits(), self._options.resolution
        distances = GRID.miss_margin, GRID.min_miss_offset, GRID.max_miss_offset
        steps = tuple(max(round(distance / resolution), 1) for distance in distances)
        sensor = np.r_[self._center[:2], self._scan.position[2]]
        for columns in others:
            _add_votes(*columns, self.corner, sensor, hits, passes, steps)

    def _draw_hits(self) -> np.ndarray:
        hits = np.zeros(self.shape, np.uint64)
        rows = self.select_rows(self._options.min_height, self._options.max_height)
        _draw_hits(self._coordinates[rows], self._radius, hits)
        return hits


def vote_on_columns(
    scans: Sequence[MapScan],
    options: GridOptions,
    handle_rays: Callable[[MapScan, ScanWindow, np.ndarray], None] = lambda *_: None,
) -> list[Columns]:
    """Return each scan's columns with their votes. `handle_rays` gets each `cast_rays` result."""
    columns = [ScanWindow(scan, options).find_columns()[0] for scan in scans]
    for scan, targets in zip(scans, _assign_voters(scans, options.ray_range), strict=True):
        passes = (window := ScanWindow(scan, options)).cast_rays()
        if targets:
            window.add_votes(passes, [columns[index] for index in targets])
        handle_rays(scan, window, passes)
    return columns


def _assign_voters(scans: Sequence[MapScan], radius: float) -> list[list[int]]:
    """Return, for each scan, the scans whose columns it tests.

    A scan is tested by its nearest neighbors, which see the same surfaces, and by a sample of the
    others within `radius`, which were taken at other times.
    """
    positions = np.array([scan.position for scan in scans])
    voters = np.flatnonzero([not (s.spacing or math.isnan(s.sensor_height)) for s in scans])
    tree, count = KDTree(positions[voters]), GRID.max_voter_count // 2
    targets: list[list[int]] = [[] for _ in scans]
    for index, position in enumerate(positions):
        neighbors = voters[tree.query_ball_point(position, radius)]
        neighbors = neighbors[neighbors != index]
        neighbors = neighbors[np.linalg.norm(positions[neighbors] - position, axis=1).argsort()]
        for voter in (*neighbors[:count], *ops.sample_evenly(np.sort(neighbors[count:]), count)):
            targets[voter].append(index)
    return targets


@subroutine
def _encode_slice(coordinate: float) -> np.uint64:
    return np.uint64(1) << np.uint64(math.floor(coordinate) & (_SLICE_COUNT - 1))


@kernel
def _draw_hits(coordinates: Floats, radius: int, hits: np.ndarray) -> None:
    for i in range(len(coordinates)):
        u, v, bit = int(coordinates[i, 0]), int(coordinates[i, 1]), _encode_slice(coordinates[i, 2])
        for a in range(u - radius, u + radius + 1):
            for b in range(v - radius, v + radius + 1):
                hits[a, b] |= bit


@kernel
def _cast_rays(
    origin: Floats,
    origin_height: float,
    ends: Floats,
    heights: Floats,
    limits: tuple[float, float],
    passes: np.ndarray,
) -> None:
    """Draw each ray while it is within `limits` and above the ground, which is taken as linear."""
    max_height, max_length = limits
    for i in range(len(ends)):
        du, dv, dw = ends[i, 0] - origin[0], ends[i, 1] - origin[1], ends[i, 2] - origin[2]
        start, end = 0.0, min(1.0, max_length / math.hypot(du, dv))
        rise = heights[i] - origin_height
        if origin_height > max_height:
            start = (max_height - origin_height) / rise if rise < 0 else np.inf
        elif rise > 0:
            end = min(end, (max_height - origin_height) / rise)
        if heights[i] < 0 < origin_height:
            end = min(end, -origin_height / rise)
        step_count = max(abs(du), abs(dv), 1.0)
        if start <= end:
            du, dv, dw = du / step_count, dv / step_count, dw / step_count
            for step in range(int(start * step_count), int(end * step_count) + 1):
                u, v = np.uint32(origin[0] + step * du), np.uint32(origin[1] + step * dv)
                passes[u, v] |= _encode_slice(origin[2] + step * dw)


@subroutine
def _read_column(columns: np.ndarray, u: float, v: float) -> np.uint64:
    is_inside = 0 <= u < columns.shape[0] and 0 <= v < columns.shape[1]
    return columns[int(u), int(v)] if is_inside else np.uint64(0)


@kernel
def _add_votes(
    cells: Indices,
    slices: np.ndarray,
    z: Floats,
    votes: Indices,
    corner: Indices,
    sensor: Floats,
    hits: np.ndarray,
    passes: np.ndarray,
    steps: tuple[int, ...],
) -> None:
    """A miss needs rays on both sides, because those that graze a wall also cross its cells."""
    margin, min_offset, max_offset = steps
    for i in range(len(cells)):
        u, v, mask = cells[i, 0] - corner[0] + 0.5, cells[i, 1] - corner[1] + 0.5, slices[i]
        if abs(z[i] - sensor[2]) > _SLICE_HEIGHT * _SLICE_COUNT / 2:
            continue
        if _read_column(hits, u, v) & mask:
            votes[i, 0] += 1
            continue
        votes[i, 2] += _read_column(passes, u, v) != 0
        if _read_column(passes, u, v) & mask:
            distance = max(math.hypot(u - sensor[0], v - sensor[1]), 1.0)
            du, dv = (u - sensor[0]) / distance, (v - sensor[1]) / distance
            u, v, left, right = u + margin * du, v + margin * dv, np.uint64(0), np.uint64(0)
            for offset in range(min_offset, max_offset + 1):
                left |= _read_column(passes, u - offset * dv, v + offset * du)
                right |= _read_column(passes, u + offset * dv, v - offset * du)
            mask |= mask << np.uint64(1) | mask >> np.uint64(1)
            votes[i, 1] += (left & mask != 0) and (right & mask != 0)
