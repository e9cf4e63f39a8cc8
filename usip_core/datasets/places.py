"""Scans grouped by place, the unit of data splits and of place recognition."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.tables import SCAN_INDEX, ScanPair, read_index

PlacePoses = dict[Path, Floats]  # each scan's (4, 4) pose in the frame of its place


def find_places(pairs: Sequence[ScanPair]) -> list[PlacePoses]:
    """Return the connected components of the graph whose edges are `pairs`."""
    places: dict[Path, PlacePoses] = {}
    for pair in pairs:
        target, source = (places.setdefault(scan, {scan: np.eye(4)}) for scan in (pair.a, pair.b))
        if target is not source:
            target_from_source = target[pair.a] @ pair.a_from_b @ np.linalg.inv(source[pair.b])
            for scan, pose in source.items():
                target[scan], places[scan] = target_from_source @ pose, target
    return list({id(place): place for place in places.values()}.values())


def group_by_drive(places: Sequence[PlacePoses]) -> list[list[Path]]:
    """Return the scan paths of each directory, since the places of one drive may overlap."""
    drives: dict[Path, list[Path]] = {}
    for place in places:
        drives.setdefault(min(place).parent, []).extend(place)
    return list(drives.values())


def list_training_places(directory: Path) -> list[list[Path]]:
    """Return a scan index's `train` paths by place, if any. No evaluation scan overlaps them."""
    index = read_index(directory, "train") if (directory / SCAN_INDEX).is_file() else {}
    return [[scan.file for scan in place] for place in index.values()]
