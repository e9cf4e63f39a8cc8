"""What the writers take for each scan, and its boxes and points as label files store them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from usip_core.arrays import Floats, is_valid_return
from usip_core.geometry import compute_box_rotations, transform_points
from usip_core.io.recordings.scans import Scan

if TYPE_CHECKING:
    from usip_core import Keypoints, Track
    from usip_core.odometry.result import Odometry
    from usip_core.preprocessing.sensor_frame import SensorFrame

_MAX_UNLEVELED_TILT = np.radians(10)  # of a sensor whose own frame the labels keep


class ScanResult(NamedTuple):
    scan_index: int
    name: str
    scan: Scan
    frame: "SensorFrame"
    tracks: list["Track"]
    odometry: "Odometry"
    keypoints: "Keypoints | None" = None
    objects: Any = None  # an ObjectList


type ResultWriter = Callable[[ScanResult], None]


def select_label_frame(frame: "SensorFrame", keeps_axes: bool = False) -> Floats:
    """Return the 4x4 label_from_input: to meters, and to the level frame unless the input is near.

    Label tools expect z up and the sensor at the origin. `keeps_axes` converts only the unit.
    """
    is_upright = frame.pose[2, 2] > np.cos(_MAX_UNLEVELED_TILT)
    if keeps_axes or (is_upright and not frame.origin.any()):
        return np.diag([frame.unit] * 3 + [1.0])
    return np.linalg.inv(frame.input_from_level)


def transform_track_boxes(
    tracks: list["Track"], label_from_input: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the boxes' (T, 3) centers, (T, 3) sizes and (T, 3, 3) rotations in the label frame."""
    corners = np.reshape([track.corners for track in tracks], (-1, 8, 3)).astype(float)
    corners = transform_points(label_from_input, corners)
    sizes = np.reshape([track.box[3:6] for track in tracks], (-1, 3)).astype(float)
    scale = np.linalg.norm(label_from_input[:3, 0])
    return corners.mean(axis=1), sizes * scale, compute_box_rotations(corners)


def transform_scan_points(scan: Scan, label_from_input: Floats) -> Floats:
    """Return (N, 4) float32 x, y, z in the label frame and intensity, of the valid returns."""
    points, intensity = scan.points, scan.intensity
    is_valid = is_valid_return(points)
    rows = np.zeros((np.count_nonzero(is_valid), 4), np.float32)
    rows[:, :3] = transform_points(label_from_input, points[is_valid].astype(float))
    if intensity is not None:
        rows[:, 3] = np.nan_to_num(intensity[is_valid])
    return rows
