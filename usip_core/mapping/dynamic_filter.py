"""Removes dynamic objects: keyframe points that lie in a neighboring keyframe's free space."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Mask
from usip_core.geometry import transform_points
from usip_core.keypoints.keypoints import Keypoints
from usip_core.mapping.config import KEYFRAMES
from usip_core.mapping.map_file import Keyframe
from usip_core.registration.alignment import ScanFeatures
from usip_core.registration.overlap import SurfaceModel

_WINDOW_SIZE = 4  # keyframes on either side


class _PendingKeyframe(NamedTuple):
    keypoints: Keypoints
    surfaces: SurfaceModel
    pose: Floats
    is_dynamic: Mask


class DynamicPointFilter:
    """Takes keyframes in order, and keeps the full features only within its window."""

    def __init__(self) -> None:
        self._window: deque[_PendingKeyframe] = deque()
        self._keyframes: list[Keyframe] = []

    def add_keyframe(self, features: ScanFeatures, pose: Floats) -> None:
        """Add a keyframe with the 4x4 pose of its level frame."""
        keypoints, surfaces = features
        assert surfaces
        newest = _PendingKeyframe(keypoints, surfaces, pose, np.zeros(len(surfaces.points), bool))
        for earlier in self._window:
            for source, target in ((newest, earlier), (earlier, newest)):
                motion = np.linalg.inv(target.pose) @ source.pose
                points = transform_points(motion, source.surfaces.points)
                source.is_dynamic[target.surfaces.is_in_free_space(points)] = True
        self._window.append(newest)
        if len(self._window) > _WINDOW_SIZE:
            self._keyframes.append(_remove_dynamic_points(self._window.popleft()))

    def flush_window(self) -> list[Keyframe]:
        """Return all keyframes without their dynamic points. Later ones start a new window."""
        self._keyframes += map(_remove_dynamic_points, self._window)
        self._window.clear()
        return self._keyframes


def _remove_dynamic_points(keyframe: _PendingKeyframe) -> Keyframe:
    keypoints, surfaces, pose, is_dynamic = keyframe
    dynamic = surfaces.points[is_dynamic]

    def is_static(points: Floats) -> Mask:
        if len(dynamic) < 2:
            return np.ones(len(points), bool)
        offsets = points - dynamic[ops.find_k_nearest(points, dynamic, 2)[:, 1]]
        return np.linalg.norm(offsets, axis=1) > KEYFRAMES.dynamic_radius * surfaces.cell

    mask = is_static(surfaces.points)
    surfaces = replace(surfaces, points=surfaces.points[mask], is_movable=surfaces.is_movable[mask])
    keypoints = keypoints.select_rows(is_static(keypoints.xyz))
    return Keyframe.from_features(ScanFeatures(keypoints, surfaces), pose)
