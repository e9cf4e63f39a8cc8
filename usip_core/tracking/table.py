"""Tracks as box and point tables, in the layout that is published and saved."""

from collections.abc import Sequence

import numpy as np

from usip_core.arrays import Floats
from usip_core.labels import LABELS
from usip_core.objects.table import OBJECT_FIELDS, build_object_table
from usip_core.tracking.track import Track

TRACK_FIELDS = (
    *("track_id" if name == "object_id" else name for name in OBJECT_FIELDS),
    *("vx", "vy", "vz", "coasting", "position_sigma", "velocity_sigma"),
)
TRACK_POINT_FIELDS = ("x", "y", "z", "track_id", "generated", "remembered")


def build_track_table(tracks: Sequence[Track], labels: Sequence[str] = LABELS) -> Floats:
    """Return a row of TRACK_FIELDS per track, with its label as an index into `labels`.

    A sigma is the square root of a 3x3 block's trace.
    """
    rows = build_object_table(tracks, labels)
    rows[:, TRACK_FIELDS.index("track_id")] = [track.id for track in tracks]
    motion = [
        (*track.velocity, track.coasting, *np.sqrt(np.diag(track.covariance).reshape(2, 3).sum(1)))
        for track in tracks
    ]
    return np.column_stack([rows, np.reshape(motion, (-1, 6))]).astype(rows.dtype)


def build_track_point_table(points: Floats, tracks: Sequence[Track]) -> Floats:
    """Return rows of TRACK_POINT_FIELDS in the scan's frame. Its own points have neither flag."""
    blocks, flags = [np.zeros((0, 3), np.float32)], [(0, 0, 0)]
    for track in tracks:
        blocks += [points[track.indices, :3], track.remembered, track.generated]
        flags += [(track.id, 0, 0), (track.id, 0, 1), (track.id, 1, 0)]
    xyz = np.concatenate(blocks)
    return np.column_stack([xyz, np.array(flags, xyz.dtype).repeat(list(map(len, blocks)), axis=0)])
