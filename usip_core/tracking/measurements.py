"""A scan's detections in the world frame, and the model of their errors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from usip_core.arrays import Floats, Indices
from usip_core.geometry import compute_box_rotations, transform_points
from usip_core.labels import LABELS, VEHICLE_LABELS

if TYPE_CHECKING:
    from usip_core.objects.detector import DetectedObject

# The motion and error models. Constants that depend on the model have a row for each.
VEHICLE, PERSON, GENERIC = range(3)
# A position's standard deviation in m is a + b / sqrt(point count) + c * (1 - score) ** 0.7.
_SIGMA_COEFFICIENTS = np.array([[0.04, 0.7, 0.8], [0.04, 0.45, 0.0], [0.05, 0.7, 0.3]])
_SCORE_EXPONENT = 0.7
_LATERAL_SIGMA_RATIOS = np.array([0.7, 1.0, 1.0])  # across the box, over that along it


def get_group_indices(labels: Indices) -> Indices:
    """Return the groups within which a track may change its label. A user's class has its own."""
    return np.where(labels < len(LABELS), labels >= len(VEHICLE_LABELS), labels)


def get_model_indices(labels: Indices) -> Indices:
    """Return VEHICLE, PERSON or GENERIC for each label index."""
    return np.minimum(get_group_indices(labels), GENERIC)


def make_rotations(yaws: Floats) -> Floats:
    """Return (N, 2, 2) rotations for the (N,) `yaws` in rad."""
    cos, sin = np.cos(yaws), np.sin(yaws)
    return np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)


class Measurements(NamedTuple):
    """D detections in a level world frame, in meters."""

    boxes: Floats  # (D, 7)
    labels: Indices  # (D,) into LABELS, followed by the user's classes
    scores: Floats  # (D,)
    sigmas: Floats  # (D,) standard deviations of the position along the box
    sensor_positions: Floats  # (D, 2)

    def select_rows(self, rows: Indices) -> "Measurements":
        """Return the measurements at `rows`."""
        return Measurements(*(array[rows] for array in self))

    def compute_covariances(self) -> Floats:
        """Return the (D, 2, 2) covariances of the positions."""
        ratios = _LATERAL_SIGMA_RATIOS[get_model_indices(self.labels)]
        axes = make_rotations(self.boxes[:, 6]) * np.c_[self.sigmas, ratios * self.sigmas][:, None]
        return axes @ axes.transpose(0, 2, 1)

    def compute_centers(self, sizes: Floats) -> Floats:
        """Return the (D, 2) centers, given the objects' true (D, 3) or (3,) `sizes`.

        Only a vehicle's sides that face the sensor are measured, so a size error shifts its center.
        """
        boxes, axes = self.boxes, make_rotations(self.boxes[:, 6])
        facing = np.einsum("ni,nij->nj", self.sensor_positions - boxes[:, :2], axes) / boxes[:, 3:5]
        shifts = facing.clip(-1, 1) * (boxes[:, 3:5] - sizes[..., :2]) / 2
        shifts[get_model_indices(self.labels) != VEHICLE] = 0
        return boxes[:, :2] + np.einsum("nij,nj->ni", axes, shifts)


def build_measurements(
    detections: Sequence["DetectedObject"],
    label_names: Sequence[str],
    world_from_input: Floats,
    sensor: Floats,
) -> Measurements:
    """Return the `detections` of a sensor at the (3,) world position `sensor`.

    The upright world boxes come from the corners, since the input frame may be tilted.
    """
    corners = np.reshape([item.corners for item in detections], (-1, 8, 3)).astype(float)
    corners = transform_points(world_from_input, corners)
    forward = compute_box_rotations(corners)[:, :, 0]
    sizes = np.linalg.norm(corners[:, [4, 2, 1]] - corners[:, :1], axis=2)
    boxes = np.column_stack([corners.mean(axis=1), sizes, np.arctan2(forward[:, 1], forward[:, 0])])
    labels = np.array([label_names.index(item.label) for item in detections], int)
    scores = np.array([item.score for item in detections], float)
    point_counts = np.array([max(len(item.indices), 1) for item in detections])
    a, b, c = _SIGMA_COEFFICIENTS[get_model_indices(labels)].T
    sigmas = a + b / np.sqrt(point_counts) + c * (1 - scores) ** _SCORE_EXPONENT
    return Measurements(boxes, labels, scores, sigmas, np.tile(sensor[:2], (len(boxes), 1)))
