"""A scan and its results, prepared for drawing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.geometry import BOX_EDGES, make_heading_lines
from usip_core.io.recordings.scans import Scan
from usip_core.objects.table import build_point_table
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.visualization import palette

if TYPE_CHECKING:
    from usip_core.pipeline import Pipeline

_MAX_SCAN_RANGE = 80.0  # m
_MAX_MAP_RANGE = 1000.0  # m
_REFERENCE_RANGE = 18.0  # m; the camera below is for a scan with this 90th-percentile range
_EYE = np.array([-24.0, -15.0, 21.0])
_TARGET = np.array([3.0, 0.0, -2.0])


class Scene(NamedTuple):
    """All coordinates are in the level frame, with the sensor at the origin."""

    scan: Floats  # (N, 3)
    keypoints: Floats  # (K, 4) x y z sigma
    points: Floats  # a result of `build_point_table`
    corners: Floats  # (B, 8, 3) of the boxes, by object_id
    labels: Sequence[str]  # of the boxes
    scale: float  # units per meter; above 1 if a small scene is enlarged

    @property
    def label_colors(self) -> Floats:
        """The (B, 3) colors of the boxes."""
        return np.reshape([palette.get_label_color(label) for label in self.labels], (-1, 3))

    def compute_point_colors(self) -> Floats:
        """Return (P, 3) colors of `points`: by label if measured, and one color if generated."""
        label_colors = self.label_colors[self.points[:, 3].astype(int)]
        return np.where(self.points[:, 4:5] > 0, palette.GENERATED, label_colors)

    def make_box_lines(self) -> tuple[Floats, Floats]:
        """Return the (L, 2, 3) box edges and heading lines, and their (L, 3) colors."""
        lines = np.concatenate([self.corners[:, BOX_EDGES], make_heading_lines(self.corners)], 1)
        return lines.reshape(-1, 2, 3), self.label_colors.repeat(lines.shape[1], axis=0)

    def get_camera(self) -> tuple[Floats, Floats]:
        """Return the camera's (3,) position and (3,) target, by the scan's extent alone."""
        ranges = np.linalg.norm(self.scan, axis=1)
        size = np.percentile(ranges, 90) / _REFERENCE_RANGE if len(ranges) else 1
        # A scan's far returns are too sparse to matter, but a map is dense throughout.
        size = size / 3 if size > 3 else np.clip(size, 0.1, 1)
        return _EYE * size, _TARGET * size


def compute_scan_colors(points: Floats) -> Floats:
    """Return (N, 3) grays that brighten with the height above the ground, for level `points`."""
    heights = points[:, 2] - ops.estimate_ground_height(points)
    return np.interp(heights, (0.1, 0.4, 3), (0.3, 0.55, 0.9))[:, None].repeat(3, axis=1)


def build_scene(
    frame: SensorFrame,
    scan: Floats,
    keypoints: Floats,
    points: Floats,
    corners: Floats,
    labels: Sequence[str],
) -> Scene:
    """Return the scene of these fields of `Scene`, which are in the input frame."""
    keypoints, points = (
        np.c_[frame.to_level_frame(rows[:, :3]), rows[:, 3:]] for rows in (keypoints, points)
    )
    keypoints[:, 3] *= frame.magnification
    max_range = _MAX_MAP_RANGE if frame.is_map else _MAX_SCAN_RANGE
    scan, _ = ops.crop_by_range(frame.to_level_frame(scan), 0.0, max_range)
    return Scene(scan, keypoints, points, frame.to_level_frame(corners), labels, frame.scale)


def compute_scene(pipeline: "Pipeline", scan: Scan) -> Scene:
    """Return the scene of `scan`. `pipeline` must have keypoint and object stages."""
    results = pipeline.process_scan(scan)
    preprocessed, keypoints, objects = results["scan"], results["keypoints"], results["objects"]
    return build_scene(
        preprocessed.apply_scale(preprocessed.frame.close_range_scale).frame,
        scan.points,
        np.column_stack([keypoints.xyz, keypoints.sigma]),
        build_point_table(scan.points, objects),
        np.array([item.corners for item in objects]).reshape(-1, 8, 3),
        [item.label for item in objects],
    )
