"""PointCloud2 encoding and decoding, for both rclpy and rosbags messages."""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from usip_core.arrays import Floats, as_float32, downcast_to_float32
from usip_core.errors import InputError, check_point_count
from usip_core.fields import (
    RESIDUALS,
    Fields,
    find_time_field,
    join_columns,
    make_fields,
    select_fields,
    select_other_fields,
)

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
_FLOAT32 = 7
# PointField's constants start at 1. Lyrical added the last three.
_DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_DATATYPE_CODES = {np.dtype(name): code for code, name in _DATATYPES.items()}
# Types that Humble and Jazzy lack, and those that they are written as.
_PORTABLE_TYPES = {"i8": "f8", "u8": "f8", "b1": "u1", "f2": "f4", "f16": "f8"}


def decode_fields(message: Any) -> Fields:
    """Return all height * width points in storage order, including invalid returns."""
    if message.height * message.width == 0 and not message.fields:
        return Fields(np.zeros((0, 3), np.float32), ())
    try:
        indices = select_fields(field.name for field in message.fields)
    except InputError as error:
        raise InputError(f"cloud {error}") from error
    fields = [message.fields[index] for index in indices.values()]
    columns, times = _decode_columns(message, fields), None
    if (index := find_time_field(field.name for field in message.fields)) is not None:
        # A malformed field that the models do not need is ignored.
        with suppress(InputError):
            times = _get_field_view(message, message.fields[index]).reshape(-1)
    return make_fields(indices, columns, times, functools.partial(_decode_other_fields, message))


def decode_named_fields(message: Any, names: Sequence[str]) -> Floats:
    """Return the (N, len(names)) values of arbitrary fields, such as those of a node's result."""
    fields = {field.name.lower(): field for field in message.fields}
    if not fields.keys() >= set(names):
        raise InputError(f"cloud has fields [{', '.join(fields)}], needs {', '.join(names)}")
    if tuple(names[:3]) == ("x", "y", "z") and fields.keys() >= set(RESIDUALS):
        names = (*names, *RESIDUALS)
    return make_fields(names, _decode_columns(message, [fields[name] for name in names])).columns


def stack_field_columns(arrays: Mapping[str, np.ndarray]) -> tuple[tuple[str, ...], Floats]:
    """Return field names and (N, C) columns from `xyz`, each (N,) array and any `descriptors`."""
    columns = dict(zip("xyz", arrays["xyz"].T, strict=True))
    columns |= {name: values for name, values in arrays.items() if values.ndim == 1}
    if "descriptors" in arrays:
        columns |= {f"descriptor_{i}": values for i, values in enumerate(arrays["descriptors"].T)}
    return tuple(columns), np.column_stack(list(columns.values()))


def split_residuals(names: Sequence[str], columns: Floats) -> tuple[tuple[str, ...], Floats]:
    """Return names and float32 columns, with RESIDUALS appended if x y z would lose millimeters."""
    # RViz 2 reads x, y and z only as float32, as do PCL and Open3D in a PCD file.
    exact = downcast_to_float32(columns)
    if exact.itemsize == 4:
        return tuple(names), exact
    rounded = as_float32(exact)
    with np.errstate(invalid="ignore"):
        residuals = np.nan_to_num(exact[:, :3] - rounded[:, :3], posinf=0, neginf=0)
    return (*names, *RESIDUALS), np.column_stack([rounded, as_float32(residuals)])


def encode_cloud(
    names: Sequence[str],
    columns: Floats,
    point_field: Any,
    other_fields: Mapping[str, np.ndarray] | None = None,
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the layout attributes and the uint8 data of an unorganized PointCloud2.

    `columns` become float32 fields. The (N, ...) `other_fields` follow, and keep their types.
    """
    names, columns = split_residuals(names, columns)
    fields = [
        point_field(name=name, offset=4 * index, datatype=_FLOAT32, count=1)
        for index, name in enumerate(names)
    ]
    blocks, point_step = [np.ascontiguousarray(columns, "<f4").view(np.uint8)], 4 * len(names)
    for name, values in (other_fields or {}).items():
        dtype = np.dtype("<" + _PORTABLE_TYPES.get(values.dtype.str[1:], values.dtype.str[1:]))
        count, datatype = math.prod(values.shape[1:]), _DATATYPE_CODES[dtype]
        fields.append(point_field(name=name, offset=point_step, datatype=datatype, count=count))
        rows = np.ascontiguousarray(values, dtype).reshape(len(columns), count)
        blocks.append(rows.view(np.uint8))
        point_step += count * dtype.itemsize
    layout = {
        "height": 1,
        "width": len(columns),
        "fields": fields,
        "is_bigendian": False,
        "point_step": point_step,
        "row_step": point_step * len(columns),
    }
    return layout, (np.hstack(blocks) if other_fields else blocks[0]).reshape(-1)


def _decode_other_fields(message: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for name, index in select_other_fields(field.name for field in message.fields).items():
        with suppress(InputError):
            view = _get_field_view(message, field := message.fields[index], max(field.count, 1))
            arrays[name] = view.reshape(message.height * message.width, *view.shape[2:])
    return arrays


def _decode_columns(message: Any, fields: Sequence[Any]) -> Floats:
    check_point_count(message.height * message.width, "the cloud")
    if message.height * message.width == 0:
        return np.zeros((0, len(fields)), np.float32)
    return join_columns([_get_field_view(message, field) for field in fields])


def _get_field_view(message: Any, field: Any, count: int = 1) -> np.ndarray:
    """Return (height, width) values, or (height, width, count) if `count` exceeds 1."""
    if field.datatype not in _DATATYPES:
        raise InputError(f"field '{field.name}' has unknown datatype {field.datatype}")
    dtype = np.dtype((">" if message.is_bigendian else "<") + _DATATYPES[field.datatype])
    if field.offset + count * dtype.itemsize > message.point_step:
        raise InputError(
            f"field '{field.name}' at byte {field.offset} overruns point_step {message.point_step}"
        )
    dtype = np.dtype((dtype, count)) if count > 1 else dtype
    if not message.height * message.width:
        return np.zeros((message.height, message.width), dtype)
    row_size = message.width * message.point_step
    # Some drivers leave row_step at 0, or at its value from before they filtered the cloud.
    row_step = max(message.row_step, row_size)
    if len(message.data) < (required_size := (message.height - 1) * row_step + row_size):
        raise InputError(
            f"cloud has {len(message.data)} bytes of data, but {message.height} x {message.width} "
            f"points of {message.point_step} bytes need {required_size}"
        )
    shape, strides = (message.height, message.width), (row_step, message.point_step)
    return np.ndarray(shape, dtype, message.data, field.offset, strides)
