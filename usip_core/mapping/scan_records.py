"""The measured points that a map stores with each keyframe, for its grid and its exported cloud.

A record holds a few thinned scans with their sensor positions. Nothing in it is classified, so
the robot's height and the grid's resolution can be chosen after mapping.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.errors import InputError
from usip_core.geometry import compute_pose_error, transform_points

_POSITION_STEPS = 100  # int16 steps per m
_ROW_SIZE = 8  # bytes: three int16 coordinates and a float16 intensity
_MAX_ROW_COUNT = 50_000_000  # of one record; bounds the memory that a damaged file can claim


@dataclass(frozen=True)
class RecordThresholds:
    max_range: float = 60.0  # m from the sensor
    point_budget: int = 40_000  # points per record, which decides its number of scans
    max_scan_count: int = 16  # scans per record
    min_translation: float = 0.1  # m since the last buffered scan
    min_rotation: float = 5.0  # degrees since the last buffered scan
    fine_voxel_size: float = 0.04  # m; horizontal, at the heights of obstacles
    coarse_voxel_size: float = 0.25  # m; vertical, and horizontal at the other heights
    min_fine_height: float = 0.08  # m above the ground
    max_fine_height: float = 2.5  # m above the ground
    dense_voxel_size: float = 0.05  # m


RECORDS = RecordThresholds()


class StoredScans(NamedTuple):
    """A decoded record of S scans, in its frame and in m."""

    points: Floats  # (N, 3)
    intensity: Floats  # (N,) NaN where the input had none
    starts: Indices  # (S + 1,) each scan's rows
    origins: Floats  # (S, 3) sensor positions; NaN for points with no single viewpoint


class _BufferedScan(NamedTuple):
    points: Floats
    intensity: Floats | None
    pose: Floats
    has_origin: bool


class RecordBuilder:
    """Buffers scans until their record's frame is known. `is_dense` adds all points at 5 cm."""

    def __init__(self, is_dense: bool = False) -> None:
        self._is_dense = is_dense
        self._scans: list[_BufferedScan] = []

    def add_scan(self, points: Floats, intensity: Floats | None, pose: Floats) -> None:
        """Add (N, 3) points in m around their sensor, (N,) intensities and a 4x4 world_from_points.

        The caller must not modify the arrays afterwards.
        """
        if self._scans:
            distance, angle = compute_pose_error(pose, self._scans[-1].pose)
            if distance < RECORDS.min_translation and angle < RECORDS.min_rotation:
                return
        if len(self._scans) >= 4 * RECORDS.max_scan_count:
            del self._scans[1::2]
        self._scans.append(_BufferedScan(points, intensity, pose, True))

    def add_cloud(self, points: Floats, intensity: Floats | None, pose: Floats) -> None:
        """Like `add_scan`, for a tile of a merged cloud, whose rays are unknown."""
        self._scans.append(_BufferedScan(points, intensity, pose, False))

    def finish_record(self, pose: Floats) -> dict[str, np.ndarray]:
        """Return the arrays of the buffered scans in the nearly level 4x4 world_from_record."""
        record_from_world = np.linalg.inv(pose)
        scans = [scan._replace(pose=record_from_world @ scan.pose) for scan in self._scans]
        self._scans, tables, origins = [], [], []
        if scans:
            first_table = _thin_rows(_make_rows(scans[0]))
            count = round(RECORDS.point_budget / max(len(first_table), 1))
            count = max(min(count, RECORDS.max_scan_count, len(scans)), 1)
            selected = [scans[index * len(scans) // count] for index in range(count)]
            tables = [first_table, *(_thin_rows(_make_rows(scan)) for scan in selected[1:])]
            origins = [s.pose[:3, 3] if s.has_origin else np.full(3, np.nan) for s in selected]
        if scans and self._is_dense:
            rows = np.concatenate([*tables, *map(_make_rows, scans)])
            indices = ops.sample_voxels(rows, RECORDS.dense_voxel_size)
            tables.append(rows[indices[indices >= sum(map(len, tables))]])
            origins.append(np.full(3, np.nan))
        return {
            "points": _compress_rows(np.concatenate([np.zeros((0, 4), np.float32), *tables])),
            "counts": np.array(list(map(len, tables)), np.int64),
            "origins": np.array(origins, np.float32).reshape(-1, 3),
        }


def decode_record(arrays: Mapping[str, np.ndarray]) -> StoredScans:
    """Return the scans in the `arrays` of `finish_record`, or raise InputError."""
    try:
        counts, origins = arrays["counts"], arrays["origins"]
        if origins.shape != (len(counts), 3) or (counts < 0).any() or counts.sum() > _MAX_ROW_COUNT:
            raise ValueError("its counts do not match its origins")
        starts = np.r_[0, counts.cumsum()]
        data = zlib.decompressobj().decompress(arrays["points"].data, _ROW_SIZE * starts[-1] + 1)
        planes = np.frombuffer(data, np.uint8).reshape(_ROW_SIZE, starts[-1])
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"the map holds a damaged scan record ({error})") from error
    rows = np.ascontiguousarray(planes.T).view("<i2")
    points = rows[:, :3].cumsum(axis=0, dtype=np.int16) / np.float32(_POSITION_STEPS)
    return StoredScans(points, rows[:, 3].view("<f2").astype(np.float32), starts, origins)


def _make_rows(scan: _BufferedScan) -> Floats:
    """Return (M, 4) rows of x, y, z in the record's frame and intensity, for the valid points."""
    points, indices = ops.crop_by_range(scan.points, 0.0, RECORDS.max_range)
    rows = np.full((len(points), 4), np.nan, np.float32)
    rows[:, :3] = transform_points(scan.pose, points)
    if scan.intensity is not None:
        rows[:, 3] = scan.intensity[indices]
    max_coordinate = np.iinfo(np.int16).max / _POSITION_STEPS
    if np.abs(scan.pose[:3, 3]).max() + RECORDS.max_range > max_coordinate:
        return rows[(np.abs(rows[:, :3]) < max_coordinate).all(axis=1)]
    return rows


def _thin_rows(rows: Floats) -> Floats:
    """Return one of the (N, 4) `rows` per voxel. Only obstacles need a grid cell's resolution."""
    points = as_float32(rows[:, :3])
    heights = points[:, 2] - ops.estimate_ground_height(points)
    is_fine = (heights > RECORDS.min_fine_height) & (heights < RECORDS.max_fine_height)
    fine, coarse = RECORDS.fine_voxel_size, RECORDS.coarse_voxel_size
    fine_rows = ops.sample_voxels(points, (fine, fine, coarse), is_fine)
    return rows.take(np.r_[fine_rows, ops.sample_voxels(points, coarse, ~is_fine)], axis=0)


def _compress_rows(rows: Floats) -> np.ndarray:
    """Return the bytes of (N, 4) `rows`. Differences along scan lines compress best by plane."""
    words = np.empty(rows.shape, "<i2")
    steps = np.round(rows[:, :3] * _POSITION_STEPS).astype(np.int16)
    words[:, :3] = np.diff(steps, axis=0, prepend=np.int16(0))
    limit = np.finfo(np.float16).max
    words[:, 3] = rows[:, 3].clip(-limit, limit).astype("<f2").view("<i2")
    return np.frombuffer(zlib.compress(words.view(np.uint8).T.tobytes(), 1), np.uint8).copy()
