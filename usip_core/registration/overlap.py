"""The overlap and free-space violations of two scans, and ICP for many poses at once."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.config import MOVABLE, VERIFICATION
from usip_core.registration.dynamic_objects import find_movable_points
from usip_core.registration.rigid_transform import apply_pose_increments

INLIER = 1
IN_FREE_SPACE = -1  # Any other point is unobserved, with the state 0.
VOXEL_SIZE = 0.4  # cells

_MAX_POINT_COUNT = 4096
_MAX_RAY_COUNT = 40_000
_NEIGHBOR_COUNT = 10
_GRID_SPACING = 0.6  # cells
_LOSS_SCALES = (0.6, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.1)  # cells, for each ICP iteration
_MIN_WINDOW_RADIUS = 0.15  # cells around a point in the range image
_MAX_WINDOW_RADIUS = 6  # pixels
_VIOLATION_WEIGHT = 5.0  # inliers that one point in free space cancels
_MAX_PLANE_DISTANCE = VERIFICATION.max_plane_distance
_MAX_POINT_DISTANCE = VERIFICATION.max_point_distance
_FREE_SPACE_MARGIN = VERIFICATION.free_space_margin

type _Vector = tuple[float, float, float]
type _Index = tuple[Floats, Floats, Indices, np.ndarray, float]  # see SurfaceModel._index


@dataclass(frozen=True)
class SurfaceModel:
    """A scan's surfaces and observed free space, in its level frame and in m."""

    points: Floats  # (N, 3) downsampled
    is_movable: Mask  # (N,)
    ray_endpoints: Floats  # (R, 3) of rays from the origin
    cell: float

    @classmethod
    def from_scan(cls, scan: PreprocessedScan, cell: float) -> Self:
        """Return the model at the scale `cell`, in m."""
        scan = scan.apply_scale(scan.frame.close_range_scale)
        xyz, height, _ = (tensor.numpy() for tensor in scan.get_level_cloud())
        stride = len(xyz) // _MAX_RAY_COUNT + 1
        rays = np.column_stack([xyz[::stride], height[::stride]]) / np.float32(scan.frame.scale)
        voxels = ops.downsample_voxels(rays, VOXEL_SIZE * cell)
        voxels = ops.sample_evenly(voxels, _MAX_POINT_COUNT)
        is_movable = np.zeros(len(voxels), bool)
        if cell > MOVABLE.min_cell:
            is_movable = find_movable_points(rays[:, [0, 1, 3]], voxels[:, [0, 1, 3]])
        return cls(as_float32(voxels[:, :3]), is_movable, as_float32(rays[:, :3]), cell)

    @classmethod
    def from_points(cls, points: Floats, cell: float) -> Self:
        """Return the model of (N, 3) static, downsampled float32 points around their sensor."""
        return cls(points, np.zeros(len(points), bool), points, cell)

    def build_indices(self) -> None:
        """Fill the cached properties, so that two scans can do so concurrently."""
        if len(self.points):
            _ = self._index, self._range_image, self.weights, self.is_dense, self.vertical_points

    def refine_poses(
        self, points: Floats, poses: Floats, loss_scales: tuple[float, ...] = _LOSS_SCALES
    ) -> Floats:
        """Return (S, 4, 4) self_from_points after robust point-to-plane ICP of (N, 3) points."""
        points = as_float32(points)
        # The damping leaves the pose unchanged along degenerate directions.
        damping = np.diag([1.0] * 3 + [100 * self.cell**2] * 3)
        for scale in loss_scales:
            system = _build_systems(points, poses, self._index, scale * self.cell)
            increments = np.linalg.solve(system[:, :6, :6] + damping, -system[:, :6, 6:])
            poses = apply_pose_increments(poses, increments[..., 0])
        return poses

    def classify_points(
        self, points: Floats, normals: Floats, poses: Floats
    ) -> tuple[np.ndarray, Indices]:
        """Return the (S, N) states and nearest points under (S, 4, 4) self_from_points.

        `points` and `normals` are (N, 3) float32. A normal of zero matches any surface.
        """
        positions = np.empty((len(poses) * len(points), 3), np.float32)
        nearest = np.empty(len(positions), np.int64)
        states = _classify_points(points, normals, poses, self._index, positions, nearest)
        candidates = np.flatnonzero(states == IN_FREE_SPACE)
        states[candidates] *= self.is_in_free_space(positions.take(candidates, axis=0))
        return states.reshape(len(poses), -1), nearest.reshape(len(poses), -1)

    def is_in_free_space(self, points: Floats) -> Mask:
        """Return the (N,) mask of the (N, 3) points that this scan's rays passed through."""
        pixels, ranges = ops.project_to_pixels(points, is_spherical=True)
        return _find_free_points(pixels, ranges, self._range_image, self.cell)

    @functools.cached_property
    def normals(self) -> Floats:
        """(N, 3), each scaled by its neighborhood's planarity, from 0 to 1."""
        normals, variances = ops.compute_local_pca(self.points, self._neighbors)
        minor, medium, major = np.sqrt(variances.T) + np.float32(1e-3 * self.cell)
        return normals * np.minimum(2 * (medium - minor) / major, 1)[:, None]

    @functools.cached_property
    def weights(self) -> Floats:
        """(N,), 0 if movable, and low for a frequent normal: a floor fits any planar motion."""
        scatter = self.normals.T @ self.normals / max(len(self.normals), 1)
        return ~self.is_movable / (0.15 + (self.normals @ scatter * self.normals).sum(axis=1))

    @functools.cached_property
    def is_dense(self) -> Mask:
        """(N,) whether the neighbors fill a patch. Two crossing scan lines also span a plane."""
        offsets = self.points[self._neighbors[:, -1]] - self.points
        return np.square(offsets).sum(axis=1) < (VERIFICATION.max_patch_radius * self.cell) ** 2

    @functools.cached_property
    def vertical_points(self) -> Floats:
        """(V, 3), selected by their neighbors' height span: rings on the ground lack normals."""
        return self.points[np.ptp(self.points[:, 2][self._neighbors.T], axis=0) > 0.3 * self.cell]

    @functools.cached_property
    def _neighbors(self) -> Indices:
        return ops.find_k_nearest(self.points, self.points, _NEIGHBOR_COUNT)

    @functools.cached_property
    def _index(self) -> _Index:
        grid = _build_grid(self.points, self.cell)
        return self.points, self.normals, self._neighbors, grid, self.cell

    @functools.cached_property
    def _range_image(self) -> Floats:
        return ops.render_range_image(self.ray_endpoints, is_spherical=True)


