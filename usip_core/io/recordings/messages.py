"""Scans and IMU samples as messages, for both rclpy and rosbags messages."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from usip_core.arrays import Floats, as_float32
from usip_core.fields import find_time_field
from usip_core.imu_samples import ImuSamples
from usip_core.io.formats.pointcloud2 import decode_fields, encode_cloud
from usip_core.io.recordings.scans import Scan, make_scan

IMU_TYPE = "sensor_msgs/msg/Imu"
# A message and its stamp in nanoseconds.
type StampedMessage = tuple[Any, int]

_get_values = attrgetter(
    *(f"{name}.{axis}" for name in ("angular_velocity", "linear_acceleration") for axis in "xyz")
)


def decode_cloud(
    message: Any, stamp: int, period: float | None = None, keeps_all_fields: bool = False
) -> Scan:
    """Return the message as a scan with `stamp` (ns), from a sensor with the scan `period` (s)."""
    frame_id = message.header.frame_id
    return make_scan(decode_fields(message), stamp, frame_id, period, keeps_all_fields)


def encode_scan(scan: Scan, point_field: Any) -> tuple[dict[str, Any], np.ndarray]:
    """Like `encode_cloud`, with every field of `scan`. `times` is added if no field has it."""
    other_fields = dict(scan.other_fields)
    if scan.times is not None and find_time_field(other_fields) is None:
        other_fields["time"] = as_float32(scan.times)
    layout, data = encode_cloud(scan.field_names, scan.columns, point_field, other_fields)
    return layout | {"is_dense": bool(np.isfinite(scan.columns).all())}, data


def decode_imu_samples(messages: Sequence[StampedMessage], scan_from_imu: Floats) -> ImuSamples:
    """Return the finite samples, rotated into the scan's axes by the (4, 4) `scan_from_imu`."""
    stamps = np.array([stamp for _, stamp in messages], np.int64)
    vectors = np.array([_get_values(message) for message, _ in messages], float).reshape(-1, 2, 3)
    is_finite = np.isfinite(vectors).all(axis=(1, 2))
    rotated = vectors[is_finite] @ scan_from_imu[:3, :3].T
    return ImuSamples(stamps[is_finite], rotated[:, 0], rotated[:, 1], scan_from_imu[:3, 3])
