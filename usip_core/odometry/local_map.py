"""The odometry's local map: points on a hash grid, with planes that are fitted on demand."""

import functools
import math
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.odometry.config import CONFIG
from usip_core.ops import simd
from usip_core.ops.normals import compute_patch_pca

SEARCH_RADIUS = 3.0  # voxels; also the grid's cell size, and the coarse map's voxel size
POINT_SPACING = 0.7  # voxels; a new point that is nearer to the map is dropped
_MAX_ORIGIN_DISTANCE = 200.0  # m
_NEIGHBOR_COUNT = 10
_MIN_INCIDENCE = 0.04  # rad between a plane and the ray to it
_GRID_BITS = 6  # per axis; the grid wraps around, which only adds candidates to a search
_GRID_MASK = (1 << _GRID_BITS) - 1
_LANES = np.arange(simd.WIDTH, dtype=np.float32)


class Matches(NamedTuple):
    """The nearest map points of M queries, with the planes through them."""

    rows: Indices  # (M,) into the queries
    offsets: Floats  # (M, 3) m from the map point to the query
    normals: Floats  # (M, 3)
    plane_variances: Floats  # (M,) m², along the normal
    normal_variances: Floats  # (M,) rad²; 1 if the neighborhood is no plane
    areas: Floats  # (M,) m²; the neighborhood's variance within the plane
    movable_mask: Mask  # (M,) whether the map point was movable in its sweep


class LocalMap:
    """Points in m, oldest first. Its methods take points in the odom frame, as float64."""

    def __init__(self, points: Floats, voxel_size: float, movable_mask: Mask | None = None) -> None:
        self.voxel_size = voxel_size
        self.viewpoint: Floats | None = None  # (3,) the sensor's position for the newest points
        self._origin = np.zeros(3)
        self._points = np.zeros((0, 4), np.float32)  # x, y, z, is movable
        self._append_points(points, movable_mask)

    @functools.cached_property
    def coarse_map(self) -> "LocalMap":
        """A downsampled copy, in which registration has a wider convergence basin."""
        voxel_size = SEARCH_RADIUS * self.voxel_size
        voxels = ops.downsample_voxels(self._points, voxel_size)
        return LocalMap(voxels[:, :3] + self._origin, voxel_size, voxels[:, 3] > 0.5)

    def insert_points(
        self, points: Floats, voxel_size: float, movable_mask: Mask | None = None
    ) -> float:
        """Add those of (N, 3) `points` that the map lacks, and return their fraction."""
        radius = min(POINT_SPACING * voxel_size, self._cell_size)
        is_new = self._find_neighbors(as_float32(points - self._origin), 1, radius)[:, 0] < 0
        self.voxel_size = voxel_size
        self._append_points(points[is_new], None if movable_mask is None else movable_mask[is_new])
        vars(self).pop("coarse_map", None)
        return float(is_new.mean())

    def match_points(self, points: Floats) -> Matches:
        """Return the matches of those (N, 3) `points` that are within SEARCH_RADIUS of the map."""
        queries = (points - self._origin).astype(np.float32, order="C")
        nearest = self._find_neighbors(queries, 1, self._cell_size)[:, 0]
        nearest = nearest[rows := (nearest >= 0).nonzero()[0]]
        self._fit_planes(nearest[self._planes[nearest, 3] == 0])
        planes = self._planes.take(nearest, axis=0)
        targets = self._sorted_points.take(nearest, axis=0)
        offsets = queries.take(rows, axis=0) - targets[:, :3]
        variances = planes[:, 3], planes[:, 4], planes[:, 5]
        return Matches(rows, offsets, planes[:, :3], *variances, targets[:, 3] > 0)

    def _append_points(self, points: Floats, movable_mask: Mask | None) -> None:
        # The origin follows the sensor, so that float32 suffices on any drive.
        origin = points[0].round() if len(points) else self._origin
        if np.abs(origin - self._origin).max() > _MAX_ORIGIN_DISTANCE:
            self._points[:, :3] += self._origin - origin
            self._origin = origin
        rows = np.zeros((len(points), 4), np.float32)
        rows[:, :3], rows[:, 3] = points - self._origin, 0 if movable_mask is None else movable_mask
        self._points = np.concatenate([self._points, rows])[-CONFIG.max_map_point_count :]
        self._cell_size = SEARCH_RADIUS * self.voxel_size
        self._starts = np.zeros((1 << 3 * _GRID_BITS) + 2, np.int32)
        self._sorted_points, cells = np.empty_like(self._points), np.empty(len(self._points), int)
        _sort_into_cells(self._points, self._cell_size, cells, self._starts, self._sorted_points)
        self._sorted_xyz = np.zeros((3, len(self._points) + simd.WIDTH), np.float32)
        self._sorted_xyz[:, : -simd.WIDTH] = self._sorted_points.T[:3]
        self._planes = np.zeros((len(self._points), 6), np.float32)

    def _find_neighbors(self, queries: Floats, count: int, radius: float) -> Indices:
        """Return (N, count) indices into the sorted points, nearest first and padded with -1."""
        indices, grid = np.full((len(queries), count), -1), (self._starts, self._cell_size)
        scratch = np.empty(count, np.float32), np.empty_like(_LANES), _LANES
        _search_cells(self._sorted_xyz, *grid, queries, radius, scratch, indices)
        return indices

    def _fit_planes(self, indices: Indices) -> None:
        centers = self._sorted_points.take(indices, axis=0)
        neighbors = self._find_neighbors(centers, _NEIGHBOR_COUNT, 2 * self._cell_size)
        padded = np.where(neighbors < 0, indices[:, None], neighbors)
        patches = centers, neighbors, *compute_patch_pca(self._sorted_points, centers, padded)
        viewpoint = np.zeros(0) if self.viewpoint is None else self.viewpoint - self._origin
        _store_planes(
            indices, patches, CONFIG.point_noise * self.voxel_size, viewpoint, self._planes
        )


