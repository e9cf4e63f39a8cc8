"""Tracking metrics, as defined in docs/measurements/tracks.md."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from usip_core.arrays import Floats
from usip_core.datasets.boxes import LabeledBoxes
from usip_core.evaluation import average_precision
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.tables import Table
from usip_core.geometry import transform_points
from usip_core.labels import LABELS
from usip_core.tracking.track import Track

_VELOCITY_HALF_WINDOW = 2  # scans, of the central difference for a true velocity


class TrackedScan(NamedTuple):
    tracks: Sequence[Track]
    truth: LabeledBoxes
    seconds: float
    pose: Floats | None  # the true world_from_scan; without it velocities are not scored

    @property
    def detections(self) -> average_precision.BoxDetections:
        # A coasting box has no points, which must not exempt it from evaluation.
        counts = [np.inf if track.coasting else len(track.indices) for track in self.tracks]
        return average_precision.stack_detections(self.tracks, counts)


def score_tracks(scans: Sequence[TrackedScan]) -> dict[str, Table]:
    """Return the CLEAR MOT and velocity metrics per label, and the AP of the tracked boxes."""
    labels = dict.fromkeys([*LABELS, *(track.label for scan in scans for track in scan.tracks)])
    rows = {label: row for label in labels if (row := _score_label(label, scans))}
    tables = average_precision.score_boxes([(scan.detections, scan.truth) for scan in scans], 0.0)
    return {"tracks": rows, "tracked boxes": tables["average precision"]}


def _match_tracks(
    label: str, scan: TrackedScan, previous_ids: dict[str, int]
) -> tuple[list[tuple[Track, int]], int]:
    """Return (track, evaluated ground-truth row) matches, and the false positive count."""
    truth, detections = scan.truth, scan.detections
    ious = average_precision.compute_label_ious(label, detections, truth)
    # By the CLEAR rules, a match of the previous scan persists while its boxes overlap.
    ids = np.array([track.id for track in scan.tracks], int)
    is_persistent = ids[:, None] == [previous_ids.get(key, -1) for key in truth.track_ids]
    gains = np.where(ious >= THRESHOLDS.min_match_iou, ious + 1000 * is_persistent, 0)
    pairs = [pair for pair in zip(*linear_sum_assignment(-gains), strict=True) if gains[pair]]
    is_in_view = truth.view.select_evaluated_boxes(detections.boxes, detections.point_counts)
    is_false = is_in_view & (detections.labels == label)
    is_false[[i for i, _ in pairs]] = False
    is_target = truth.is_evaluated & (truth.labels == label)
    return [(scan.tracks[i], j) for i, j in pairs if is_target[j]], is_false.sum()


def _score_label(label: str, scans: Sequence[TrackedScan]) -> dict[str, float]:
    counts: Counter[str] = Counter()
    ages: Counter[int] = Counter()
    last_ids: dict[str, int] = {}
    was_reversed: dict[str, bool] = {}  # for the objects matched in the previous scan
    errors, parked_speeds, velocities = [], [], _compute_true_velocities(scans)
    for index, scan in enumerate(scans):
        matches, false_count = _match_tracks(label, scan, {k: last_ids[k] for k in was_reversed})
        ages.update(track.id for track in scan.tracks)
        is_reversed = {}
        for track, row_index in matches:
            key = scan.truth.track_ids[row_index]
            is_reversed[key] = np.cos(track.box[6] - scan.truth.boxes[row_index, 6]) < 0
            counts["switches"] += last_ids.get(key, track.id) != track.id
            counts["transitions"] += key in was_reversed
            counts["flips"] += was_reversed.get(key, is_reversed[key]) != is_reversed[key]
            last_ids[key] = track.id
            if ages[track.id] >= THRESHOLDS.min_track_age and (key, index) in velocities:
                assert scan.pose is not None
                velocity = velocities[key, index]
                errors.append(np.hypot(*(scan.pose[:3, :3] @ track.velocity - velocity)[:2]))
                if np.hypot(*velocity[:2]) < THRESHOLDS.max_parked_speed:
                    parked_speeds.append(np.linalg.norm(track.velocity))
        was_reversed = is_reversed
        box_count = (scan.truth.is_evaluated & (scan.truth.labels == label)).sum()
        counts.update(boxes=box_count, missed=box_count - len(is_reversed), false=false_count)
    if not counts["boxes"]:
        return {}
    error_count = counts["missed"] + counts["false"] + counts["switches"]
    row = {"MOTA": float(100 * (1 - error_count / counts["boxes"]))}
    row |= {name: int(counts[name]) for name in ("boxes", "missed", "false", "switches")}
    row["flips %"] = float(100 * counts["flips"] / max(counts["transitions"], 1))
    if errors:
        row |= {"median m/s": float(np.median(errors)), "90th": float(np.quantile(errors, 0.9))}
    return row | ({"parked m/s": float(np.mean(parked_speeds))} if parked_speeds else {})


def _compute_true_velocities(scans: Sequence[TrackedScan]) -> dict[tuple[str, int], Floats]:
    positions = {
        (key, index): (scan.seconds, transform_points(scan.pose, box[:3]))
        for index, scan in enumerate(scans)
        if scan.pose is not None
        for key, box in zip(scan.truth.track_ids, scan.truth.boxes, strict=True)
    }
    velocities = {}
    for key, index in positions:
        first, last = (positions.get((key, index + i * _VELOCITY_HALF_WINDOW)) for i in (-1, 1))
        if first and last:
            velocities[key, index] = (last[1] - first[1]) / (last[0] - first[0])
    return velocities
