"""KITTI's calibration and label files."""

from pathlib import Path

import numpy as np

from usip_core.arrays import Floats


def read_calibration_rows(path: Path) -> dict[str, Floats]:
    """Return the flat values of each `name: values` line."""
    rows = {row[0].rstrip(":"): row[1:] for row in read_token_rows(path)}
    return {name: np.array(row, float) for name, row in rows.items() if name != "calib_time"}


def read_token_rows(path: Path) -> list[list[str]]:
    """Return the whitespace-separated tokens of each nonempty line."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return [line.split() for line in text.splitlines() if line.strip()]
