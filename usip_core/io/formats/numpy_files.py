"""NumPy's .npy and .npz files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from usip_core.errors import MAX_POINTS
from usip_core.fields import (
    Fields,
    extract_named_fields,
    extract_record_fields,
    reshape_to_point_rows,
)
from usip_core.io.formats.column_names import check_unnamed_columns, get_layout_names
from usip_core.io.formats.layouts import Layout
from usip_core.io.formats.raw_clouds import sample_row_indices

_MAX_ARRAY_SIZE = MAX_POINTS * 128  # bytes


def read_npy(path: Path, layout: Layout | None) -> Fields:
    """Return the fields of a structured array, or the columns of a plain one by `layout`."""
    return _extract_fields(np.lib.format.open_memmap(path, mode="r"), layout)


def read_npz(path: Path, layout: Layout | None) -> Fields:
    """Return the fields of the array `xyz`, `dxyz` or `points`, or else of the only array."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:

        def load_array(name: str) -> np.ndarray:
            if archive.zip and archive.zip.getinfo(f"{name}.npy").file_size > _MAX_ARRAY_SIZE:
                raise ValueError(f"exceeds the size limit for {MAX_POINTS:,} points")
            return archive[name]

        names: list[str] = [name for name in ("xyz", "dxyz", "points") if name in archive.files]
        if not names and len(names := archive.files) != 1:
            raise ValueError(f"has arrays {archive.files}, needs 'xyz'")
        array = load_array(names[0])
        if names[0] == "dxyz":
            array = np.cumsum(array, axis=1).T.astype(np.float32) / 100
        is_xyz = names[0] in ("xyz", "dxyz") and array.shape[-1:] == (3,)
        fields = _extract_fields(array, None if is_xyz else layout)
        # An (M, 3) array named `generated` holds other points and is not a mask.
        if "generated" not in archive.files or (mask := load_array("generated")).shape[1:] == (3,):
            return fields
    columns = [*fields.columns.T[:3], mask.ravel(), *fields.columns.T[3:]]
    return extract_named_fields([*"xyz", "generated", *fields.extra_names], columns)


def write_npz(file: BinaryIO, arrays: Mapping[str, np.ndarray], comment: str) -> None:
    """Write all `arrays`, with `comment` as the archive's comment."""
    np.savez(file, **arrays)  # type: ignore[arg-type]
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = comment.encode()


def _extract_fields(array: np.ndarray, layout: Layout | None) -> Fields:
    if array.dtype.names:
        return extract_record_fields(array)
    rows = reshape_to_point_rows(array)
    if layout:
        return extract_named_fields(get_layout_names(layout, rows.shape[1], []), list(rows.T))
    check_unnamed_columns(rows.shape[1], rows[sample_row_indices(len(rows))].astype(float))
    return extract_named_fields([*"xyz", "intensity"][: rows.shape[1]], list(rows.T))
