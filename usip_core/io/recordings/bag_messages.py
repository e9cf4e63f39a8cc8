"""Deserialization of a bag's messages and scans."""

import functools
import re
import struct
from typing import Any

import numpy as np
import zstandard
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.errors import check_point_count
from usip_core.fields import Fields, extract_named_fields
from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE
from usip_core.io.recordings.messages import decode_cloud
from usip_core.io.recordings.scans import Scan, get_message_stamp, make_scan
from usip_core.io.recordings.storage.common import Channel

_LIVOX_TYPE = re.compile(r"livox\w*/msg/CustomMsg")
_LIVOX_POINT_SIZE = 19  # CDR pads every point but the last by one byte
# The type and offset of each field, in every Livox driver.
_LIVOX_FIELDS = {"x": ("f4", 4), "y": ("f4", 8), "z": ("f4", 12), "intensity": ("u1", 16)}
_LIVOX_FIELDS |= {"offset_time": ("u4", 0), "tag": ("u1", 17), "line": ("u1", 18)}
_FRAME_OFFSET = 16  # of the frame's name in a serialized message that starts with a header


def has_message_type(channel: Channel, message_type: str) -> bool:
    """Return whether `channel` has that type in a ROS encoding; Livox counts as PointCloud2."""
    actual = CLOUD_TYPE if _LIVOX_TYPE.fullmatch(channel.message_type) else channel.message_type
    return actual == message_type and channel.encoding in ("cdr", "ros1")


def decode_message(data: bytes, channel: Channel) -> Any:
    """Return the message by the standard definitions, so those in the bag do not matter."""
    if channel.encoding == "cdr":
        return TYPESTORE.deserialize_cdr(_decompress_message(data), channel.message_type)
    return _get_ros1_typestore().deserialize_ros1(data, channel.message_type)


def decode_header(data: bytes, channel: Channel, log_time: int) -> tuple[str, int]:
    """Return a serialized message's frame, and its stamp in ns or else `log_time`."""
    data, byte_order = _prepare_message(data, channel)
    # The first four bytes are the CDR header, or ROS 1's sequence number.
    seconds, nanoseconds, length = struct.unpack_from(f"{byte_order}4xiII", data)
    (frame_id,) = struct.unpack_from(f"{length}s", data, _FRAME_OFFSET)
    stamp = seconds * NANOSECONDS_PER_SECOND + nanoseconds or log_time
    return frame_id.rstrip(b"\0").decode(), stamp


def decode_scan(
    data: bytes, channel: Channel, log_time: int, period: float | None, keeps_all_fields: bool
) -> Scan:
    """Return the scan of a serialized PointCloud2 or Livox CustomMsg; see `decode_cloud`."""
    if channel.message_type == CLOUD_TYPE:
        message = decode_message(data, channel)
        return decode_cloud(message, get_message_stamp(message, log_time), period, keeps_all_fields)
    data, byte_order = _prepare_message(data, channel)
    frame_id, stamp = decode_header(data, channel, log_time)
    fields = _decode_livox_fields(data, byte_order, channel.encoding == "cdr")
    return make_scan(fields, stamp, frame_id, period, keeps_all_fields)


def _decode_livox_fields(data: bytes, byte_order: str, is_cdr: bool) -> Fields:
    """Use strided views, since rosbags would create a Python object per point."""
    (length,) = struct.unpack_from(f"{byte_order}I", data, _FRAME_OFFSET - 4)
    timebase_offset = _FRAME_OFFSET + length + (-(12 + length) % 8 if is_cdr else 0)
    (count,) = struct.unpack_from(f"{byte_order}16xI", data, timebase_offset)
    check_point_count(count, "the cloud")
    start, stride = timebase_offset + 20, _LIVOX_POINT_SIZE + is_cdr
    if not -is_cdr <= len(data) - start - count * stride < 4:
        raise ValueError(f"a CustomMsg of {len(data)} bytes does not hold {count} Livox points")
    columns = [
        np.ndarray(count, byte_order + dtype, data, start + offset * bool(count), (stride,))
        for dtype, offset in _LIVOX_FIELDS.values()
    ]
    return extract_named_fields(list(_LIVOX_FIELDS), columns)


def _prepare_message(data: bytes, channel: Channel) -> tuple[bytes, str]:
    """Return the uncompressed message and its byte order."""
    if channel.encoding != "cdr":
        return data, "<"
    data = _decompress_message(data)
    return data, "<" if data[1] else ">"


def _decompress_message(data: bytes) -> bytes:
    """`ros2 bag record` can compress each message. No CDR message starts with zstd's magic."""
    is_compressed = data.startswith(zstandard.FRAME_HEADER)
    return zstandard.ZstdDecompressor().decompressobj().decompress(data) if is_compressed else data


@functools.cache
def _get_ros1_typestore() -> Any:
    typestore = get_typestore(Stores.ROS1_NOETIC)
    definition = "geometry_msgs/TransformStamped[] transforms"
    typestore.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
    return typestore
