"""Discovery of the scans in a directory together with their labeled boxes."""

import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.datasets.box_tables import BOX_TABLE, read_box_table
from usip_core.datasets.boxes import TRAINING_LABELS, BoxRecord, LabeledBoxes, SectorView
from usip_core.datasets.config import THRESHOLDS, LabelSettings
from usip_core.datasets.kitti_boxes import read_boxes
from usip_core.datasets.sustech_boxes import is_sustech_scene, read_sustech_scene
from usip_core.datasets.tables import SCAN_INDEX, read_index, read_table, read_training_index
from usip_core.errors import warn_once
from usip_core.io.formats.clouds import read_cloud
from usip_core.io.recordings.directories import find_cloud_files

_SETTINGS_FILE = "labels.yaml"
_CAMERA_FIELD_OF_VIEW = 76.0  # degrees


class LabeledScan(NamedTuple):
    file: Path
    read_boxes: Callable[[], LabeledBoxes] | None


def find_labeled_scans(directory: Path, split: str) -> dict[str, list[LabeledScan]]:
    """Return scans by place; empty if `directory` has none of the layouts in docs/training.md.

    `split` selects the rows of a scan index.
    """
    if (directory / SCAN_INDEX).is_file():
        index = read_training_index(directory) if split == "train" else read_index(directory, split)
        return {place: [_attach_labels(*scan) for scan in scans] for place, scans in index.items()}
    if (directory / BOX_TABLE).is_file():
        return {directory.name: _attach_records(directory, read_box_table(directory / BOX_TABLE))}
    if is_sustech_scene(directory):
        scans = _attach_records(directory, read_sustech_scene(directory))
        return {directory.name: scans} if scans else {}
    sequence = directory.resolve()
    if (path := sequence.parent.parent / "label_02" / f"{sequence.name}.txt").is_file():
        files = find_cloud_files(directory)
        return {directory.name: [_attach_labels(file, path) for file in files]}
    return _find_kitti_object_scans(directory)


def _attach_labels(file: Path, label_path: Path | None) -> LabeledScan:
    if label_path is None or label_path.suffix != ".txt":
        return LabeledScan(file, None)
    return LabeledScan(file, functools.partial(read_boxes, label_path, file))


def _find_kitti_object_scans(directory: Path) -> dict[str, list[LabeledScan]]:
    table = directory / "places.tsv"
    rows = read_table(table, ("frame", "place")) if table.is_file() else []
    place_by_frame, places = {row["frame"]: row["place"] for row in rows}, defaultdict(list)
    root = directory if (directory / "label_2").is_dir() else directory / "training"
    for path in sorted(root.glob("label_2/[!.]*.txt")):
        file = path.parents[1] / "velodyne" / f"{path.stem}.bin"
        places[place_by_frame.get(path.stem, path.stem)].append(_attach_labels(file, path))
    return dict(sorted(places.items()))


def _attach_records(directory: Path, records: dict[Path, list[BoxRecord]]) -> list[LabeledScan]:
    settings = _read_settings(directory, [record for rows in records.values() for record in rows])
    return [
        LabeledScan(file, functools.partial(_stack_records, file, rows, settings))
        for file, rows in records.items()
    ]


def _read_settings(directory: Path, records: list[BoxRecord]) -> LabelSettings:
    """Return the directory's settings, with a default for each that it does not state."""
    path, settings = directory / _SETTINGS_FILE, LabelSettings()
    settings = settings.replace_from_yaml(path) if path.is_file() else settings
    if not settings.complete_labels:
        labels = {TRAINING_LABELS.get(record.label, record.label) for record in records}
        settings = settings.replace_fields({"complete_labels": sorted(labels)})
    if settings.field_of_view:
        return settings
    # Tables from before `labels.yaml` rely on a camera's view being recognized.
    azimuths = np.degrees([abs(np.arctan2(record.box[1], record.box[0])) for record in records])
    forward_count = (azimuths < THRESHOLDS.max_camera_azimuth).sum()
    degrees = _CAMERA_FIELD_OF_VIEW
    if forward_count <= THRESHOLDS.min_camera_fraction * len(records):
        degrees = 360.0
    warn_once(
        f"the labeled field of view of {directory} is not stated, so {degrees:g} degrees are "
        f"assumed; write `field_of_view: DEGREES` to {path}"
    )
    return settings.replace_fields({"field_of_view": degrees})


def _stack_records(file: Path, records: list[BoxRecord], settings: LabelSettings) -> LabeledBoxes:
    boxes = np.reshape([record.box for record in records], (-1, 7))
    point_counts = np.array([record.point_count for record in records])
    if np.isnan(point_counts).any():
        _, point_counts = ops.assign_points_to_boxes(read_cloud(file), boxes, 0.0)
    half_angle, heading = np.radians([settings.field_of_view / 2, settings.heading]).tolist()
    view = SectorView(half_angle, heading, settings.max_range, settings.min_points)
    return LabeledBoxes(
        np.array([record.label for record in records], str),
        np.array([record.track_id for record in records], str),
        boxes,
        view.select_evaluated_boxes(boxes, point_counts),
        view,
        settings.complete_labels,
        settings.loose_boxes,
    )