@kernel
def _store_planes(
    indices: Indices, patches: tuple, point_noise: float, viewpoint: Floats, planes: Floats
) -> None:
    """Write each normal, its two variances and its area. `viewpoint` is empty if unknown."""
    centers, neighbors, normals, variances = patches
    for i in range(len(indices)):
        count, squared_range, depth = 0, 0.0, 0.0
        for slot in range(_NEIGHBOR_COUNT):
            count += neighbors[i, slot] >= 0
        # Any three points fit a plane, so few neighbors are weak evidence for one.
        noise = (point_noise * _NEIGHBOR_COUNT / count) ** 2
        variance = variances[i, 0] + noise
        planes[indices[i], 4] = max(variance / (variances[i, 1] + noise), 1.0 * (count <= 4))
        planes[indices[i], 5] = variances[i, 1] + variances[i, 2] + noise
        for axis in range(3):
            planes[indices[i], axis] = normals[i, axis]
        for axis in range(len(viewpoint)):
            ray = centers[i, axis] - viewpoint[axis]
            squared_range, depth = squared_range + ray * ray, depth + ray * normals[i, axis]
        if len(viewpoint):
            # The points of one beam lie on a cone around the sensor, however rough the surface is.
            variance *= 1 + (_MIN_INCIDENCE**2 / (depth * depth / squared_range + 1e-6)) ** 2
        planes[indices[i], 3] = variance


@subroutine
def _hash_cell(x: int, y: int, z: int) -> int:
    return ((z & _GRID_MASK) << 2 * _GRID_BITS) | ((y & _GRID_MASK) << _GRID_BITS) | x & _GRID_MASK


