"""Clouds and other numeric tables in text files, as spreadsheets and scripts save them."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.errors import MAX_POINTS, check_point_count
from usip_core.fields import Fields, make_fields, select_fields, select_other_fields
from usip_core.io.formats import column_names
from usip_core.io.formats.layouts import Layout, parse_layout
from usip_core.io.formats.raw_clouds import sample_row_indices

_NUMBER = re.compile(r"[-+]?((\d++[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
# A spreadsheet's #DIV/0! or #N/A is not a comment, or its row would be dropped silently.
_COMMENT = re.compile(r"\s*(//|#(?![A-Z/0]+[!?]|N/A))")
_UNIT_ROW = re.compile(r"\W*(?:(?:[cm]?m|met[er]+s?|s|rad|deg)\b\W*)+", re.IGNORECASE)
_SUMMARY_ROW = re.compile(r"\s*(total|sum|mean|average)\b", re.IGNORECASE)
_DECIMAL = re.compile(r"\s*[-+]?\d*[.,]\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_QUOTED_COMMA = re.compile(r'(^|,)"[-+]?[\d.]*,[\d,.eE+-]+"(,|$)', re.MULTILINE)
_SERIAL_NUMBER = re.compile(r"\s*\w{10,}")
_LETTER = re.compile(r"[^\W\d]")
_MAX_PREAMBLE_LINE_COUNT = 100
_MAX_ROW_LENGTH = 200
_BLANK = " \t,;|"

type _Converters = Mapping[int, Callable[[str], float]]


def read_text_cloud(path: Path, layout: Layout | None) -> Fields:
    """Return the columns that the header or `layout` names, or else x y z of an unnamed table."""
    header, rows, separator = _read_rows(path)
    # The PTS format defines its first three columns.
    layout = layout or (parse_layout("xyz") if path.suffix.lower() == ".pts" else None)
    if not rows:
        return Fields(np.zeros((0, 3)), ())
    # pandas writes an invalid return as empty cells, so the other rows determine the width.
    empty = 2 * (separator or "\n")
    table = _parse_plain_table(rows, separator)
    full_rows = [row for row in rows if empty not in row] if table is None else rows
    width = _count_columns(full_rows or rows[:1], separator) if table is None else table.shape[1]
    names = column_names.resolve_column_names(header, separator, width, layout)
    indices = select_fields(names or "xyz")
    if len(full_rows) < len(rows):
        axes = list(indices.values())[:3]
        rows = [row for row in rows if empty not in row or _has_value(row.split(separator), axes)]
        _count_columns(rows, separator)
    if not names:
        column_names.check_unnamed_columns(width, _parse_sample(rows, separator, min(width, 4)))
    converters = {indices.get(name, -1): parse for name, parse in _CONVERTERS.items()}
    if table is None:
        columns = _parse_rows(rows, separator, list(indices.values()), converters)
    else:
        columns = table.take(list(indices.values()), axis=1)
    load_other_fields = functools.partial(_parse_other_fields, rows, separator, names)
    return make_fields(indices, columns, None, load_other_fields)


def read_numeric_table(path: Path) -> tuple[list[str], Floats]:
    """Return the header's cells and the (N, C) values; NaN in text columns such as frame names."""
    header, rows, separator = _read_rows(path)
    if not rows:
        raise ValueError("has no row of numbers")
    names = header.lstrip("#/ ").split(separator) if header else []
    columns = range(_count_columns(rows, separator))
    ends = [rows[0].split(separator), rows[-1].split(separator)]
    texts = [i for i in columns if not any(_NUMBER.fullmatch(cells[i].strip()) for cells in ends)]
    converters = dict.fromkeys(texts, _parse_optional_number)
    return names, _parse_rows(rows, separator, columns, converters)


def _read_rows(path: Path) -> tuple[str, list[str], str | None]:
    """Return the header line, the data rows and their separator (None for whitespace)."""
    lines = _read_lines(path)
    if len(lines) == 1 and column_names.has_axis_names(lines[0]):
        return "", [], None
    start, separator = _find_first_row(lines)
    rows = lines[start:]
    if _SUMMARY_ROW.match(rows[-1]):
        rows.pop()
    if path.suffix.lower() == ".pts":
        # Each scan in the file starts with its point count.
        rows = [row for row in rows if not row.strip().isdecimal()]
    if "#" in (text := "".join(rows)) or "/" in text:
        rows = list(itertools.filterfalse(_COMMENT.match, rows))
    if _has_numbered_header(lines[start : start + 9], separator):
        return rows[0], rows[1:], separator
    header = _find_header(lines[:start], lines[start], separator)
    if header.lower().startswith("version"):
        # Livox Viewer lists each device below the header, with its serial number as `Version`.
        rows = list(itertools.dropwhile(_SERIAL_NUMBER.match, rows))
    return header, rows, separator


