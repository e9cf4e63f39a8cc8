"""Headerless binary clouds, and the check that unnamed columns are x y z intensity."""

import os
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats, Indices, is_valid_return
from usip_core.errors import check_point_count
from usip_core.fields import Fields, extract_named_fields
from usip_core.io.config import THRESHOLDS
from usip_core.io.formats.layouts import Layout, make_layout_error, parse_layout

_NCLT_OFFSET = 20_000
_NCLT_SCALE = 0.005  # m
# Rows of another width, read four values at a time, repeat with a multiple of one of these periods.
_ROW_PERIODS = (2, 3, 5, 7)
_BLOCK_SIZE = 16
_BLOCK_COUNT = 48


def read_bin(path: Path, layout: Layout | None) -> Fields:
    """Return the fields by `layout`, which defaults to nuScenes for .pcd.bin and else to KITTI."""
    default_layout = parse_layout("nuscenes" if path.name.lower().endswith(".pcd.bin") else "kitti")
    names, dtype, preset = layout or default_layout
    size = path.stat().st_size
    check_point_count(size // dtype.itemsize, "the file")
    reason = f"is truncated or is not rows of {' '.join(names)[:80]}"
    if size % dtype.itemsize:
        raise make_layout_error(f"{reason}: {size:,} bytes, {dtype.itemsize} per row")
    records = np.fromfile(os.fspath(path), dtype, size // dtype.itemsize)
    if preset == "kitti":
        fields = Fields(records.view("<f4").reshape(-1, 4), ("intensity",))
    else:
        fields = extract_named_fields(names, [records[name] for name in dtype.names or ()])
    if preset == "nclt":
        fields.columns[:, :3] = (fields.columns[:, :3] - _NCLT_OFFSET) * _NCLT_SCALE
    indices = sample_row_indices(len(records))
    if not layout and (conflict := find_layout_conflict(fields.columns[indices], indices)):
        raise make_layout_error(f"{reason}: {conflict}")
    return fields


def sample_row_indices(row_count: int) -> Indices:
    """Return the sorted indices of up to 768 rows, in evenly spaced blocks of consecutive rows."""
    starts = np.arange(_BLOCK_COUNT) * max(row_count // _BLOCK_COUNT, _BLOCK_SIZE)
    indices = (starts[:, None] + np.arange(_BLOCK_SIZE)).ravel()
    return indices[indices < row_count]


def find_layout_conflict(rows: Floats, file_indices: Indices | None = None) -> str:
    """Return why the sampled (N, 4) `rows` are not x y z intensity, or "" if they may be.

    `file_indices` are their indices in a .bin, whose row width is unknown. Without them, `rows`
    come from a table, whose column order is unknown.
    """
    with np.errstate(invalid="ignore"):
        is_valid, magnitudes = is_valid_return(rows[:, :3]), np.abs(rows)
        is_tiny = (magnitudes > 0) & (magnitudes < THRESHOLDS.min_field_magnitude)
        is_huge = np.isfinite(magnitudes) & (magnitudes > THRESHOLDS.max_field_magnitude)
    if (is_tiny | is_huge).sum() > THRESHOLDS.max_invalid_row_fraction * len(rows):
        return "its values are out of range for coordinates"
    rows = rows[is_valid]
    if (rows[:, 3] < 0).sum() > THRESHOLDS.max_invalid_row_fraction * len(rows):
        return "column 4 has negative values"
    if not len(rows):
        return ""
    is_first_intensity, is_last_intensity = _is_intensity(rows[:, 0]), _is_intensity(rows[:, 3])
    if file_indices is None:
        is_ambiguous = is_first_intensity or not is_last_intensity
        return "its values do not single out column 4 as the intensity" if is_ambiguous else ""
    if is_first_intensity and not is_last_intensity:
        return "column 1 has the range of an intensity, an index or a time"
    is_unit = np.abs(np.linalg.norm(rows[:, :3].astype(float), axis=1) - 1) < 0.01
    has_normals = abs(is_unit.mean() - 0.5) < THRESHOLDS.normal_fraction_tolerance
    is_wider = has_normals or _is_periodic(rows, file_indices[is_valid])
    return "its rows have another width" if is_wider else ""


def _is_intensity(values: Floats) -> bool:
    """KITTI's intensities lie in [0, 1], and sensors report nonnegative integers."""
    values = values[np.isfinite(values)]
    return bool((values >= 0).all() and ((values <= 1).all() or (values == values.round()).all()))


def _is_periodic(rows: Floats, indices: Indices) -> bool:
    """Test whether the azimuth depends on the row index modulo a period, by chi-square."""
    # Interleaved lasers make range, height and intensity periodic, but not the azimuth.
    azimuths = np.arctan2(rows[:, 1], rows[:, 0])
    quartiles = np.searchsorted(np.sort(azimuths)[np.arange(1, 4) * len(rows) // 4], azimuths)
    max_chi_square = THRESHOLDS.max_chi_square + THRESHOLDS.max_chi_square_per_row * len(rows)
    for period in _ROW_PERIODS:
        counts = np.bincount(indices % period * 4 + quartiles, minlength=4 * period).reshape(-1, 4)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(rows)
        if ((counts - expected) ** 2 / expected.clip(1)).sum() > max_chi_square:
            return True
    return False