@kernel
def _sort_into_cells(
    points: Floats, cell_size: float, cells: Indices, starts: Indices, sorted_points: Floats
) -> None:
    """A counting sort, after which cell c has the rows from `starts[c]` up to `starts[c + 1]`."""
    scale = 1 / cell_size
    for i in range(len(points)):
        x, y, z = points[i, 0] * scale, points[i, 1] * scale, points[i, 2] * scale
        cells[i] = _hash_cell(math.floor(x), math.floor(y), math.floor(z))
        starts[cells[i] + 2] += 1
    total = 0
    for cell in range(len(starts)):
        total += starts[cell]
        starts[cell] = total
    for i in range(len(points)):
        row = starts[cells[i] + 1]
        starts[cells[i] + 1] += 1
        for axis in range(4):
            sorted_points[row, axis] = points[i, axis]


@subroutine
def _find_cell(position: float, rank: int) -> tuple[int, float]:
    """Return the cell that is `rank`-th nearest to `position` on an axis, and its squared gap."""
    cell = math.floor(position)
    fraction, offset = position - cell, (rank + 1) >> 1
    offset = offset if (fraction > 0.5) == (rank & 1) else -offset
    return cell + offset, max(offset - fraction, fraction - 1 - offset, 0.0) ** 2


@subroutine
def _search_rows(
    xyz: Floats, start: int, end: int, query: tuple[float, ...], scratch: tuple, indices: Indices
) -> None:
    """Merge rows `start` to `end` into the ascending squared distances `best` and `indices`."""
    (best, distances, lanes), size, last = scratch, xyz.shape[1], len(indices) - 1
    for first in range(start, end, simd.WIDTH):
        dx = simd.load(xyz, first) - simd.splat(query[0])
        dy = simd.load(xyz, size + first) - simd.splat(query[1])
        dz = simd.load(xyz, 2 * size + first) - simd.splat(query[2])
        is_valid = simd.load(lanes, 0) < simd.splat(end - first)
        squared = simd.where(is_valid, dx * dx + dy * dy + dz * dz, simd.splat(np.inf))
        if not last:  # One neighbor needs no unpredictable branch.
            distance = -simd.reduce_max(simd.splat(0) - squared)
            row = first + simd.find_first_set(simd.to_bits(squared <= simd.splat(distance)))
            indices[0], best[0] = row if distance < best[0] else indices[0], min(best[0], distance)
            continue
        simd.store(distances, 0, squared)
        bits = simd.to_bits(squared < simd.splat(best[last]))
        while bits:
            lane, bits, rank = simd.find_first_set(bits), bits & (bits - 1), last
            if distances[lane] < best[last]:
                while rank and best[rank - 1] > distances[lane]:
                    best[rank], indices[rank] = best[rank - 1], indices[rank - 1]
                    rank -= 1
                best[rank], indices[rank] = distances[lane], first + lane


@kernel
def _search_cells(
    xyz: Floats,
    starts: Indices,
    cell_size: float,
    queries: Floats,
    radius: float,
    scratch: tuple,
    indices: Indices,
) -> None:
    """`scratch`: the squared distances of one query's neighbors and of one vector; 0 to WIDTH."""
    best = scratch[0]
    last, scale, area = len(best) - 1, 1 / cell_size, cell_size**2
    side = 2 * math.ceil(radius * scale - 1e-6) + 1
    for i in range(len(queries)):
        x, y, z = queries[i, 0], queries[i, 1], queries[i, 2]
        for rank in range(len(best)):
            best[rank] = radius * radius
        for w_rank in range(side):
            w, w_gap = _find_cell(z * scale, w_rank)
            if w_gap * area >= best[last]:
                break
            for v_rank in range(side):
                v, v_gap = _find_cell(y * scale, v_rank)
                if (w_gap + v_gap) * area >= best[last]:
                    break
                for u_rank in range(side):
                    u, u_gap = _find_cell(x * scale, u_rank)
                    if (w_gap + v_gap + u_gap) * area >= best[last]:
                        break
                    cell = _hash_cell(u, v, w)
                    _search_rows(
                        xyz, starts[cell], starts[cell + 1], (x, y, z), scratch, indices[i]
                    )
