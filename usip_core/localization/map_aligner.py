"""The pose filter's measurement update: the odometry's registration, on a map's keyframes."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.linalg import inv

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.geometry import transform_points
from usip_core.localization.config import TRACKING
from usip_core.localization.pose_search import search_pose
from usip_core.mapping.map_file import KeypointMap
from usip_core.odometry.covariance import update_gaussian
from usip_core.odometry.local_map import LocalMap
from usip_core.odometry.masks import mark_vehicles
from usip_core.odometry.state import POSE, STATE_SIZE, FilterState
from usip_core.odometry.sweep import Sweep
from usip_core.odometry.update import LEVER_ARM, update_state
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.config import STREET_CELL
from usip_core.registration.overlap import VOXEL_SIZE, SurfaceModel, compute_fit_score
from usip_core.registration.rigid_transform import apply_pose_increments, compute_pose_increments

_PASS_RADIUS = 8  # keyframes of a local map before and after its central one, in the map's order
_TILE_COUNT = 9  # keyframes of a local map in the map of a merged cloud
_CANDIDATE_COUNT = 16  # nearest keyframes whose viewing directions are compared
_VIEW_WEIGHT = 5.0  # cells of distance for each unit between two mean ray directions
_MIN_VOXEL_SIZE = 0.2  # cells; half of the keyframes' resolution
_MAX_POINT_COUNT = 21_000  # of the keyframes of a local map
_STRONG_DEVIATION = 0.1  # voxels; 3 of them are within the inlier distance
_SOURCE_POINT_COUNT = 700
_SAMPLE_POINT_COUNT = 600
_PAIR_DEVIATIONS = np.repeat([0.3, 0.02], 3)  # voxels and rad, of a keyframe relative to the next


class PoseState(NamedTuple):
    """Matrices are 6x6, of the position (m) and the rotation (rad) about the map's axes."""

    pose: Floats  # 4x4 map_from_sweep
    covariance: Floats  # relative to the surfaces near the pose


class Violations(NamedTuple):
    """Fractions of the points of a sweep or the central keyframe in the other's free space."""

    dynamic: float  # of the sweep
    added: float  # of the sweep without vehicles
    removed: float  # of the keyframe without vehicles; an occlusion cannot cause it


class MapUpdate(NamedTuple):
    state: PoseState  # the posterior
    covariance: Floats  # 6x6 of the pose in the map, including the map's own error
    chi_squared: float  # of the innovation
    overlap: float  # the weighted fraction of the sweep that lies on the map's surfaces
    violations: Violations
    unobserved: Floats  # 6x6 projection onto the directions that kept their prior

    @property
    def violation(self) -> float:
        """The larger of the two fractions of static points in free space."""
        return max(self.violations.added, self.violations.removed)

    @property
    def score(self) -> float:
        """The overlap, less a penalty for free-space violations."""
        return compute_fit_score(self.overlap, self.violation)


class _Target(NamedTuple):
    keyframe_index: int  # of the central keyframe
    surfaces: SurfaceModel  # of that keyframe, in its frame
    local_map: LocalMap  # of it and its neighbors, in the map frame
    map_covariance: Floats  # 6x6 of the keyframes' poses


