"""Registration and localization in simulated scenes where a wrong pose fits well."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from usip_core import Registrar, Registration, build_map
from usip_core.arrays import Floats
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.localization import create_localizer
from usip_core.evaluation.tables import Table
from usip_core.geometry import compute_pose_error
from usip_core.progress import show_progress
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.traps import TRAP_FACTORIES, trap_scans

_FIRST_SEED = 800_000  # disjoint from the seeds on which the verification thresholds were tuned


def score_aliased_scenes(scene_count: int, settings: Mapping[str, Any]) -> Table:
    """Return outcome counts per scene type, for a query against one scan and a map of three."""
    registrar, sensors = Registrar(**settings), list(SENSORS.values())
    table: Table = defaultdict(lambda: {"right": 0, "wrong": 0, "refused": 0})
    for name in show_progress(TRAP_FACTORIES, "aliased scenes"):
        for seed in range(_FIRST_SEED, _FIRST_SEED + scene_count):
            # Positions are in periods of the scene. Every other query is offset by exactly one.
            position = np.random.default_rng(seed).uniform(0.2, 2.2) if seed % 2 else 1.0
            sensor = sensors[seed % len(sensors)]
            *mapped, query = trap_scans(name, seed, sensor, [0.0, 0.5, 1.0, position])
            truth = np.linalg.inv(mapped[0].pose) @ query.pose
            result = registrar(query.points, mapped[0].points)
            table[f"{name}, pairs"][_classify_result(result, truth)] += 1
            keypoint_map = build_map([(scan.points, scan.pose) for scan in mapped], **settings)
            result = create_localizer(keypoint_map, settings)(query.points)
            table[f"{name}, map"][_classify_result(result, query.pose)] += 1
    return dict(table)


def _classify_result(result: Registration, truth: Floats) -> str:
    if not result:
        return "refused"
    error = compute_pose_error(result.transform, truth)
    return "wrong" if np.greater(error, THRESHOLDS.wrong_pose_error).any() else "right"
