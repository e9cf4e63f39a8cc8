"""Keyframe selection by position and viewing direction."""

import itertools

import numpy as np

from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.mapping.config import KEYFRAMES

_MAX_COORDINATE = 1e15  # beyond any pose in millimeters, and its square is finite


class KeyframeGrid:
    """A hash grid of view vectors, so that a query takes constant time in any size of map.

    A view vector is a position in m, followed by terms that change when a narrow sensor rotates.
    """

    def __init__(self, spacing: float) -> None:
        self.spacing = spacing
        self._cells: dict[tuple[int, int], list[Floats]] = {}

    def is_vacant(self, view: Floats, spacing_factor: float = 1.0) -> bool:
        """Return whether no stored view lies within `spacing_factor` spacings."""
        (u, v), radius = self._compute_key(view), spacing_factor * self.spacing
        keys = itertools.product((u - 1, u, u + 1), (v - 1, v, v + 1))
        neighbors = (other for key in keys for other in self._cells.get(key, ()))
        return all(np.linalg.norm(view - other) >= radius for other in neighbors)

    def add_view(self, view: Floats) -> None:
        """Store a keyframe's view vector."""
        self._cells.setdefault(self._compute_key(view), []).append(view)

    def _compute_key(self, view: Floats) -> tuple[int, int]:
        u, v = view[:2] // max(self.spacing, 0.01)
        return int(u), int(v)


def compute_view_vector(pose: Floats, points: Floats, spacing: float) -> Floats:
    """Return the (6,) position and mean ray direction of (N, 3) points at a 4x4 `pose`.

    The direction vanishes for a 360-degree sensor.
    """
    rays = points[::4] / (np.linalg.norm(points[::4], axis=1, keepdims=True) + 1e-9)
    direction = rays.sum(axis=0) / max(len(rays), 1)
    weight = (direction @ direction) * spacing / KEYFRAMES.rotation_spacing
    return np.r_[pose[:3, 3], pose[:3, :3] @ direction * weight]


def validate_pose(values: Floats | None, subject: str) -> Floats:
    """Return a copy as a 4x4 float64 rigid transform, or raise InputError that names `subject`."""
    pose = np.array(values, float)
    if pose.shape != (4, 4) or not (np.abs(pose) < _MAX_COORDINATE).all():
        raise InputError(f"{subject} must be a 4x4 matrix of finite numbers, in meters")
    if not np.allclose(pose[3], (0, 0, 0, 1), atol=1e-6):
        raise InputError(f"{subject} must end in the row 0 0 0 1; if column-major, transpose it")
    rotation = pose[:3, :3]
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.05 or np.linalg.det(rotation) < 0:
        raise InputError(f"{subject} must be a rigid transform, with no scaling or reflection")
    return pose