def classify_pair(source: SurfaceModel, target: SurfaceModel, poses: Floats) -> np.ndarray:
    """Return the (S, N + M) states of both scans' points under (S, 4, 4) target_from_source."""
    forward, _ = target.classify_points(source.points, source.normals, poses)
    backward, _ = source.classify_points(target.points, target.normals, np.linalg.inv(poses))
    return np.concatenate([forward, backward], axis=1)


def measure_overlap(source: SurfaceModel, target: SurfaceModel, poses: Floats) -> Floats:
    """Return (2, S) for (S, 4, 4) target_from_source: the overlaps and the violation ratios.

    These are inliers / all and free / (free + inliers), over both scans' weighted static points.
    """
    weights, states = np.r_[source.weights, target.weights], classify_pair(source, target, poses)
    inliers, free = (((states == state) * weights).sum(axis=1) for state in (INLIER, IN_FREE_SPACE))
    return np.array([inliers / (weights.sum() + 1e-9), free / (inliers + free + 1e-9)])


def compute_fit_score[Ratio: (float, Floats)](overlap: Ratio, violation: Ratio) -> Ratio:
    """Return the overlap, less a penalty for the free-space violation ratio."""
    return overlap * (1 - _VIOLATION_WEIGHT * violation / (1.001 - violation))


@subroutine
def _hash_voxel(u: int, v: int, w: int) -> int:
    """The grid wraps around. Distant points that collide fail the later distance test."""
    return (u & 127) << 13 | (v & 127) << 6 | w & 63


@subroutine
def _compute_distance_sq(points: Floats, i: int, point: _Vector) -> float:
    dx, dy, dz = points[i, 0] - point[0], points[i, 1] - point[1], points[i, 2] - point[2]
    return dx * dx + dy * dy + dz * dz


@subroutine
def _compute_residual(points: Floats, normals: Floats, i: int, point: _Vector) -> float:
    dx, dy, dz = point[0] - points[i, 0], point[1] - points[i, 1], point[2] - points[i, 2]
    return dx * normals[i, 0] + dy * normals[i, 1] + dz * normals[i, 2]


@subroutine
def _rotate_row(pose: Floats, rows: Floats, i: int) -> _Vector:
    x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z,
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z,
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z,
    )


@kernel
def _build_grid(points: Floats, cell: float) -> np.ndarray:
    """Return, for each voxel near a surface, 1 + the index of the point nearest to its center."""
    grid, scaled = np.zeros(1 << 20, np.int16), points / np.float32(_GRID_SPACING * cell)
    for i in range(len(points)):
        x, y, z = math.floor(scaled[i, 0]), math.floor(scaled[i, 1]), math.floor(scaled[i, 2])
        for u in range(x - 1, x + 2):
            for v in range(y - 1, y + 2):
                for w in range(z - 1, z + 2):
                    slot, center = _hash_voxel(u, v, w), (u + 0.5, v + 0.5, w + 0.5)
                    distance_sq, j = _compute_distance_sq(scaled, i, center), grid[slot] - 1
                    if j < 0 or distance_sq < _compute_distance_sq(scaled, j, center):
                        grid[slot] = i + 1
    return grid


