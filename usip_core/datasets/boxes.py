"""A scan's labeled boxes in the sensor frame, independent of the file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from usip_core.arrays import Floats, Mask
from usip_core.datasets.config import THRESHOLDS, LabelSettings
from usip_core.errors import InputError, format_error
from usip_core.geometry import compute_box_corners, transform_points
from usip_core.labels import LABELS, normalize_label

# Labels that occur in datasets but not in detections.
VAN = "van"  # trained as a car
SITTING = "sitting"  # trained as a pedestrian
OTHER = "other"  # neither a positive nor a negative
TRAINING_LABELS = {VAN: "car", SITTING: "pedestrian"}
KNOWN_LABELS = frozenset((*LABELS, VAN, SITTING, OTHER))  # any other label is a new class
IMAGE_SIZE = np.array([1242.0, 375.0])  # px


@dataclass(frozen=True)
class CameraView:
    """The region that KITTI labels: the camera's image, less its DontCare regions."""

    image_from_lidar: Floats  # (3, 4)
    ignored_regions: Floats  # (R, 4) left, top, right and bottom in px
    half_angle = np.radians(40)  # rad to either side of `heading`
    heading = 0.0  # rad

    def contains_points(self, points: Floats) -> Mask:
        """Return the (N,) mask of the (N, 3) points that lie in the labeled region."""
        u, _, depth = transform_points(self.image_from_lidar, points).T
        column, (left, _, right, _) = u / np.maximum(depth, 1e-3), self.ignored_regions.T
        is_ignored = ((column[:, None] > left) & (column[:, None] < right)).any(axis=1)
        is_ignored &= depth > THRESHOLDS.min_ignored_depth
        return (depth > 1) & (column > 0) & (column < IMAGE_SIZE[0]) & ~is_ignored

    def select_evaluated_boxes(self, boxes: Floats, point_counts: Floats | float = np.inf) -> Mask:
        """Return the (B,) mask of boxes that are in view, tall enough and not mostly DontCare."""
        corners = transform_points(self.image_from_lidar, compute_box_corners(boxes))
        pixels = (corners[..., :2] / corners[..., 2:].clip(1e-3)).clip(0, IMAGE_SIZE)
        low, high, regions = pixels.min(axis=1), pixels.max(axis=1), self.ignored_regions
        sides = np.minimum(high[:, None], regions[:, 2:]) - np.maximum(low[:, None], regions[:, :2])
        is_ignored = sides.clip(0).prod(axis=2).max(axis=1, initial=0) > (high - low).prod(1) / 2
        u, _, depth = corners.mean(axis=1).T
        is_in_view = (depth > 0) & (u > 0) & (u < IMAGE_SIZE[0] * depth)
        return is_in_view & (high[:, 1] - low[:, 1] >= THRESHOLDS.min_box_height) & ~is_ignored


@dataclass(frozen=True)
class SectorView:
    """A labeled region that extends `half_angle` rad to either side of `heading` rad."""

    half_angle: float = np.pi
    heading: float = 0.0
    max_range: float = LabelSettings.max_range  # m
    min_point_count: int = LabelSettings.min_points  # of an evaluated box

    def contains_points(self, points: Floats) -> Mask:
        """Return the (N,) mask of the (N, 2 or more) points that lie in the labeled region."""
        positions = (points[:, 0] + 1j * points[:, 1]) * np.exp(-1j * self.heading)
        is_in_range = np.abs(positions) <= self.max_range
        return is_in_range & (np.abs(np.angle(positions)) <= self.half_angle)

    def select_evaluated_boxes(self, boxes: Floats, point_counts: Floats | float = np.inf) -> Mask:
        """Return the (B,) mask of boxes that lie in the region and have enough points."""
        return self.contains_points(boxes) & (point_counts >= self.min_point_count)


@dataclass(frozen=True)
class LabeledBoxes:
    labels: np.ndarray  # (B,) strings
    track_ids: np.ndarray  # (B,) strings, equal in all scans of one object
    boxes: Floats  # (B, 7)
    is_evaluated: Mask  # (B,) whether average precision counts a miss of the box
    view: CameraView | SectorView  # objects outside it have no box
    complete_labels: tuple[str, ...] | None = None  # others may lack a box in the view; None is all
    is_loose: bool = False  # sizes and yaws are too inaccurate to be regression targets

    def is_complete(self, label: str) -> bool:
        """Return whether every object of class `label` in the view has a box."""
        return self.complete_labels is None or label in self.complete_labels


class BoxRecord(NamedTuple):
    """One validated box of a label file."""

    label: str
    track_id: str
    box: Floats  # (7,)
    point_count: float  # NaN if the file does not state it


def parse_box_record(
    location: str, label: str, track_id: str, values: Sequence[Any], point_count: str = ""
) -> BoxRecord:
    """Return the record of x, y, z, length, width, height and yaw. Errors start with `location`."""
    try:
        box, count = np.array(list(map(float, values))), float(point_count or "nan")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{location}: {format_error(error)}") from error
    if not (label := normalize_label(label)) or not label.isprintable():
        raise InputError(f"{location}: the label must be a printable name, got {label!r}")
    if not np.isfinite(box).all():
        raise InputError(f"{location}: the box has a NaN or an infinite value")
    if np.abs(box[:3]).max() > THRESHOLDS.max_box_range:
        limit = f"{THRESHOLDS.max_box_range:g} m from the origin"
        raise InputError(f"{location}: the box is over {limit}; give it in the scan's frame")
    low, high = THRESHOLDS.min_box_side, THRESHOLDS.max_box_side
    for name, side in zip(("length", "width", "height"), box[3:6], strict=True):
        # An ignored region may have any size.
        if label != OTHER and not low <= side <= high:
            raise InputError(f"{location}: {name} must be {low:g} to {high:g} m, got {side:g}")
    box[3:6] = np.abs(box[3:6]).clip(low, high)
    return BoxRecord(label, track_id, box, count)
