"""The accumulated and generated surface points of one tracked vehicle."""

import cmath

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.tracking.config import THRESHOLDS

_VOXEL_SIZE = 0.07  # m
_MAX_POINT_COUNT = 4096
_ICP_SOURCE_COUNT = 200
_ICP_DAMPING = 1.0


def make_box_pose(box: Floats) -> Floats:
    """Return the 4x4 transform from the frame of a (7,) box to the frame that it is given in."""
    return make_yaw_pose(box[6], box[:3])


class SurfaceAccumulator:
    """Keeps points in a body frame that moves with the vehicle; `pose` is world_from_body.

    Arguments are in the world frame. Tracks share the arrays, so these are never modified in place.
    """

    def __init__(self, box: Floats, generated: Floats, sensor: Floats) -> None:
        self.pose = make_box_pose(box)
        self.points = np.zeros((0, 3), np.float32)
        self.generated = self._to_body_frame(generated)
        # A viewpoint is the sensor position x + iy in the body frame.
        self._last_viewpoint: complex | None = None
        self._completion_viewpoint = self._compute_viewpoint(sensor)
        self._extreme_viewpoints = np.zeros((0, 3))  # the rearmost and the foremost one

    def is_novel_view(self, sensor: Floats) -> bool:
        """Return whether a view from the position `sensor` differs enough from the last one."""
        last, limits = self._last_viewpoint, THRESHOLDS.view_change
        return last is None or _has_changed(self._compute_viewpoint(sensor), last, *limits)

    @property
    def needs_completion(self) -> bool:
        last, limits = self._last_viewpoint, THRESHOLDS.completion_change
        if last is None or len(self.points) < THRESHOLDS.min_completion_point_count:
            return False
        return _has_changed(last, self._completion_viewpoint, *limits)

    def add_view(self, measured: Floats, box: Floats, sensor: Floats, is_moving: bool) -> None:
        """Merge (N, 3) points. Only a moving vehicle needs ICP: odometry aligns a parked one."""
        points = ops.downsample_voxels(self._to_body_frame(measured), _VOXEL_SIZE)
        if is_moving and min(len(points), len(self.points)) >= THRESHOLDS.min_icp_point_count:
            source = ops.sample_evenly(points, _ICP_SOURCE_COUNT)
            motion = _run_icp(source, self.points, THRESHOLDS.view_icp_radii)
            points, self.pose = transform_points(motion, points), self.pose @ np.linalg.inv(motion)
        points = np.concatenate([self.points, points])
        box_pose = np.linalg.inv(self.pose) @ make_box_pose(box)
        body_box = np.r_[box_pose[:3, 3], box[3:6], np.arctan2(box_pose[1, 0], box_pose[0, 0])]
        inside = points[ops.find_points_in_box(points, body_box, THRESHOLDS.box_margin)]
        voxels = ops.downsample_voxels(inside, _VOXEL_SIZE)
        self.points = ops.sample_evenly(voxels, _MAX_POINT_COUNT)
        self._last_viewpoint = viewpoint = self._compute_viewpoint(sensor)
        viewpoints = np.r_[self._extreme_viewpoints, [(viewpoint.real, viewpoint.imag, 0)]]
        longitudinal = viewpoints @ box_pose[:3, 0]
        self._extreme_viewpoints = viewpoints[[longitudinal.argmin(), longitudinal.argmax()]]

    def update_generated(self, surface: Floats, box: Floats) -> None:
        """Fit a predicted (M, 3) `surface` and its `box` to the points, and replace `generated`.

        Mirrored points are more accurate than any prediction, so the surface only fills their gaps.
        """
        assert self._last_viewpoint is not None
        box_pose = self._fit_symmetry_plane(np.linalg.inv(self.pose) @ make_box_pose(box))
        points = transform_points(np.linalg.inv(box_pose), self.points)
        low, high = self._estimate_bounds(points, box_pose, box[3:6])
        unit_surface = transform_points(np.linalg.inv(make_box_pose(box)), surface) / box[3:6]
        surface = as_float32((low + high) / 2 + unit_surface * (high - low))
        spacing, max_distance = THRESHOLDS.min_generated_distance, THRESHOLDS.max_mirror_distance
        mirrored = ops.downsample_voxels(points * np.array([1, -1, 1], "f4"), spacing)
        # This drops seats that are visible through the glass, and adjacent objects.
        mirrored = mirrored[ops.compute_nearest_distances(mirrored, surface) < max_distance]
        surface = surface[ops.compute_nearest_distances(surface, mirrored) > max_distance]
        generated = np.concatenate([mirrored, surface])
        is_unobserved = ops.compute_nearest_distances(generated, points) > spacing
        self.generated = transform_points(box_pose, generated[is_unobserved])
        self._completion_viewpoint = self._last_viewpoint

    def _fit_symmetry_plane(self, box_pose: Floats) -> Floats:
        """Return `box_pose` adjusted so that its xz plane is the symmetry plane of the points."""
        reflection = box_pose @ np.diag([1, -1, 1, 1]) @ np.linalg.inv(box_pose)
        source = transform_points(reflection, ops.sample_evenly(self.points, 2 * _ICP_SOURCE_COUNT))
        motion = _run_icp(source, self.points, THRESHOLDS.mirror_icp_radii)
        motion = np.linalg.inv(box_pose) @ motion @ box_pose
        yaw = np.arctan2(motion[1, 0], motion[0, 0])
        return box_pose @ make_yaw_pose(yaw / 2, (0, motion[1, 3] / 2, 0))

    def _estimate_bounds(self, points: Floats, pose: Floats, size: Floats) -> tuple[Floats, Floats]:
        """Return the minimum and maximum corner. An end that faced the sensor is at its points."""
        low, high = np.quantile(points, (0.003, 0.997), axis=0)
        sensor_x = transform_points(np.linalg.inv(pose), self._extreme_viewpoints)[:, 0]
        is_rear_observed, is_front_observed = sensor_x.min() < low[0], sensor_x.max() > high[0]
        length = max(size[0], high[0] - low[0])
        if is_rear_observed and not is_front_observed:
            high[0] = low[0] + length
        elif is_front_observed and not is_rear_observed:
            low[0] = high[0] - length
        half_width = max(np.quantile(np.abs(points[:, 1]), 0.97), 0.42 * size[1])
        low[1], high[1] = -half_width, half_width
        return np.r_[low[:2], -size[2] / 2], np.r_[high[:2], max(high[2], 0.4 * size[2])]

    def _to_body_frame(self, points: Floats) -> Floats:
        return as_float32((points - self.pose[:3, 3]) @ self.pose[:3, :3])

    def _compute_viewpoint(self, sensor: Floats) -> complex:
        x, y, _ = (sensor - self.pose[:3, 3]) @ self.pose[:3, :3]
        return complex(x, y) or 1


