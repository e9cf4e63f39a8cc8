"""Merging of the clouds of several LiDARs into one scan."""

from collections.abc import Sequence

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, is_valid_return
from usip_core.errors import InputError
from usip_core.fields import Fields, find_time_field
from usip_core.geometry import transform_points
from usip_core.io.recordings.cloud_groups import CloudGroup
from usip_core.io.recordings.scans import Scan
from usip_core.io.recordings.transforms import PoseLookup


def lookup_group_poses(group: CloudGroup, lookup_pose: PoseLookup) -> list[Floats]:
    """Return each cloud's (4, 4) scan_from_cloud. An InputError names the frames that lack TF."""
    poses = []
    for cloud in group.clouds:
        try:
            is_same_frame = cloud.frame_id == group.frame_id
            poses.append(
                np.eye(4) if is_same_frame else lookup_pose(group.frame_id, cloud.frame_id)
            )
        except InputError as error:
            raise InputError(
                f"the clouds of '{cloud.frame_id}' on {cloud.topic} cannot be merged with those of "
                f"'{group.frame_id}': {error}; provide that transform, or read only one LiDAR"
            ) from error
    return poses


def decode_group(group: CloudGroup, lookup_pose: PoseLookup) -> Scan:
    """Return the group's scan. A single cloud in the group's frame is returned as stored."""
    poses = lookup_group_poses(group, lookup_pose)
    scans = [cloud.decode_scan(cloud.period) for cloud in group.clouds]
    if len(scans) == 1 and scans[0].frame_id == group.frame_id:
        return scans[0]
    return merge_scans(scans, poses, group.frame_id)


def merge_scans(scans: Sequence[Scan], poses: Sequence[Floats], frame_id: str) -> Scan:
    """Return the measured returns of `scans`, transformed by their (4, 4) `poses` into `frame_id`.

    The result has the first scan's stamp, and the fields that all scans have. The points of a scan
    without point times are timed at its stamp.
    """
    stamp, columns, times = scans[0].stamp, [], []
    has_intensity = all("intensity" in scan.field_names for scan in scans)
    masks = [_select_measured_returns(scan) for scan in scans]
    for scan, pose, mask in zip(scans, poses, masks, strict=True):
        rows = scan.columns.compress(mask, axis=0)
        intensity = rows[:, [scan.field_names.index("intensity")] if has_intensity else []]
        columns.append(np.hstack([transform_points(pose, rows[:, :3]), intensity]))
        offsets = np.zeros(len(rows), np.float32) if scan.times is None else scan.times[mask]
        times.append(offsets + np.float32((scan.stamp - stamp) / NANOSECONDS_PER_SECOND))
    is_timed = any(scan.times is not None or scan.stamp != stamp for scan in scans)
    other_fields = {
        name: np.concatenate([s.other_fields[name][m] for s, m in zip(scans, masks, strict=True)])
        for name in _find_common_fields(scans)
    }
    merged_times = np.concatenate(times) if is_timed else None
    return Scan(np.vstack(columns), stamp, frame_id, merged_times, other_fields=other_fields)


def _select_measured_returns(scan: Scan) -> np.ndarray:
    """A transform would turn an invalid return at (0, 0, 0) into a point."""
    is_generated = Fields(scan.columns, scan.field_names[3:]).is_generated
    return is_valid_return(scan.columns[:, :3]) & ~is_generated


def _find_common_fields(scans: Sequence[Scan]) -> list[str]:
    """The drivers' time fields are left out, since each counts from its own stamp."""
    shapes = [{(n, v.shape[1:]) for n, v in scan.other_fields.items()} for scan in scans]
    names = {name for name, _ in set.intersection(*shapes) if find_time_field([name]) is None}
    return [name for name in scans[0].other_fields if name in names]