class MapAligner:
    """Registers one stream's sweeps, and keeps the local map of the keyframes near them."""

    def __init__(self, keypoint_map: KeypointMap) -> None:
        self._map, self.cell = keypoint_map, keypoint_map.cell or STREET_CELL
        self._target: _Target | None = None
        self._get_view = functools.cache(functools.partial(_compute_keyframe_view, keypoint_map))
        self._get_keyframe_step = functools.cache(
            functools.partial(_register_keyframes, keypoint_map)
        )

    def update_pose(self, prior: PoseState, sweep: Sweep, scan: PreprocessedScan) -> MapUpdate:
        """Return the posterior for the deskewed `sweep` of `scan`.

        A prior that is wider than the convergence basin is searched from many initial guesses.
        """
        (pose, covariance), previous = prior, self._target
        self._target = target = self._select_target(sweep, pose)
        if target is not previous:
            covariance = covariance + target.map_covariance
        keyframe_pose = self._map.poses[target.keyframe_index]
        start, ambiguous = search_pose(
            lambda: _select_static_points(sweep, scan),
            pose,
            covariance,
            target.surfaces,
            keyframe_pose,
        )
        state = FilterState(pose).add_noise(POSE, covariance)
        update = update_state(
            state,
            _make_source(sweep.points, sweep.up),
            target.local_map,
            np.r_[start, np.zeros(STATE_SIZE - 6)],
        )
        # Coinciding scan lines weakly pull a sweep to a keyframe, along any degenerate direction.
        degenerate = _project_on_weak_axes(update.information, target.local_map.voxel_size)
        correction = compute_pose_increments(update.state.pose, pose)
        pose = apply_pose_increments(pose, correction - degenerate @ correction)
        # The filter keeps the odometry's cautious information, and only the output is calibrated.
        # That needs correspondences to be right, which a weak measurement does not ensure.
        is_strong = update.position_deviation < _STRONG_DEVIATION * target.local_map.voxel_size
        information = update.information * (TRACKING.information_factor if is_strong else 1)
        _, calibrated, _ = update_gaussian(covariance, np.zeros(6), information)
        posteriors = np.array([update.state.covariance[POSE, POSE], calibrated])
        for projection in (degenerate, ambiguous):
            posteriors += projection @ (covariance - posteriors) @ projection.T
        return MapUpdate(
            PoseState(pose, posteriors[0]),
            posteriors[1] + target.map_covariance,
            update.chi_squared,
            update.overlap,
            _measure_violations(sweep, scan, inv(keyframe_pose) @ pose, target.surfaces),
            degenerate + ambiguous - degenerate @ ambiguous,
        )

    def _select_target(self, sweep: Sweep, pose: Floats) -> _Target:
        poses, target = self._map.poses, self._target
        distances = np.linalg.norm(poses[:, :3, 3] - pose[:3, 3], axis=1)
        indices = distances.argsort()[:_CANDIDATE_COUNT]
        view = pose[:3, :3] @ _compute_mean_direction(sweep.points)
        view_errors = np.linalg.norm([self._get_view(i) - view for i in indices], axis=1)
        costs = distances[indices] / self.cell + _VIEW_WEIGHT * view_errors
        if target:
            costs += TRACKING.pass_hysteresis * (
                np.abs(indices - target.keyframe_index) > _PASS_RADIUS
            )
            costs -= TRACKING.keyframe_hysteresis * (indices == target.keyframe_index)
        index = int(indices[costs.argmin()])
        return (
            target
            if target and target.keyframe_index == index
            else self._build_target(index, sweep)
        )

    def _build_target(self, index: int, sweep: Sweep) -> _Target:
        poses, neighbors = self._map.poses, self._find_neighbors(index)
        relative_poses = dict(zip(neighbors, inv(poses[index]) @ poses[neighbors], strict=True))
        # Registration removes the drift between the keyframes, which would duplicate surfaces. The
        # tiles of a merged cloud have no path and no drift.
        variances = []
        for i in neighbors[1:] if len(self._map.path) else ():
            if (parent := i - np.sign(i - index)) in relative_poses:
                step, step_variances = self._get_keyframe_step(min(i, parent))
                relative_poses[i] = relative_poses[parent] @ (step if i > index else inv(step))
                variances.append(step_variances)
        clouds = [
            transform_points(p, self._map.get_surface_points(i)) for i, p in relative_poses.items()
        ]
        voxel_size = max(sweep.voxel_size, _MIN_VOXEL_SIZE * self.cell)
        points = ops.downsample_voxels(np.concatenate(clouds), voxel_size).astype(float)
        local_map = LocalMap(transform_points(poses[index], points), voxel_size)
        surfaces = self._map.get_features(index).surfaces
        assert surfaces
        variance = np.mean(variances or [np.zeros(6)], axis=0)
        return _Target(index, surfaces, local_map, np.diag(variance))

    def _find_neighbors(self, index: int) -> Indices:
        """Return keyframes of one pass, since passes may disagree, or tiles; nearest first."""
        positions = self._map.poses[:, :3, 3]
        distances = np.linalg.norm(positions - positions[index], axis=1)
        if not len(self._map.path):
            indices = distances.argsort()[:_TILE_COUNT]
            return indices[distances[indices] < 2 * self._map.max_range]
        gaps = np.abs(np.arange(len(positions)) - index)
        indices = gaps.argsort(kind="stable")[: 2 * _PASS_RADIUS + 1]
        indices = indices[
            (gaps[indices] <= _PASS_RADIUS) & (distances[indices] < 2 * self._map.max_range)
        ]
        return indices[np.diff(self._map.surface_starts)[indices].cumsum() <= _MAX_POINT_COUNT]


