"""Numeric tables as poses, by their header or else by their column count."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core.arrays import Floats
from usip_core.geometry import make_poses
from usip_core.io.config import THRESHOLDS
from usip_core.io.recordings.scan_stamps import infer_ticks_per_second

_POSITION = ("x", "y", "z")
_QUATERNION = ("qx", "qy", "qz", "qw")
_ANGLES = ("roll", "pitch", "yaw")
# Each pattern matches a lowercase column name whose words are joined by _, without its unit.
_COLUMN_PATTERNS = {
    **{a: rf"(\w+_)?(pos|position|trans|translation)_?{a}|[pt]_\w+_{a}|[pt]?_?{a}" for a in "xyz"},
    **{
        f"q{a}": rf"(\w+_)?(q|quat|quaternion|ori|orientation|rot|rotation)_?{a}|q_\w+_{a}"
        for a in "xyzw"
    },
    **{angle: angle for angle in _ANGLES},
    "nanoseconds": r"(\w+_)?(nsecs?|nanosec)",
    "time": r"(\w+_)?(ts?|u?time|(time_?)?stamps?|secs?|seconds)",
    "index": r"(scan_|frame_|key_?frame_)?(i|id|idx|index|num|number|no|frame|scan|seq)",
}
# In seconds, meters or radians.
_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "m": 1, "cm": 0.01, "mm": 0.001, "rad": 1}
_UNITS |= dict.fromkeys(("deg", "degrees"), np.pi / 180)


class Trajectory(NamedTuple):
    """Poses in file order. An integer column that may be a time or an index fills both fields."""

    poses: Floats  # (T, 4, 4); NaN where tracking was lost
    times: Floats | None = None  # (T,) seconds
    scan_indices: Floats | None = None  # (T,); without these or `times`, the row is the index
    is_matrix_format: bool = False  # as KITTI stores its camera poses


def parse_trajectory(names: list[str], rows: Floats) -> Trajectory:
    """Return the poses of (T, C) `rows` under the header cells `names`, or raise ValueError."""
    columns = _match_columns(names, rows)
    for rotation, parse in ((_QUATERNION, _parse_quaternions), (_ANGLES, _parse_angles)):
        if columns.keys() >= {*_POSITION, *rotation}:
            values = np.column_stack([columns[name] for name in _POSITION + rotation])
            # A first column with any other name is the time or the index.
            key_count = int(next(iter(columns)) not in _POSITION + _QUATERNION + _ANGLES)
            trajectory = _make_trajectory(_parse_valid_rows(parse, values), rows[:, :key_count])
            break
    else:
        if columns.keys() >= {"time", *_POSITION} and rows.shape[1] < 8:
            raise ValueError("its header needs qx qy qz qw, or roll pitch yaw")
        trajectory = _parse_unnamed_columns(rows)
    if "time" in columns:
        times = _convert_to_seconds(columns["time"]) + columns.get("nanoseconds", 0) * 1e-9
        indices = columns.get("index", trajectory.scan_indices)
        return trajectory._replace(times=times, scan_indices=indices)
    if "index" in columns and _is_index(columns["index"]):
        return trajectory._replace(times=None, scan_indices=columns["index"])
    return trajectory


def parse_matrices(rows: Floats) -> Floats:
    """Return (T, 4, 4) rigid transforms from (T, 12) or (T, 16) row- or column-major values."""
    for matrices in (rows.reshape(len(rows), -1, 4), rows.reshape(len(rows), 4, -1).swapaxes(1, 2)):
        rotations, tolerance = matrices[:, :3, :3], THRESHOLDS.max_rotation_error
        if (
            np.abs(rotations).max() < 2
            and np.allclose(rotations @ rotations.swapaxes(1, 2), np.eye(3), atol=tolerance)
            and (np.linalg.det(rotations) > 0).all()
            and np.allclose(matrices[:, 3:], (0, 0, 0, 1), atol=1e-6)
        ):
            poses = np.tile(np.eye(4), (len(rows), 1, 1))
            poses[:, :3] = matrices[:, :3]
            return poses
    raise ValueError("its matrices are not rigid transforms")


def _parse_quaternions(rows: Floats) -> Floats:
    norms = np.linalg.norm(rows[:, 3:].clip(-2, 2), axis=1)
    if not np.allclose(norms, 1, atol=THRESHOLDS.max_rotation_error):
        raise ValueError("its quaternions do not have unit norm")
    return make_poses(rows[:, :3], rows[:, 3:])


def _parse_angles(rows: Floats) -> Floats:
    if np.abs(rows[:, 3:]).max() > 2 * np.pi + THRESHOLDS.max_rotation_error:
        raise ValueError("its angles are not in radians; name degrees as in 'yaw [deg]'")
    return make_poses(rows[:, :3], Rotation.from_euler("xyz", rows[:, 3:]).as_quat())


def _parse_valid_rows(parse: Callable[[Floats], Floats], rows: Floats) -> Floats:
    """A row with NaN, as written when tracking is lost, invalidates only its own pose."""
    if not (is_valid := (np.abs(rows) < THRESHOLDS.max_pose_value).all(axis=1)).any():
        raise ValueError("every row has a value that is not a finite number")
    poses = np.full((len(rows), 4, 4), np.nan)
    poses[is_valid] = parse(rows[is_valid])
    return poses


def _match_columns(names: list[str], rows: Floats) -> dict[str, Floats]:
    """Return the columns by their key in _COLUMN_PATTERNS, scaled by the header's units."""
    # A whitespace separator also splits a name from its [unit].
    header = re.sub(r"\n(?=[\[(])", " ", "\n".join(name.strip() for name in names).rstrip())
    # A prefix such as "format:" is not a column, and R leaves its index column unnamed.
    cells = header.lower().split("\n")[-rows.shape[1] :]
    if len(cells) == rows.shape[1] - 1 and np.all(np.diff(rows[:, 0]) == 1):
        cells = cells if re.fullmatch(_COLUMN_PATTERNS["index"], cells[0]) else ["", *cells]
    columns: dict[str, Floats] = {}
    for cell, values in zip(cells, rows.T, strict=False):
        words = re.findall(r"[a-z0-9]+", cell.replace("µ", "u"))
        scale = _UNITS[words.pop()] if len(words) > 1 and words[-1] in _UNITS else 1
        keys = (k for k, regex in _COLUMN_PATTERNS.items() if re.fullmatch(regex, "_".join(words)))
        columns.setdefault(next(keys, ""), values * scale)
    return columns


