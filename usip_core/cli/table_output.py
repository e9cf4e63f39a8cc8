"""Results as rows with named fields, for CSV and JSON."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from usip_core.io.atomic import check_output_path, open_atomic_output
from usip_core.io.formats.pointcloud2 import stack_field_columns
from usip_core.io.recordings.result_digest import RESULT_TABLE_COLUMNS
from usip_core.io.recordings.scans import Scan

type Columns = Mapping[str, Iterable[Any]]  # all of one length
type RowWriter = Callable[[str, Scan, Columns], None]

RESULT_MISMATCH = "is from another scan, other options or other weights"
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_INTEGER_COLUMNS = ("object_id", "generated", "label", "ground")


def get_scan_fields(name: str, scan: Scan) -> dict[str, Any]:
    """Return `scan`, `stamp` (ns) and `frame_id`, which start each CSV row and JSON line."""
    return dict(zip(RESULT_TABLE_COLUMNS, (name, scan.stamp, scan.frame_id), strict=True))


def format_csv(name: str, scan: Scan, columns: Columns, has_header: bool) -> str:
    """Return one scan's CSV rows. Only strings are quoted, so that "000001" differs from 1."""
    scan_fields, text = get_scan_fields(name, scan), io.StringIO()
    if has_header:
        text.write(",".join([*scan_fields, *columns]) + "\n")
    rows = ((*scan_fields.values(), *row) for row in zip(*columns.values(), strict=True))
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


@contextmanager
def open_csv_writer(path: Path, overwrite: bool) -> Iterator[RowWriter]:
    """Yield a function that appends one scan's rows to `path`.

    Without `overwrite`, an existing file is compared instead, and a difference raises InputError.
    """
    file: IO[bytes]

    def write_rows(name: str, scan: Scan, columns: Columns) -> None:
        rows = format_csv(name, scan, columns, file.tell() == 0).encode(errors="backslashreplace")
        if file.writable():
            file.write(rows)
        elif file.read(len(rows)) != rows:
            check_output_path(path, detail=RESULT_MISMATCH)

    if overwrite or not path.is_file():
        with open_atomic_output(path, overwrite) as temporary, temporary.open("wb") as file:
            yield write_rows
        return
    with path.open("rb") as file:
        yield write_rows
        if file.read(1):
            check_output_path(path, detail=RESULT_MISMATCH)


def split_point_columns(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return (N,) columns by field name from `xyz` (N, 3) and the other per-point arrays."""
    names, values = stack_field_columns(arrays)
    return {
        name: column.astype(int) if name in _INTEGER_COLUMNS else column
        for name, column in zip(names, values.T, strict=True)
    }


def list_rows(columns: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return a JSON-serializable dictionary for each row of the (N,) `columns`."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _escape_formula(value: Any) -> Any:
    """A spreadsheet evaluates a string that looks like a formula, even if it is quoted."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
