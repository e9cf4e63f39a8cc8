"""Tracks in another frame than their scan's."""

from dataclasses import replace

import numpy as np

from usip_core.arrays import MAX_FLOAT32_COORDINATE, Floats
from usip_core.geometry import transform_points
from usip_core.tracking.track import Track


def transform_tracks(
    pose: Floats, points: Floats, tracks: list[Track]
) -> tuple[Floats, list[Track]]:
    """Return a scan's (N, 3) `points` and its `tracks`, in meters, under 4x4 frame_from_scan."""
    is_far = np.abs(pose[:3, 3]).max() > MAX_FLOAT32_COORDINATE
    dtype = np.float64 if is_far else points.dtype
    with np.errstate(invalid="ignore", over="ignore"):
        points = transform_points(pose, points.astype(dtype, copy=False))
    return points, [_transform_track(pose, track, dtype) for track in tracks]


def _transform_track(pose: Floats, track: Track, dtype: type | np.dtype) -> Track:
    corners, rotation = transform_points(pose, track.corners.astype(float)), pose[:3, :3]
    x, y, _ = corners[4] - corners[0]
    box = np.array([*corners.mean(axis=0), *track.box[3:6], np.arctan2(y, x)], dtype)
    jacobian, surface = np.kron(np.eye(2), rotation), track._surface
    return replace(
        track,
        box=box,
        corners=corners.astype(dtype),
        velocity=(rotation @ track.velocity).astype(track.velocity.dtype),
        covariance=jacobian @ track.covariance @ jacobian.T,
        _surface=surface and (surface[0], surface[1], pose @ surface[2]),
    )