def _parse_unnamed_columns(rows: Floats) -> Trajectory:
    width = rows.shape[1]
    line_count = 4 if np.array_equal(rows[3:4], [(0, 0, 0, 1)]) else 3
    if width == 4 and len(rows) % line_count == 0:
        poses = _parse_valid_rows(parse_matrices, rows.reshape(-1, 4 * line_count))
        return Trajectory(poses, is_matrix_format=True)
    # Each candidate is the number of key columns, the number of pose columns and their parser.
    parsers = ((16, parse_matrices), (12, parse_matrices), (7, _parse_quaternions))
    candidates = [(width - size, size, parse) for size, parse in parsers if 0 <= width - size <= 2]
    if width == 7 and rows[0, 0] >= THRESHOLDS.min_unix_time:
        candidates = [(1, 6, _parse_angles)]
    if width > 8:
        candidates.append((1, 7, _parse_quaternions))
    reason = ""
    for key_count, size, parse in candidates:
        try:
            poses = _parse_valid_rows(parse, rows[:, key_count : key_count + size])
            return _make_trajectory(poses, rows[:, :key_count], parse is parse_matrices)
        except ValueError as error:
            reason = reason or f", and {error}"
    advice = "name the columns in a header line, such as 'time x y z qx qy qz qw'"
    raise ValueError(f"has {width} numbers per line{reason}; {advice}")


def _make_trajectory(poses: Floats, keys: Floats, is_matrix_format: bool = False) -> Trajectory:
    """The columns of `keys` are a time, a scan index, or one of each."""
    indices = [column for column in keys.T if _is_index(column)]
    times = [column for column in keys.T if not _is_index(column)] or indices[::-1]
    if len(times) > 1 and not indices:
        raise ValueError("neither of its first two columns is a scan index")
    seconds = _convert_to_seconds(times[0]) if times else None
    return Trajectory(poses, seconds, next(iter(indices), None), is_matrix_format)


def _is_index(column: Floats) -> bool:
    is_in_range = (column >= 0) & (column < THRESHOLDS.min_unix_time)
    return bool((is_in_range & (column == column.round())).all())


def _convert_to_seconds(times: Floats) -> Floats:
    return times / infer_ticks_per_second(np.median(np.nan_to_num(times, posinf=0, neginf=0)))
