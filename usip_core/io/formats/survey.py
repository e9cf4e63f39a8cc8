"""E57 and PTX files of terrestrial scanners, which hold several scans with their poses."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats, is_valid_return
from usip_core.errors import check_point_count, format_error
from usip_core.fields import Fields
from usip_core.io.formats.records import parse_count
from usip_core.io.paths import require_utf8_path

_E57_FIELDS = ("cartesianX", "cartesianY", "cartesianZ", "intensity")
# Values per line: the grid size, the scanner's position and axes, then its pose matrix.
_PTX_HEADER = (1, 1, 3, 3, 3, 3, 4, 4, 4, 4)


def read_e57(path: Path) -> Fields:
    """Return all scans as one cloud in the file's world frame."""
    import pye57

    try:
        with pye57.E57(require_utf8_path(path)) as file:
            counts = [file.get_header(index).point_count for index in range(file.scan_count)]
            check_point_count(sum(counts), "the file")
            scans = []
            for index in np.flatnonzero(counts).tolist():
                scan = file.read_scan(index, intensity=True, ignore_missing_fields=True)
                scans.append(np.column_stack([scan[name] for name in _E57_FIELDS if name in scan]))
    except pye57.libe57.E57Exception as error:
        cause = format_error(str(error).strip().partition("\n")[0])
        raise ValueError(f"is truncated or damaged ({cause})") from error
    return _merge_scans(scans)


def read_ptx(path: Path) -> Fields:
    """Return all scans as one cloud in the file's world frame."""
    scans, total_count = [], 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (line.replace(",", ".") for line in file if line.strip())
        while header := [line.split() for line in itertools.islice(lines, len(_PTX_HEADER))]:
            if tuple(map(len, header)) != _PTX_HEADER:
                raise ValueError("is truncated or damaged: a scan lacks its ten-line header")
            count = parse_count(*header[0]) * parse_count(*header[1])
            check_point_count(total_count := total_count + count, "the file")
            if count:
                scans.append(_read_ptx_scan(lines, count, np.array(header[6:], float).T))
    return _merge_scans(scans)


def _read_ptx_scan(lines: Iterator[str], count: int, pose: Floats) -> Floats:
    if len(rows := list(itertools.islice(lines, count))) < count:
        raise ValueError(f"is truncated: a scan has {len(rows):,} of {count:,} points")
    if not np.allclose(pose[3], (0, 0, 0, 1)):
        raise ValueError("is damaged: the last column of a scan's pose is not 0 0 0 1")
    columns = range(4 if len(rows[0].split()) > 3 else 3)
    scan = np.loadtxt(rows, comments=None, usecols=columns, ndmin=2)
    # The pose would move an invalid return from (0, 0, 0) to the scanner's position.
    is_valid = is_valid_return(scan[:, :3])
    with np.errstate(all="ignore"):
        scan[is_valid, :3] = scan[is_valid, :3] @ pose[:3, :3].T + pose[:3, 3]
    return scan


def _merge_scans(scans: list[Floats]) -> Fields:
    if not scans:
        raise ValueError("holds no scan")
    # The intensity is retained only if every scan has one.
    width = min(scan.shape[1] for scan in scans)
    return Fields(np.concatenate([scan[:, :width] for scan in scans]), ("intensity",)[: width - 3])