def _read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_POINTS * _MAX_ROW_LENGTH:
        raise ValueError(f"exceeds the size limit for {MAX_POINTS:,} rows")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if _QUOTED_COMMA.search(text, 0, _MAX_PREAMBLE_LINE_COUNT * _MAX_ROW_LENGTH):
        text = "\n".join(map(";".join, csv.reader(text.splitlines())))
    lines = [line for line in text.replace('"', "").splitlines() if line.lstrip(_BLANK)]
    check_point_count(len(lines) - _MAX_PREAMBLE_LINE_COUNT, "the file")
    return lines


def _find_first_row(lines: list[str]) -> tuple[int, str | None]:
    """Return the index and the separator of the first line with at least three numbers."""
    indices = range(min(len(lines), _MAX_PREAMBLE_LINE_COUNT))
    for index, separator in itertools.product(indices, (";", "\t", "|", None, ",")):
        cells = [cell.strip() for cell in lines[index].split(separator)]
        count = sum(bool(_NUMBER.fullmatch(cell)) and cell[-1] != "," for cell in cells)
        if count >= max(3, sum(map(bool, cells)) / 2) and not _COMMENT.match(lines[index]):
            return index, separator
    raise ValueError("has no row of three numbers in UTF-8 text")


def _find_header(preamble: list[str], first_row: str, separator: str | None) -> str:
    line, width = "".join(preamble[-1:]), len(first_row.split(separator))
    # A data row with an invalid cell must not be skipped as a title.
    is_row = len(line.split(separator)) == width and not _COMMENT.match(line)
    if is_row and _count_decimals(line, separator) >= max(2, width / 2):
        raise ValueError(f"has a non-numeric value in its first row, {line[:60]!r}")
    titles = [line for line in preamble if _LETTER.search(line) and not _UNIT_ROW.fullmatch(line)]
    return "".join(titles[-1:])


def _has_numbered_header(rows: list[str], separator: str | None) -> bool:
    """pandas names columns 0, 1, 2 and so on, after an empty cell if it writes an index."""
    first, *cells = (cell.strip() for cell in rows[0].rstrip(_BLANK).split(separator))
    names = [first, *cells] if first else cells
    is_numbered = names == list(map(str, range(len(names))))
    return is_numbered and (not first or any(_count_decimals(row, separator) for row in rows[1:]))


def _has_value(cells: list[str], columns: list[int]) -> bool:
    return any(cells[column].strip() for column in columns if column < len(cells))


def _count_columns(rows: list[str], separator: str | None) -> int:
    widths = {len(row.rstrip(_BLANK).split(separator)) for row in rows}
    if len(widths) > 1:
        raise ValueError(f"has rows of {min(widths)} and of {max(widths)} values; is it truncated?")
    return max(widths, default=0)


def _count_decimals(line: str, separator: str | None) -> int:
    return sum(bool(_DECIMAL.fullmatch(cell)) for cell in line.split(separator))


def _parse_plain_table(rows: list[str], separator: str | None) -> Floats | None:
    """Return all values if each row has equally many plain numbers, which spares other checks."""
    with suppress(ValueError):
        return np.loadtxt(rows, float, None, separator, ndmin=2, encoding=None)
    return None


def _parse_rows(
    rows: list[str], separator: str | None, columns: Sequence[int], converters: _Converters
) -> Floats:
    if not rows:
        return np.zeros((0, len(columns)))
    if separator != "," and any("," in row for row in rows):
        if any("." in row for row in rows):
            raise ValueError("has both commas and points in its numbers; drop thousands separators")
        rows = [row.replace(",", ".") for row in rows]
    parsers: dict = {column: converters[column] for column in columns if column in converters}
    return np.loadtxt(rows, float, None, separator, parsers, 0, columns, ndmin=2, encoding=None)


def _parse_other_fields(
    rows: list[str], separator: str | None, names: list[str]
) -> dict[str, np.ndarray]:
    """Return the columns that hold numbers."""
    arrays: dict[str, np.ndarray] = {}
    for name, index in select_other_fields(names or "xyz").items():
        with suppress(ValueError):
            values = _parse_rows(rows, separator, [index], {index: _parse_optional_number})[:, 0]
            arrays |= {} if np.isnan(values).all() else {name: values}
    return arrays


def _parse_sample(rows: list[str], separator: str | None, width: int) -> Floats:
    sample = [rows[index] for index in sample_row_indices(len(rows))]
    return _parse_rows(sample, separator, range(width), {3: _parse_optional_number})


def _parse_optional_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _parse_flag(cell: str) -> float:
    return float({"true": 1, "false": 0}.get(cell.strip().lower(), cell))


_CONVERTERS = {"intensity": _parse_optional_number, "generated": _parse_flag}
