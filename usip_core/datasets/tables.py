"""The tables that describe a dataset: scans to train on, and pairs to evaluate."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.config import THRESHOLDS
from usip_core.errors import InputError

SCAN_INDEX = "kitti_scans.tsv"
PAIR_INDEX = "pairs.tsv"
_TRANSFORM_COLUMNS = [f"t{row}{column}" for row in range(3) for column in range(4)]


class IndexedScan(NamedTuple):
    file: Path
    labels: Path | None


@dataclass(frozen=True)
class ScanPair:
    """A row of a pair table. The string fields are named after its columns."""

    a: Path
    b: Path
    a_from_b: Floats  # (4, 4)
    place: str = ""
    kind: str = ""  # such as indoor, rgbd or outdoor
    split: str = ""

    @property
    def scale(self) -> float:
        """The factor on the evaluation protocols' lengths, which are defined for streets."""
        return 0.2 if self.kind in ("indoor", "rgbd") else 1.0


def read_training_index(directory: Path) -> dict[str, list[IndexedScan]]:
    """Return the `train` rows of `directory`'s scan index by place; there must be some."""
    if not (places := read_index(directory, "train")):
        raise InputError(f"{directory / SCAN_INDEX} has no row whose split is 'train'")
    return places


def read_index(directory: Path, split: str) -> dict[str, list[IndexedScan]]:
    """Return the rows of `split` in `directory`'s scan index, by place."""
    places: dict[str, list[IndexedScan]] = {}
    for row in read_table(directory / SCAN_INDEX, ("file", "split", "place")):
        if row["split"].lower() == split:
            labels = directory / row["labels"] if row.get("labels", "") not in ("", "-") else None
            places.setdefault(row["place"], []).append(IndexedScan(directory / row["file"], labels))
    return dict(sorted(places.items()))


def read_pairs(path: Path) -> list[ScanPair]:
    """Return the rows of a pair table, whose scan paths are relative to the table."""
    pairs = []
    for index, row in enumerate(read_table(path, ("scan_a", "scan_b", *_TRANSFORM_COLUMNS)), 1):
        try:
            pose = np.r_[[float(row[key]) for key in _TRANSFORM_COLUMNS], 0, 0, 0, 1].reshape(4, 4)
        except ValueError as error:
            raise InputError(f"{path}, pair {index}: {error}") from error
        gram, tolerance = pose[:3, :3] @ pose[:3, :3].T, THRESHOLDS.max_rotation_error
        if not (np.isfinite(pose).all() and np.allclose(gram, np.eye(3), atol=tolerance)):
            raise InputError(f"{path}, pair {index}: t00 to t23 are not a rigid transform")
        scans = path.parent / row["scan_a"], path.parent / row["scan_b"]
        scene_type, split = (row.get(key, "").lower() for key in ("kind", "split"))
        place = row.get("place", "") if scene_type else ""
        pairs.append(ScanPair(*scans, pose, place, scene_type, split))
    return pairs


def read_table(path: Path, required_columns: Sequence[str]) -> list[dict[str, str]]:
    """Return the rows below the header by lowercase column name; tab, `,` or `;` separates."""
    return list(read_numbered_rows(path, required_columns).values())


def read_numbered_rows(path: Path, required_columns: Sequence[str]) -> dict[int, dict[str, str]]:
    """Return the rows of `read_table` by their line number in the file, which starts at 1."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for index, line in enumerate(lines):
        for separator in "\t,;":
            header = [key.strip() for key in next(csv.reader([line.lower()], delimiter=separator))]
            if set(header) >= set(required_columns):
                rows = csv.reader(lines[index + 1 :], delimiter=separator)
                lines_below = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
                return {
                    index + 1 + offset: dict(zip(header, cells + [""] * len(header), strict=False))
                    for offset, cells in lines_below
                    if any(cells)
                }
    raise InputError(f"{path} has no UTF-8 header with the columns {', '.join(required_columns)}")
