"""LAS and LAZ files, which need the `las` extra.

lazrs allocates every size that a file declares and aborts the process if that fails, so those
sizes are validated first.
"""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from usip_core.errors import InputError, check_point_count, format_error
from usip_core.fields import Fields, extract_named_fields

_VLR_HEADER_SIZE = 54
_MAX_POINT_SIZE = 1024
_UNCHUNKED_COMPRESSOR = 1
_LAYERED_COMPRESSOR = 3
# Layers per chunk in each point format of LAS 1.4. Each extra byte adds one.
_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}


def read_las(path: Path) -> Fields:
    """Return float64 fields, with the header's scale and offset applied."""
    try:
        with np.errstate(all="ignore"), path.open("rb") as file:
            return _read_points(path, file)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"is truncated or damaged: {format_error(error)}") from error


def _read_points(path: Path, file: BinaryIO) -> Fields:
    import laspy

    # With a damaged count, laspy would read billions of empty variable-length records.
    data_offset, vlr_count = _unpack_at(file, 96, "<II")
    if not vlr_count * _VLR_HEADER_SIZE <= data_offset <= path.stat().st_size:
        raise ValueError(f"its header puts {vlr_count} records before byte {data_offset}")
    with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as reader:
        header, count = reader.header, reader.header.point_count
        check_point_count(count, "the file")
        if header.point_format.size > _MAX_POINT_SIZE:
            raise ValueError(f"its point size exceeds {_MAX_POINT_SIZE} bytes")
        if laszip_vlrs := count and header.vlrs.get("LasZipVlr"):
            _check_chunks(file, header, laszip_vlrs[0].record_data)
        points = reader.read_points(count)
    if len(points) < count:
        raise ValueError(f"it has {len(points):,} of {count:,} points")
    names = [*"xyz", *(n for n in points.point_format.dimension_names if n not in tuple("XYZ"))]
    columns = [np.asarray(points[name]) for name in names]
    if laszip_vlrs:
        _check_bounds(columns[:3], header.mins, header.maxs)
    return extract_named_fields(names, columns)


def _check_chunks(file: BinaryIO, header: Any, laszip_vlr: bytes) -> None:
    import lazrs

    start, point_format = header.offset_to_point_data, header.point_format
    if lazrs.LazVlr(laszip_vlr).item_size() != point_format.size:
        raise ValueError(f"its point size of {point_format.size} bytes differs from LASzip's")
    if laszip_vlr[0] == _UNCHUNKED_COMPRESSOR:
        return
    size = file.seek(0, os.SEEK_END)
    (table_offset,) = _unpack_at(file, start, "<q")
    if table_offset <= start:
        # A non-seeking writer stores the chunk table's offset at the end of the file.
        (table_offset,) = _unpack_at(file, size - 8, "<q")
    if not start < table_offset <= size - 8:
        raise ValueError(f"its chunk table offset {table_offset} is out of range")
    (chunk_count,) = _unpack_at(file, table_offset + 4, "<I")
    if chunk_count > min(header.point_count + 1, table_offset - start):
        raise ValueError(f"its chunk table declares {chunk_count:,} chunks")
    offset, remaining = start + 8, header.point_count
    while laszip_vlr[0] == _LAYERED_COMPRESSOR and remaining > 0:
        # A chunk holds one raw point, its point count, the size of each layer, then the layers.
        layer_count = _LAYER_COUNTS[point_format.id] + point_format.num_extra_bytes
        count, *sizes = _unpack_at(file, offset + point_format.size, f"<{1 + layer_count}I")
        offset, remaining = file.tell() + sum(sizes), remaining - count
        if offset > table_offset:
            raise ValueError(f"a chunk ends at byte {offset}, past the point data")


def _check_bounds(xyz: list[np.ndarray], low: np.ndarray, high: np.ndarray) -> None:
    """Points after a corrupt byte decode to noise. Stale bounds also exclude the first point."""
    margin = (high - low).max()
    masks = [(xyz[i] < low[i] - margin) | (xyz[i] > high[i] + margin) for i in range(3)]
    is_outside = np.any(masks, axis=0)
    if margin > 0 and is_outside.any() and not is_outside[0]:
        raise ValueError("some points decode far outside the bounds in its header")


def _unpack_at(file: BinaryIO, offset: int, struct_format: str) -> tuple[int, ...]:
    file.seek(offset)
    return struct.unpack(struct_format, file.read(struct.calcsize(struct_format)))
