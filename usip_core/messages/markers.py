"""RViz markers. Every scan replaces all markers, so that none is stale."""

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from usip_core.arrays import Floats
from usip_core.geometry import BOX_EDGES, make_arrow_lines, make_heading_lines
from usip_core.io.recordings.message_types import MessageTypes
from usip_core.labels import LABELS, VEHICLE_LABELS
from usip_core.objects.table import OBJECT_POINT_FIELDS
from usip_core.visualization import palette

if TYPE_CHECKING:
    from usip_core import DetectedObject, Track

type Color = Sequence[float]

# The constants of visualization_msgs/Marker.
_LINE_LIST, _SPHERE_LIST, _POINTS, _TEXT = 5, 7, 8, 9
_DELETE, _DELETE_ALL = 2, 3
_LIFETIME = 2  # s; exceeds the scan period, and clears the view when scans stop
# RViz warns about a scale on an axis that the marker's type does not use.
_SCALED_AXES = {_LINE_LIST: "x", _POINTS: "xy", _SPHERE_LIST: "xyz", _TEXT: "z"}
_PLACEHOLDER = {"x": 1.2345678e300, "y": -8.7654321e-300, "z": 3.1415926e200}
_PLACEHOLDER_BYTES = struct.pack("<3d", *_PLACEHOLDER.values())


def serialize_keypoint_markers(
    types: MessageTypes, header: Any, xyz: Floats, sigma: Floats, cell: float = 0.0
) -> bytes:
    """Return a serialized MarkerArray: spheres at `xyz` (K, 3), colored by `sigma` (K,)."""
    size = 0.45 * min(cell or 1.0, 1.0)
    spheres = _make_marker(types, header, "keypoints", _SPHERE_LIST, size, palette.BOX)
    spheres.colors = [_make_color(types, rgb) for rgb in palette.get_sigma_colors(sigma).tolist()]
    return _serialize_markers(types, [(spheres, xyz)])


def serialize_object_markers(
    types: MessageTypes,
    header: Any,
    objects: Sequence["DetectedObject"],
    point_table: Floats,
    labels: Sequence[str] = LABELS,
) -> bytes:
    """Return a serialized MarkerArray: boxes, headings, and the points of a `point_table`.

    Each of `labels` that is no vehicle's has a marker of its own.
    """
    corners = np.array([detection.corners for detection in objects]).reshape(-1, 8, 3)
    make_marker = functools.partial(_make_marker, types, header)

    def make_boxes(name: str, group: Sequence[str], rgb: Color) -> tuple[Any, Floats]:
        boxes = corners.compress([detection.label in group for detection in objects], axis=0)
        return make_marker(name, _LINE_LIST, 0.05, rgb), boxes[:, BOX_EDGES]

    def make_points(name: str, mask: np.ndarray, rgb: Color) -> tuple[Any, Floats]:
        return make_marker(name, _POINTS, 0.06, rgb), point_table.compress(mask, axis=0)[:, :3]

    is_generated = point_table[:, OBJECT_POINT_FIELDS.index("generated")] > 0
    others = [label for label in labels if label not in VEHICLE_LABELS]
    markers = [
        make_boxes("boxes", VEHICLE_LABELS, palette.BOX),
        make_points("measured", ~is_generated, palette.MEASURED),
        make_points("generated", is_generated, palette.GENERATED),
        *(make_boxes(f"{label}s", [label], palette.get_label_color(label)) for label in others),
        (make_marker("headings", _LINE_LIST, 0.05, palette.BOX), make_heading_lines(corners)),
    ]
    return _serialize_markers(types, markers)


def serialize_track_markers(types: MessageTypes, header: Any, tracks: Sequence["Track"]) -> bytes:
    """Return a serialized MarkerArray: each track's box, its displacement in 1 s, and its id."""
    no_points, make_marker = np.zeros((0, 3)), functools.partial(_make_marker, types, header)
    markers = [(types.Marker(header=header, action=_DELETE_ALL), no_points)]
    corners = np.array([track.corners for track in tracks]).reshape(-1, 8, 3)
    arrows = make_arrow_lines(corners, np.array([t.velocity for t in tracks]).reshape(-1, 3))
    all_lines = np.concatenate([corners[:, BOX_EDGES], make_heading_lines(corners), arrows], axis=1)
    # The id is drawn half a box height above the top face.
    positions = 1.5 * corners[:, 1::2].mean(axis=1) - 0.5 * corners[:, ::2].mean(axis=1)
    for track, lines, (x, y, z) in zip(tracks, all_lines, positions.tolist(), strict=True):
        rgb = palette.get_track_color(track.id)
        box = make_marker("tracks", _LINE_LIST, 0.02 if track.coasting else 0.07, rgb)
        text = make_marker("ids", _TEXT, 0.9, rgb)
        text.text, text.pose.position = str(track.id), types.Point(x=x, y=y, z=z)
        box.id = text.id = track.id % 2**31
        markers += [(box, lines), (text, no_points)]
    return _serialize_markers(types, markers)


def serialize_match_markers(
    types: MessageTypes, header: Any, sensor_position: Floats, inliers: Floats
) -> bytes:
    """Return a serialized MarkerArray: `inliers` (K, 3), and lines from `sensor_position` (3,)."""
    lines = np.stack(np.broadcast_arrays(sensor_position, inliers), axis=1)
    spheres = _make_marker(types, header, "matches", _SPHERE_LIST, 0.6, palette.MATCH)
    rays = _make_marker(types, header, "sight", _LINE_LIST, 0.03, palette.MATCH)
    return _serialize_markers(types, [(spheres, inliers), (rays, lines)])


def _make_marker(
    types: MessageTypes, header: Any, name: str, marker_type: int, size: float, rgb: Color
) -> Any:
    color, lifetime = _make_color(types, rgb), types.Duration(sec=_LIFETIME)
    marker = types.Marker(header=header, ns=name, type=marker_type, lifetime=lifetime, color=color)
    for axis in _SCALED_AXES[marker_type]:
        setattr(marker.scale, axis, size)
    return marker


def _make_color(types: MessageTypes, rgb: Color) -> Any:
    return types.ColorRGBA(r=rgb[0], g=rgb[1], b=rgb[2], a=1.0)


def _serialize_markers(types: MessageTypes, markers: Sequence[tuple[Any, Floats]]) -> bytes:
    """Serialize (marker, (..., 3) points) pairs without creating a Python object per point.

    Those objects would cost more than the detection. So each marker is serialized with one
    placeholder point, which the array's bytes replace. A point has 24 bytes, so the alignment of
    the following fields is unchanged.
    """
    placeholder = types.Point(**_PLACEHOLDER)
    for marker, points in markers:
        if not (points.size or marker.text or marker.action):
            marker.action = _DELETE
        marker.points = [placeholder] if points.size else []
    message = types.MarkerArray(markers=[marker for marker, _ in markers])
    *prefixes, suffix = types.serialize_message(message).split(_PLACEHOLDER_BYTES)
    chunks = []
    for prefix, points in zip(prefixes, [p for _, p in markers if p.size], strict=True):
        # The prefix ends with frame_locked (0) and the count (1), or with the count and padding.
        offset = len(prefix) - (8 if prefix[-8] else 4)
        count = struct.pack("<I", points.size // 3)
        chunks += [prefix[:offset], count, prefix[offset + 4 :], points.astype("<f8").tobytes()]
    return b"".join([*chunks, suffix])