def _run_icp(source: Floats, target: Floats, max_distances: tuple[float, ...]) -> Floats:
    """Return target_from_source by 4-DoF (translation, yaw) point-to-plane ICP."""
    motion, target = np.eye(4), ops.sample_evenly(target, _MAX_POINT_COUNT // 3)
    target_normals, _ = ops.compute_local_pca(target, ops.find_k_nearest(target, target, 10))
    for max_distance in max_distances:
        points = transform_points(motion, source)
        correspondences = ops.find_nearest(points, target)
        offsets, normals = target[correspondences] - points, target_normals[correspondences]
        weights = np.maximum(1 - np.square(offsets).sum(axis=1) / max_distance**2, 0)
        jacobian = np.c_[normals, points[:, 0] * normals[:, 1] - points[:, 1] * normals[:, 0]]
        hessian = jacobian.T * weights @ jacobian + _ICP_DAMPING * np.eye(4)
        step = np.linalg.solve(hessian, jacobian.T @ (weights * (offsets * normals).sum(axis=1)))
        motion = make_yaw_pose(step[3], step[:3]) @ motion
    return motion


def _has_changed(new: complex, old: complex, min_angle: float, min_approach: float) -> bool:
    return abs(cmath.phase(new / old)) > min_angle or abs(new / old) < 1 - min_approach
