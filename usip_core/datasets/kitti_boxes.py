"""Boxes of KITTI's object and tracking benchmarks, converted to the LiDAR frame."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.boxes import OTHER, SITTING, CameraView, LabeledBoxes, parse_box_record
from usip_core.datasets.config import THRESHOLDS
from usip_core.errors import InputError
from usip_core.geometry import transform_points
from usip_core.io.recordings.calibration import read_calibration_rows

# Trams, trailers and caravans become `OTHER`: neither missing nor detecting one is an error.
_LABELS = {"person_sitting": SITTING, "person": SITTING, "tram": OTHER, "misc": OTHER}
_AB3DMOT_LABELS = {1: "pedestrian", 2: "car", 3: "cyclist"}


def read_boxes(path: Path, scan_path: Path) -> LabeledBoxes:
    """Return the boxes of a label file; of a tracking file, those of `scan_path`'s frame."""
    try:
        projection, camera_from_lidar = read_calibration(path.parents[1] / "calib" / path.name)
    except (ValueError, LookupError) as error:
        raise InputError(f"the calibration of {path} is not in KITTI's format: {error}") from error
    records, regions, is_evaluated = [], [], []
    for location, track_id, name, values in _iterate_label_rows(path, scan_path):
        truncation, occlusion, _, _, top, _, bottom = values[:7]
        if name == "dontcare":
            regions.append(values[3:7])
            continue
        (box,), label = (
            _to_lidar_boxes(values[None, 7:], camera_from_lidar),
            _LABELS.get(name, name),
        )
        records.append(parse_box_record(location, label, f"{path} {track_id}", box.tolist()))
        is_visible = (
            truncation <= THRESHOLDS.max_truncation and occlusion <= THRESHOLDS.max_occlusion
        )
        is_evaluated.append(is_visible and bottom - top >= THRESHOLDS.min_box_height)
    return LabeledBoxes(
        np.array([record.label for record in records], str),
        np.array([record.track_id for record in records], str),
        np.reshape([record.box for record in records], (-1, 7)),
        np.array(is_evaluated, bool),
        CameraView(projection @ camera_from_lidar, np.reshape(regions, (-1, 4))),
    )


def _iterate_label_rows(path: Path, scan_path: Path) -> Iterator[tuple[str, str, str, Floats]]:
    """Yield each row's location, track id, lowercase type and 14 values."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for line_number, tokens in enumerate(map(str.split, lines), 1):
        location, track_id = f"{path}, line {line_number}", str(line_number)
        try:
            if tokens and tokens[0].isdigit():
                is_in_frame = int(tokens[0]) == _parse_frame_index(scan_path)
                track_id, tokens = tokens[1], tokens[2:] * is_in_frame
            if tokens:
                yield (
                    location,
                    track_id,
                    tokens[0].lower(),
                    np.array(tokens[1:15], float).reshape(14),
                )
        except (ValueError, LookupError) as error:
            message = "expected KITTI's format: a type and 14 numbers"
            raise InputError(f"{location}: {message}") from error


def read_published_detections(
    directory: Path, scan_path: Path
) -> tuple[np.ndarray, Floats, Floats]:
    """Return a tracking scan's (B,) labels, (B, 7) boxes and (B,) scores from AB3DMOT's files."""
    sequence = scan_path.resolve().parent
    path = directory / f"{sequence.name}.txt"
    try:
        rows = _read_detection_rows(path)
        rows = rows[rows[:, 0] == _parse_frame_index(scan_path)]
        labels = np.array([_AB3DMOT_LABELS[class_id] for class_id in rows[:, 1]], str)
        _, camera_from_lidar = read_calibration(sequence.parents[1] / "calib" / path.name)
        return labels, _to_lidar_boxes(rows[:, 7:14], camera_from_lidar), rows[:, 6]
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} is not in AB3DMOT's detection format: {error}") from error


@functools.lru_cache(maxsize=1)
def _read_detection_rows(path: Path) -> Floats:
    return np.loadtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")


def _parse_frame_index(scan_path: Path) -> int:
    return int(re.findall(r"\d+", scan_path.stem)[-1])


def _to_lidar_boxes(rows: Floats, camera_from_lidar: Floats) -> Floats:
    height, width, length, x, y, z, angle = rows.T
    centers = transform_points(np.linalg.inv(camera_from_lidar), np.c_[x, y - height / 2, z])
    return np.c_[centers, length, width, height, -angle - np.pi / 2]


def read_calibration(path: Path) -> tuple[Floats, Floats]:
    """Return camera 2's (3, 4) projection and (4, 4) camera_from_lidar."""
    values = read_calibration_rows(path)
    rectification, extrinsics = np.eye(4), np.eye(4)
    rectification[:3, :3] = values["R0_rect" if "R0_rect" in values else "R_rect"].reshape(3, 3)
    key = "Tr_velo_to_cam" if "Tr_velo_to_cam" in values else "Tr_velo_cam"
    extrinsics[:3] = values[key].reshape(3, 4)
    return values["P2"].reshape(3, 4), rectification @ extrinsics
