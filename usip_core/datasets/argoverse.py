"""A log of the Argoverse 2 sensor dataset: sweeps and their cuboids. Reading it needs pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats
from usip_core.errors import InputError

ANNOTATIONS_FILE = "annotations.feather"
_CALIBRATION_FILE = "calibration/egovehicle_SE3_sensor.feather"


class Sweep(NamedTuple):
    points: Floats  # (N, 3)
    sensor_position: Floats  # (3,) of the upper LiDAR
    boxes: Floats  # (B, 7)
    categories: np.ndarray  # (B,) strings
    track_ids: np.ndarray  # (B,) strings


def read_sweeps(log_directory: Path) -> Iterator[Sweep]:
    """Yield the log's sweeps in stamp order, each in the ego vehicle's frame."""
    xyz = "tx_m", "ty_m", "tz_m"
    names = "timestamp_ns", "category", "track_uuid", "qz", "qw", "length_m", "width_m", "height_m"
    columns = _read_columns(log_directory / ANNOTATIONS_FILE, *names, *xyz)
    stamps, categories, track_ids, qz, qw, *sizes, x, y, z = columns
    boxes = np.column_stack([x, y, z, *sizes, 2 * np.arctan2(qz, qw)])
    sensor_names, *positions = _read_columns(log_directory / _CALIBRATION_FILE, "sensor_name", *xyz)
    sensor_position = np.column_stack(positions)[sensor_names == "up_lidar"][0]
    for path in sorted(log_directory.glob("sensors/lidar/[0-9]*.feather")):
        points = np.column_stack(_read_columns(path, *"xyz")).astype(np.float32)
        mask = stamps == int(path.stem)
        yield Sweep(points, sensor_position, boxes[mask], categories[mask], track_ids[mask])


def _read_columns(path: Path, *names: str) -> list[np.ndarray]:
    from pyarrow import feather

    try:
        table = feather.read_table(path)
        return [table[name].to_numpy() for name in names]
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is not an Argoverse 2 table: {error}") from error
