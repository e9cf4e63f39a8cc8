"""PCD files. Open3D 0.20 corrupts the heap on the padding fields `_` that PCL writes."""

import itertools
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from usip_core.errors import check_point_count
from usip_core.fields import Fields, extract_named_fields
from usip_core.io.formats import records
from usip_core.io.formats.pointcloud2 import split_residuals, stack_field_columns
from usip_core.io.formats.records import Field, parse_count

_DTYPES = {"f2", "f4", "f8", "b1", *(code + size for code in "iu" for size in "1248")}
# LZF's longest match encodes 264 bytes in 3.
_MAX_COMPRESSION_RATIO = 88


def read_pcd(path: Path) -> Fields:
    """Return the fields of a PCD file in any of its three encodings; VIEWPOINT is not applied."""
    with path.open("rb") as file:
        header = {key: values for key, *values in records.read_header(file, "DATA")}
        if (encoding := " ".join(header["data"])) not in _READERS:
            raise ValueError(f"has DATA {encoding[:30]!r}, not one of {', '.join(_READERS)}")
        if "points" in header:
            count = parse_count(*header["points"])
        else:
            count = parse_count(*header.get("width", [])) * parse_count(*header.get("height", "1"))
        return _READERS[encoding](file, _parse_fields(header), count)


def write_pcd(file: BinaryIO, arrays: Mapping[str, np.ndarray], comment: str) -> None:
    """Write the per-point `arrays` as a binary PCD file of float32 fields."""
    table = records.pack_records(*split_residuals(*stack_field_columns(arrays)))
    names = table.dtype.names or ()
    lines = [
        f"# {comment}\nVERSION 0.7\nFIELDS {' '.join(names)}",
        f"SIZE {' '.join(str(table.dtype[name].itemsize) for name in names)}",
        f"TYPE{' F' * len(names)}\nCOUNT{' 1' * len(names)}",
        f"WIDTH {len(table)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(table)}",
        "DATA binary\n",
    ]
    file.write("\n".join(lines).encode() + table.tobytes())


def _parse_fields(header: dict[str, list[str]]) -> list[Field]:
    names = header.get("fields", header.get("columns", []))
    # As in PCL, an omitted line means single float32 values.
    defaults = {"size": "4", "type": "f", "count": "1"}
    sizes, codes, counts = (header.get(key, [defaults[key]] * len(names)) for key in defaults)
    if not len(names) == len(sizes) == len(codes) == len(counts):
        raise ValueError("has FIELDS, SIZE, TYPE and COUNT lines of different lengths")
    fields = []
    for name, size, code, count in zip(names, sizes, codes, counts, strict=True):
        if code + size not in _DTYPES:
            raise ValueError(f"has an unknown TYPE or SIZE for the field {name[:20]!r}")
        # Padding with COUNT 0 has no size, but old writers also use 0 for a single value.
        if value_count := parse_count(count) or int(name != "_"):
            fields.append(Field(name, np.dtype(f"<{code}{size}"), value_count))
    return fields


def _read_compressed_records(file: BinaryIO, fields: list[Field], count: int) -> Fields:
    """Compressed data is stored field by field, usually without the padding."""
    from usip_core.io.formats.lzf import decompress_lzf

    check_point_count(count, "the file")
    if not count:
        return records.read_binary_records(file, fields, 0)
    compressed_size, size = struct.unpack("<II", records.read_bytes(file, 8))
    if size != count * sum(field.size for field in fields):
        fields = [field for field in fields if field.name != "_"]
    *offsets, total = itertools.accumulate((count * field.size for field in fields), initial=0)
    if size != total or size > _MAX_COMPRESSION_RATIO * compressed_size:
        raise ValueError(f"is damaged: its compressed data does not hold {count:,} points")
    data = decompress_lzf(records.read_bytes(file, compressed_size), size)
    pairs = zip(fields, offsets, strict=True)
    columns = [np.ndarray(count, f.array_dtype, data, offset, f.size) for f, offset in pairs]
    return extract_named_fields([field.name for field in fields], columns)


_READERS = {
    "ascii": records.read_text_records,
    "binary": records.read_binary_records,
    "binary_compressed": _read_compressed_records,
}
