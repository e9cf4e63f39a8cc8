"""Scores the ground removal of `usip/obstacles` against SemanticKITTI's point labels."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.evaluation.tables import Table
from usip_core.io.formats.clouds import read_fields
from usip_core.preprocessing.config import ObstacleOptions, RangeOptions
from usip_core.preprocessing.obstacles import find_obstacles
from usip_core.preprocessing.preprocessed_scan import LARGEST_MODEL_RANGE, PreprocessedScan
from usip_core.preprocessing.sensor_frame import SensorFrame

_GROUND_IDS = (40, 44, 48, 49, 60, 72)  # road, parking, sidewalk, other, lane marking, terrain
_IGNORED_IDS = (0, 1)  # unlabeled, outlier
_RUN_COUNT = 5  # of each scan; the fastest counts


def score_ground(label_paths: Sequence[Path], options: ObstacleOptions) -> Table:
    """Return the ground's precision and recall before thinning, and CPU times, by sequence."""
    unthinned = options.replace_fields({"obstacle_voxel_size": 0.0})
    samples = defaultdict(list)
    for path in label_paths:
        sequence = path.parents[1]
        points = read_fields(sequence / "velodyne" / f"{path.stem}.bin").columns[:, :3].copy()
        if len(class_ids := np.fromfile(path, "<u4") & 0xFFFF) != len(points):
            raise InputError(f"{path} has {len(class_ids)} labels for {len(points)} points")
        timings = np.min([_time_stages(points, options) for _ in range(_RUN_COUNT)], axis=0)
        scan = PreprocessedScan(points, SensorFrame(), RangeOptions())
        in_range = scan.get_level_cloud(default_max_range=LARGEST_MODEL_RANGE).indices.numpy()
        point_count = len(find_obstacles(scan, options).indices)
        is_predicted = np.ones(len(points), bool)
        is_predicted[find_obstacles(scan, unthinned).indices] = False
        rows = in_range[~np.isin(class_ids[in_range], _IGNORED_IDS)]
        is_ground, is_predicted = np.isin(class_ids[rows], _GROUND_IDS), is_predicted[rows]
        counts = (is_ground & is_predicted).sum(), is_predicted.sum(), is_ground.sum()
        for name in (sequence.name, "all"):
            samples[name].append((*counts, point_count, *timings))
    return {name: _summarize_samples(np.array(samples[name])) for name in sorted(samples)}


def _time_stages(points: Floats, options: ObstacleOptions) -> Floats:
    """Return the CPU time in ms of the crop and ground, and of selecting the obstacles' points."""
    scan, times = PreprocessedScan(points, SensorFrame(), RangeOptions()), [time.thread_time()]
    scan.get_level_cloud(default_max_range=LARGEST_MODEL_RANGE)
    times.append(time.thread_time())
    points.take(find_obstacles(scan, options).indices, axis=0)
    return 1000 * np.diff([*times, time.thread_time()])


def _summarize_samples(samples: np.ndarray) -> dict[str, float]:
    matches, predicted, expected = samples[:, :3].sum(axis=0).tolist()
    point_count, ground_time, obstacle_time = np.median(samples[:, 3:], axis=0).tolist()
    return {
        "scans": len(samples),
        "precision, %": 100 * matches / max(predicted, 1),
        "recall, %": 100 * matches / max(expected, 1),
        "published points": round(point_count),
        "shared ground, ms": ground_time,
        "obstacles, ms": obstacle_time,
    }