def _make_source(points: Floats, up: Floats) -> Sweep:
    """Return a sample with no mask of vehicles, since those that match a map are parked."""
    return Sweep(ops.sample_evenly(points, _SOURCE_POINT_COUNT), None, 0.0, 0.0, up, np.eye(4))


def _select_static_points(sweep: Sweep, scan: PreprocessedScan) -> Floats:
    """Return the (N, 3) points that are not on vehicles, or all if there are no others."""
    points, is_movable = as_float32(sweep.points), mark_vehicles(sweep, scan).movable_mask
    return points if is_movable is None or is_movable.all() else points[~is_movable]


def _project_on_weak_axes(information: Floats, voxel_size: float) -> Floats:
    """Return the 6x6 projection onto the motions that `information` leaves degenerate."""
    metric = np.repeat([1 / voxel_size, LEVER_ARM], 3)
    strengths, axes = np.linalg.eigh(information / np.outer(metric, metric))
    is_weak = strengths < TRACKING.max_measurement_deviation**-2
    return axes * is_weak @ axes.T * metric / metric[:, None]


def _measure_violations(
    sweep: Sweep, scan: PreprocessedScan, pose: Floats, keyframe: SurfaceModel
) -> Violations:
    """`pose` is the 4x4 keyframe_from_sweep."""

    def measure_fraction(points: Floats, transform: Floats, observer: SurfaceModel) -> float:
        points = transform_points(transform, ops.sample_evenly(points, _SAMPLE_POINT_COUNT))
        return float(observer.is_in_free_space(points).sum() / max(len(points), 1))

    points = as_float32(sweep.points)
    added = dynamic = measure_fraction(points, pose, keyframe)
    if dynamic > TRACKING.max_violation_change:
        added = measure_fraction(_select_static_points(sweep, scan), pose, keyframe)
    observer = SurfaceModel.from_points(points, keyframe.cell)
    removed = measure_fraction(keyframe.points[~keyframe.is_movable], inv(pose), observer)
    return Violations(dynamic, added, removed)


def _register_keyframes(keypoint_map: KeypointMap, index: int) -> tuple[Floats, Floats]:
    """Return the 4x4 pose of keyframe `index + 1` in `index`, and (6,) variances of the map's.

    A map has no covariances, but registration shows how far its poses contradict its surfaces.
    """
    voxel_size = VOXEL_SIZE * (keypoint_map.cell or STREET_CELL)
    target, source = map(keypoint_map.get_surface_points, (index, index + 1))
    pose = inv(keypoint_map.poses[index]) @ keypoint_map.poses[index + 1]
    deviations = _PAIR_DEVIATIONS * np.repeat([voxel_size, 1], 3)
    prior = FilterState(pose).add_noise(POSE, np.diag(deviations**2))
    update = update_state(prior, _make_source(source, np.eye(3)[2]), LocalMap(target, voxel_size))
    if update.overlap < TRACKING.min_overlap / 2:
        return pose, np.zeros(6)
    errors = compute_pose_increments(update.state.pose, pose)
    # Only what exceeds the registration's own error is the map's.
    noises = update.state.covariance.diagonal()[POSE] / TRACKING.information_factor
    variances = (errors**2 - noises).clip(0)
    # The scan lines of two sparse keyframes bias their tilt, so only the position decides.
    if variances[:3].sum() > (TRACKING.max_pair_error * voxel_size) ** 2:
        pose = update.state.pose
    # The error is a difference of two keyframes' errors, and its direction is by chance.
    return pose, np.repeat(variances.reshape(2, 3).mean(axis=1), 3) / 2


def _compute_keyframe_view(keypoint_map: KeypointMap, index: int) -> Floats:
    direction = _compute_mean_direction(keypoint_map.get_surface_points(index))
    return keypoint_map.poses[index, :3, :3] @ direction


def _compute_mean_direction(points: Floats) -> Floats:
    points = ops.sample_evenly(points, _SAMPLE_POINT_COUNT)
    return 1 / (np.linalg.norm(points, axis=1) + 1e-9) @ points / max(len(points), 1)
