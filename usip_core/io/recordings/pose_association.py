"""Association of poses with scans: by time, by scan index, or else by order."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError, logger
from usip_core.geometry import make_poses
from usip_core.io.config import THRESHOLDS
from usip_core.io.recordings.directories import DirectoryRecording
from usip_core.io.recordings.pose_tables import Trajectory
from usip_core.io.recordings.scan_stamps import map_indices_to_rows
from usip_core.io.recordings.scans import Recording

type _Rows = Sequence[int | None] | None


class PoseAssociation:
    """The poses of a recording's scans. A missing or damaged scan does not shift the others."""

    def __init__(self, recording: Recording, trajectory: Trajectory) -> None:
        # Both map a position in the recording to what is known of that scan.
        stamps, indices = dict[int, int](), dict[int, int]()
        if isinstance(recording, DirectoryRecording):
            stamps, indices = _drop_none(recording.known_stamps), _drop_none(recording.scan_indices)
        # A file without a stamp or an index, where the others have one, gets no pose.
        self._positions = dict.fromkeys(stamps or indices or range(len(recording)))
        self._interpolator: _PoseInterpolator | None = None
        self._poses: dict[int, Floats] = {}
        times, pose_indices = _select_keys(recording, trajectory, stamps, indices)
        is_bag = not isinstance(recording, DirectoryRecording)
        if times is not None and (is_bag or stamps):
            interpolator = _PoseInterpolator(times, trajectory.poses)
            if is_bag or any(interpolator.get_pose(s) is not None for s in stamps.values()):
                self._interpolator = interpolator
                return
            if not (indices and pose_indices) and len(trajectory.poses) != len(self._positions):
                raise interpolator.make_clock_error()
            logger.warning("the poses are not on the scans' clock, so their times are ignored")
        self._assign_rows(trajectory, indices, pose_indices)

    def get_pose(self, position: int, stamp: int) -> Floats | None:
        """Return the (4, 4) pose of the scan at 0-based `position` with `stamp` (ns), or None."""
        if self._interpolator and position in self._positions:
            return self._interpolator.get_pose(stamp)
        return self._poses.get(position)

    def make_no_pose_error(self) -> InputError:
        """Return the error to raise if no scan had a pose."""
        interpolator = self._interpolator
        return interpolator.make_clock_error() if interpolator else InputError("no scan has a pose")

    def _assign_rows(
        self, trajectory: Trajectory, indices: dict[int, int], pose_indices: list[int]
    ) -> None:
        poses, scan_count = trajectory.poses, len(self._positions)
        scan_indices = [indices[position] for position in self._positions if indices]
        if pose_indices:
            rows = _match_by_index(scan_indices, scan_count, pose_indices)
        else:
            rows = _match_by_row(scan_indices, scan_count, trajectory)
        if rows is None:
            counts = f"{scan_count} scans but {len(poses)} poses"
            raise InputError(f"there are {counts}, and no common times or indices to associate")
        for position, row in zip(self._positions, rows, strict=True):
            if row is not None and np.isfinite(poses[row]).all():
                self._poses[position] = poses[row]


class _PoseInterpolator:
    def __init__(self, times: Floats, poses: Floats) -> None:
        is_valid = np.isfinite(poses).all(axis=(1, 2))
        self._times, rows = np.unique(times[is_valid], return_index=True)
        self._poses = poses[is_valid][rows]

    def get_pose(self, stamp: int) -> Floats | None:
        time = stamp / NANOSECONDS_PER_SECOND
        next_row = int(np.searchsorted(self._times, time))
        neighbors = slice(max(next_row - 1, 0), next_row + 1)
        times, poses = self._times[neighbors], self._poses[neighbors]
        if len(times) == 2 and times[1] - times[0] <= THRESHOLDS.max_interpolation_interval:
            rotation = Slerp(times, Rotation.from_matrix(poses[:, :3, :3]))(time)
            position = [np.interp(time, times, axis) for axis in poses[:, :3, 3].T]
            return make_poses(position, rotation.as_quat())
        offsets = np.abs(times - time)
        is_close = offsets.min() <= THRESHOLDS.max_extrapolation_time
        return poses[offsets.argmin()] if is_close else None

    def make_clock_error(self) -> InputError:
        span = f"{self._times[0]:.2f} to {self._times[-1]:.2f} s"
        return InputError(f"no scan is stamped within the poses' {span}; are the clocks the same?")


def _drop_none(values: Sequence[int | None]) -> dict[int, int]:
    return {position: value for position, value in enumerate(values) if value is not None}


def _select_keys(
    recording: Recording, trajectory: Trajectory, stamps: dict[int, int], indices: dict[int, int]
) -> tuple[Floats | None, list[int]]:
    """Return the poses' times (or None) and scan indices (or []), where they are usable."""
    times, pose_indices = map(_validate_key_column, (trajectory.times, trajectory.scan_indices))
    if pose_indices is None:
        return times, []
    if times is not None and np.array_equal(times, pose_indices):
        # An ambiguous column is an index if it ends nearer the last index than the last stamp.
        last_index = max(indices.values(), default=len(recording))
        last_time = max(stamps.values(), default=0) / NANOSECONDS_PER_SECOND
        if not isinstance(recording, DirectoryRecording):
            last_time = _estimate_end_time(recording)
        if abs(times.max() - last_index) <= abs(times.max() - last_time):
            times = None
    return times, list(map(int, pose_indices))


def _validate_key_column(column: Floats | None) -> Floats | None:
    """Return None if most values are duplicates, as with times rounded to 1.7e9."""
    if column is None or 2 * len(np.unique(column[np.isfinite(column)])) <= len(column):
        return None
    return np.nan_to_num(column, nan=-1, posinf=-1, neginf=-1)


def _estimate_end_time(recording: Recording) -> float:
    """Extrapolate from the first readable scan at 10 Hz, to avoid a pass over the bag."""
    for load in recording.iterate_loaders():
        with suppress(InputError):
            return load().stamp / NANOSECONDS_PER_SECOND + len(recording) / 10
    return 0.0


def _match_by_row(indices: list[int], scan_count: int, trajectory: Trajectory) -> _Rows:
    """The file has one row per scan, or else one for every index up to the scans' largest."""
    if scan_count == (pose_count := len(trajectory.poses)):
        return range(pose_count)
    max_pose_count = THRESHOLDS.max_pose_count_ratio * (max(indices, default=0) + 1)
    if not indices or (trajectory.times is not None and pose_count > max_pose_count):
        return None
    return map_indices_to_rows(indices, pose_count)


def _match_by_index(indices: list[int], scan_count: int, pose_indices: list[int]) -> _Rows:
    by_order = range(scan_count) if scan_count == len(pose_indices) else None
    if not indices:
        # Only the scans' order is known, so the poses' indices must end at the last scan.
        base = int(min(pose_indices) > 0 and max(pose_indices) == scan_count)
        if max(pose_indices) != scan_count - 1 + base:
            return by_order
        indices = list(range(base, scan_count + base))
    rows = list(map({index: row for row, index in enumerate(pose_indices)}.get, indices))
    # The column may only count the file's rows, while the scans are subsampled or start at 1.
    is_row_counter = pose_indices[0] <= 1 and set(np.diff(pose_indices)) <= {1}
    is_regular = is_row_counter and len(set(np.diff(indices))) <= 1
    if by_order and None in rows and (is_regular or 2 * rows.count(None) > scan_count):
        return by_order
    return rows if rows.count(None) < scan_count else None
