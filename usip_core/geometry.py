"""Rigid transforms, and boxes as (center x, y, z, length, width, height, yaw) in m and rad."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import Floats

if TYPE_CHECKING:
    from torch import Tensor


_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
BOX_EDGES = np.array([(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit])
# The camera has x right, y down and z forward; the LiDAR has x forward and z up.
CAMERA_FROM_LIDAR = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def make_yaw_pose(yaw: float, translation: ArrayLike = (0.0, 0.0, 0.0)) -> Floats:
    """Return the 4x4 transform that rotates by `yaw` (rad) about z, then translates."""
    pose = np.eye(4)
    pose[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    pose[:3, 3] = translation
    return pose


def parse_axis(name: str) -> Floats:
    """Return the (3,) unit vector of an axis name such as "z" or "-y"."""
    return np.eye(3)["xyz".index(name[-1])] * (-1 if name[0] == "-" else 1)


def compute_leveling_rotation(up: Floats) -> Floats:
    """Return the 3x3 rotation that maps unit `up` to z. Forward is x, or y if x is nearly up."""
    forward = np.eye(3)[int(abs(up[0]) > 0.9)]
    forward = forward - (forward @ up) * up
    forward /= np.sqrt(forward @ forward)
    left = up[[1, 2, 0]] * forward[[2, 0, 1]] - up[[2, 0, 1]] * forward[[1, 2, 0]]
    return np.array([forward, left, up])


def make_poses(positions: ArrayLike, quaternions: ArrayLike) -> Floats:
    """Return (..., 4, 4) transforms from (..., 3) positions and (..., 4) x y z w quaternions."""
    from scipy.spatial.transform import RigidTransform, Rotation

    return RigidTransform.from_components(positions, Rotation.from_quat(quaternions)).as_matrix()


def compute_pose_error(a: Floats, b: Floats) -> tuple[float, float]:
    """Return the translation (m) and the rotation (degrees) between two 4x4 poses."""
    chord = np.linalg.norm(a[:3, :3] - b[:3, :3]) / 8**0.5
    angle = np.degrees(2 * np.arcsin(min(chord, 1)))
    return float(np.linalg.norm(a[:3, 3] - b[:3, 3])), float(angle)


def transform_points[Points: (Floats, Tensor)](pose: Floats, points: Points) -> Points:
    """Return (..., 3) `points`, an array or a tensor, transformed by 4x4 `pose` in their dtype."""
    if isinstance(points, np.ndarray):
        pose = pose.astype(points.dtype)
        return points @ pose[:3, :3].T + pose[:3, 3]
    matrix = points.new_tensor(pose)
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def transform_boxes(pose: Floats, boxes: Floats) -> Floats:
    """Return (B, 7) `boxes` with centers and yaws transformed by 4x4 `pose`; they stay upright."""
    forward = np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]) @ pose[:2, :2].T
    centers, yaws = transform_points(pose, boxes[:, :3]), np.arctan2(forward[:, 1], forward[:, 0])
    return np.column_stack([centers, boxes[:, 3:6], yaws]).astype(boxes.dtype)


def rotate_z[Points: (Floats, Tensor)](points: Points, yaw: Points) -> Points:
    """Return (..., 3) `points` rotated about z by `yaw` (rad), which broadcasts to (...)."""
    if isinstance(points, np.ndarray):
        cos, sin, rotated = np.cos(yaw), np.sin(yaw), points.copy()
    else:
        cos, sin, rotated = yaw.cos(), yaw.sin(), points.clone()
    rotated[..., 0] = cos * points[..., 0] - sin * points[..., 1]
    rotated[..., 1] = sin * points[..., 0] + cos * points[..., 1]
    return rotated


def compute_box_corners(boxes: Floats) -> Floats:
    """Return the (..., 8, 3) corners of (..., 7) `boxes`, in the order that BOX_EDGES indexes."""
    offsets = _UNIT_CORNERS.astype(boxes.dtype) * boxes[..., None, 3:6]
    return rotate_z(offsets, boxes[..., 6:]) + boxes[..., None, :3]


def compute_box_rotations(corners: Floats) -> Floats:
    """Return (B, 3, 3) rotations for (B, 8, 3) `corners`, with columns forward, left and up."""
    edges = (corners[:, [4, 2, 1]] - corners[:, :1]).transpose(0, 2, 1).astype(float)
    return edges / np.linalg.norm(edges, axis=1, keepdims=True)


def make_heading_lines(corners: Floats) -> Floats:
    """Return (B, 2, 2, 3) line segments: a forward arrowhead on each box's top front edge."""
    tips = corners[:, [5, 7]].mean(axis=1, keepdims=True).repeat(2, axis=1)
    forward = corners[:, 5] - corners[:, 1]
    ratios = np.linalg.norm(corners[:, 7] - corners[:, 5], axis=1) / np.linalg.norm(forward, axis=1)
    return np.stack([corners[:, [5, 7]], tips + (0.6 * forward * ratios[:, None])[:, None]], axis=2)


def make_arrow_lines(corners: Floats, vectors: Floats) -> Floats:
    """Return (B, 3, 2, 3) line segments: an arrow along (B, 3) `vectors` from each box's top."""
    starts, ups = corners[:, 1::2].mean(axis=1), compute_box_rotations(corners)[:, :, 2]
    heads = [0.8 * vectors + side * np.cross(ups, vectors) for side in (-0.08, 0.08)]
    tails = starts[:, None] + np.stack([0 * vectors, *heads], axis=1)
    return np.stack([tails, np.broadcast_to((starts + vectors)[:, None], tails.shape)], axis=2)


def compute_bounding_sphere(clouds: Floats) -> tuple[Floats, Floats]:
    """Return the (..., 1, 3) centroids of (..., N, 3) `clouds` and (..., 1, 1) radii about them."""
    center = clouds.mean(axis=-2, keepdims=True)
    squared = np.einsum("...c,...c->...", clouds - center, clouds - center)
    return center, np.sqrt(squared.max(axis=-1))[..., None, None]
