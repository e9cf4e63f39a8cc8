"""The vertices of PLY files. Open3D 0.20 fills a truncated file with uninitialized memory."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from usip_core.fields import Fields
from usip_core.io.formats import records
from usip_core.io.formats.pointcloud2 import stack_field_columns

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_DTYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_DTYPES |= {"float": "f4", "double": "f8"}
_DTYPES |= {np.dtype(code).name: code for code in (*_DTYPES.values(), "i8", "u8")}


def read_ply(path: Path) -> Fields:
    """Return the fields of the `vertex` element."""
    with path.open("rb") as file:
        lines = records.read_header(file, "end_header")
        encoding = next((" ".join(line[1:2]) for line in lines if line[0] == "format"), "")
        if (byte_order := _BYTE_ORDERS.get(encoding)) is None:
            raise ValueError(f"has format {encoding[:30]!r}, not one of {', '.join(_BYTE_ORDERS)}")
        for name, count, properties in _parse_elements(lines):
            if name == "vertex":
                read = records.read_binary_records if byte_order else records.read_text_records
                return read(file, _parse_fields(properties, byte_order), count)
            if not byte_order:
                next(itertools.islice(file, count, count), None)
            elif count:
                fields = _parse_fields(properties, byte_order)
                records.read_bytes(file, count * sum(field.size for field in fields))
    raise ValueError("has no vertex element")


def write_ply(file: BinaryIO, arrays: Mapping[str, np.ndarray], comment: str) -> None:
    """Write the per-point `arrays` as the vertices of a binary PLY file."""
    table = records.pack_records(*stack_field_columns(arrays))
    header = f"ply\nformat binary_little_endian 1.0\ncomment {comment}\n"
    header += f"element vertex {len(table)}\n"
    for name in table.dtype.names or ():
        header += f"property {'float' if table.dtype[name].itemsize == 4 else 'double'} {name}\n"
    file.write(f"{header}end_header\n".encode() + table.tobytes())


def _parse_elements(lines: list[list[str]]) -> list[tuple[str, int, list[list[str]]]]:
    elements: list[tuple[str, int, list[list[str]]]] = []
    for keyword, *tokens in lines:
        if keyword == "element":
            elements.append((" ".join(tokens[:1]), records.parse_count(*tokens[1:]), []))
        elif keyword == "property" and elements:
            elements[-1][2].append(tokens)
        elif keyword not in ("ply", "format", "comment", "obj_info", "end_header"):
            raise ValueError(f"is damaged: a line of its header starts with {keyword[:20]!r}")
    return elements


def _parse_fields(properties: list[list[str]], byte_order: str) -> list[records.Field]:
    for tokens in properties:
        if len(tokens) < 2 or tokens[0] not in _DTYPES:
            raise ValueError(f"has a property {' '.join(tokens)[:40]!r} that is not a scalar")
    return [records.Field(row[1], np.dtype(byte_order + _DTYPES[row[0]])) for row in properties]