@subroutine
def _find_nearest(index: _Index, point: _Vector) -> tuple[int, float]:
    """Return the approximate nearest point and its squared distance in cells, or infinity."""
    points, _, neighbors, grid, cell = index
    size, nearest, min_distance_sq = _GRID_SPACING * cell, 0, np.inf
    x, y, z = point[0] / size, point[1] / size, point[2] / size
    start = grid[_hash_voxel(math.floor(x), math.floor(y), math.floor(z))] - 1
    for k in range(neighbors.shape[1] if start >= 0 else 0):
        distance_sq = _compute_distance_sq(points, neighbors[start, k], point)
        if distance_sq < min_distance_sq:
            nearest, min_distance_sq = neighbors[start, k], distance_sq
    return nearest, min_distance_sq / (cell * cell)


@kernel
def _build_systems(source: Floats, poses: Floats, index: _Index, loss_scale: float) -> Floats:
    """Return the (S, 7, 7) weighted outer products of each row: 6 Jacobian terms and a residual."""
    systems, row, (points, normals) = np.zeros((len(poses), 8, 8)), np.zeros(8), index[:2]
    for s in range(len(poses)):
        pose, system = poses[s], systems[s]
        for i in range(len(source)):
            x, y, z = _rotate_row(pose, source, i)
            point = x + pose[0, 3], y + pose[1, 3], z + pose[2, 3]
            j, distance_sq = _find_nearest(index, point)
            if distance_sq < 2:
                row[0], row[1], row[2] = nx, ny, nz = normals[j, 0], normals[j, 1], normals[j, 2]
                row[3], row[4], row[5] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx
                row[6] = _compute_residual(points, normals, j, point)
                weight = 1 / ((1 + (row[6] / loss_scale) ** 2) ** 2 * (1 + distance_sq))
                for a in range(7):
                    for b in range(8):
                        system[a, b] += weight * row[a] * row[b]
    return systems[:, :7, :7]


@kernel
def _classify_points(
    source: Floats,
    source_normals: Floats,
    poses: Floats,
    index: _Index,
    positions: Floats,
    nearest: Indices,
) -> np.ndarray:
    """Fill `positions` and `nearest`. The caller must confirm each state IN_FREE_SPACE."""
    states, (points, normals, _, _, cell) = np.zeros(len(positions), np.int8), index
    for s in range(len(poses)):
        pose = poses[s]
        for i in range(len(source)):
            (x, y, z), k = _rotate_row(pose, source, i), s * len(source) + i
            point = x + pose[0, 3], y + pose[1, 3], z + pose[2, 3]
            positions[k, 0], positions[k, 1], positions[k, 2] = point
            j, distance_sq = _find_nearest(index, point)
            nearest[k] = j
            states[k] = IN_FREE_SPACE if distance_sq > VOXEL_SIZE**2 else 0
            if distance_sq < _MAX_POINT_DISTANCE**2:
                nx, ny, nz = _rotate_row(pose, source_normals, i)
                planarity = _compute_distance_sq(normals, j, (0.0, 0.0, 0.0))
                are_planar = min(planarity, nx * nx + ny * ny + nz * nz) >= 0.5
                cosine = nx * normals[j, 0] + ny * normals[j, 1] + nz * normals[j, 2]
                # Without a plane, the point-to-point distance counts instead.
                error = (_compute_residual(points, normals, j, point) / cell) ** 2
                error += distance_sq * (1 - planarity) / 8
                if error < _MAX_PLANE_DISTANCE**2 and (not are_planar or abs(cosine) > 0.5):
                    states[k] = INLIER
    return states


@subroutine
def _is_free(image: Floats, pixel: int, distance: float, cell: float) -> bool:
    """Whether rays passed on all four sides of the pixel, and none in the window ended earlier."""
    (height, width), (row, column), sides = image.shape, divmod(pixel, image.shape[1]), 0
    min_radius = min(_MIN_WINDOW_RADIUS * cell / distance * (height / 2), _MAX_WINDOW_RADIUS)
    min_range = 1.03 * distance + _FREE_SPACE_MARGIN * cell
    for radius in range(_MAX_WINDOW_RADIUS + 1):
        for dv in range(max(-radius, -row), min(radius + 1, height - row)):
            for du in range(-radius, radius + 1, 1 if abs(dv) == radius else 2 * radius):
                # A negative column wraps around by itself.
                measured = image[row + dv, column + du - width * (column + du >= width)]
                if measured < min_range:
                    return False
                if measured < np.inf:
                    sides |= (dv > 0) | (dv < 0) << 1 | (du > 0) << 2 | (du < 0) << 3
        if sides == 15 and radius >= min_radius:
            return True
    return False


@kernel
def _find_free_points(pixels: Indices, ranges: Floats, image: Floats, cell: float) -> Mask:
    is_free = np.empty(len(pixels), np.bool_)
    for i in range(len(pixels)):
        is_free[i] = pixels[i] >= 0 and _is_free(image, pixels[i], ranges[i], cell)
    return is_free
