"""The structure shared by PCD and PLY: a text header, then one record of fields per point."""

import functools
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from usip_core.arrays import Floats, downcast_to_float32
from usip_core.errors import check_point_count
from usip_core.fields import (
    Fields,
    extract_named_fields,
    find_time_field,
    make_fields,
    select_fields,
    select_other_fields,
)

_MAX_HEADER_LINE_COUNT = 10_000
_MAX_LINE_LENGTH = 100_000


class Field(NamedTuple):
    name: str
    dtype: np.dtype
    value_count: int = 1

    @property
    def array_dtype(self) -> np.dtype:
        """The type of all of the field's values, if there are several and nothing selects one."""
        is_array = self.value_count > 1 and self.name in select_other_fields([*"xyz", self.name])
        return np.dtype((self.dtype, self.value_count)) if is_array else self.dtype

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.value_count


def read_header(file: BinaryIO, last_keyword: str) -> list[list[str]]:
    """Return the lowercase tokens of each line, through the one that starts with `last_keyword`."""
    lines = []
    for _ in range(_MAX_HEADER_LINE_COUNT):
        if tokens := file.readline(_MAX_LINE_LENGTH).decode("utf-8-sig", "replace").lower().split():
            lines.append(tokens)
            if tokens[0] == last_keyword.lower():
                return lines
    raise ValueError(f"is truncated or of another format: its header has no line '{last_keyword}'")


def parse_count(*tokens: str) -> int:
    """Return the nonnegative integer that a header's `tokens` consist of."""
    if not (text := " ".join(tokens)).isdecimal() or len(text) > 18:
        raise ValueError(f"has {text[:20]!r} in its header instead of a nonnegative integer")
    return int(text)


def read_bytes(file: BinaryIO, size: int) -> bytes:
    """Return exactly `size` bytes. The file size is checked before any allocation."""
    if (remaining := os.fstat(file.fileno()).st_size - file.tell()) < size:
        raise ValueError(f"is truncated: it has {remaining:,} bytes of points, and needs {size:,}")
    return file.read(size)


def read_binary_records(file: BinaryIO, fields: Sequence[Field], count: int) -> Fields:
    """Return the selected fields of `count` packed records."""
    check_point_count(count, "the file")
    indices = select_fields(names := [field.name for field in fields])
    if not count:
        return make_fields(indices, np.zeros((0, len(indices)), np.float32))
    *offsets, stride = itertools.accumulate((field.size for field in fields), initial=0)
    data, pairs = read_bytes(file, count * stride), zip(fields, offsets, strict=True)
    columns = [np.ndarray(count, f.array_dtype, data, offset, stride) for f, offset in pairs]
    return extract_named_fields(names, columns)


def read_text_records(file: BinaryIO, fields: Sequence[Field], count: int) -> Fields:
    """Return the selected fields of `count` lines of text."""
    if not count:
        return read_binary_records(file, fields, 0)
    check_point_count(count, "the file")
    indices = select_fields(names := [field.name for field in fields])
    *offsets, width = itertools.accumulate((field.value_count for field in fields), initial=0)
    rows = list(itertools.islice((line for line in file if line.strip()), count))
    if len(rows) < count or any(len(row.split()) != width for row in rows):
        raise ValueError(f"is truncated or damaged: expected {count:,} rows of {width} values")
    time_index = find_time_field(names)
    columns = [offsets[index] for index in (*indices.values(), time_index) if index is not None]
    table = np.loadtxt(rows, comments=None, usecols=columns, ndmin=2)
    # Text often has more digits than the type that the header declares.
    values = downcast_to_float32(table[:, : len(indices)])
    times = None if time_index is None else table[:, -1]
    return make_fields(indices, values, times, functools.partial(_parse_other_fields, rows, fields))


def _parse_other_fields(rows: list[bytes], fields: Sequence[Field]) -> dict[str, np.ndarray]:
    offsets = list(itertools.accumulate((field.value_count for field in fields), initial=0))
    arrays = {}
    for name, index in select_other_fields(field.name for field in fields).items():
        columns = range(offsets[index], offsets[index + 1])
        with suppress(ValueError):
            values = np.loadtxt(rows, comments=None, usecols=columns, ndmin=2)
            with np.errstate(all="ignore"):
                stored = values.astype(fields[index].dtype)
            # Text can exceed the declared type, as a time since 1970 exceeds float32.
            values = stored if np.allclose(stored, values, 0, 1e-6, equal_nan=True) else values
            arrays[name] = values if len(columns) > 1 else values[:, 0]
    return arrays


def pack_records(names: Sequence[str], columns: Floats) -> np.ndarray:
    """Return (N,) records of float32 fields; x y z are float64 if they need the precision."""
    dtypes = [f"<f{downcast_to_float32(columns).itemsize}"] * 3 + ["<f4"] * (len(names) - 3)
    return np.rec.fromarrays(columns.T, np.dtype(list(zip(names, dtypes, strict=True))))
