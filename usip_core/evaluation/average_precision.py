"""KITTI's 3D average precision, by the protocol in docs/measurements/objects.md."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Mask
from usip_core.datasets.boxes import KNOWN_LABELS, OTHER, SITTING, VAN, LabeledBoxes
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.iou import compute_3d_iou, compute_bev_iou
from usip_core.evaluation.tables import Table
from usip_core.labels import LABELS, VEHICLE_LABELS
from usip_core.objects.table import LabeledBox

_RECALL_POSITION_COUNT = 40
_RANGE_BINS = (0, 30, 50, 70)  # m
# A match with one of these ground-truth labels is neither a true nor a false positive.
_IGNORED_LABELS = {"car": (VAN, OTHER), "truck": (VAN, OTHER), "pedestrian": (SITTING, OTHER)}


class BoxDetections(NamedTuple):
    """The D detections of one scan."""

    labels: np.ndarray
    boxes: Floats
    scores: Floats
    point_counts: Floats | float = np.inf  # inf if unknown


type _Samples = Sequence[tuple[BoxDetections, LabeledBoxes]]


def stack_detections(items: Sequence[LabeledBox], point_counts: Sequence[float]) -> BoxDetections:
    """Return the labels, (D, 7) boxes and scores of objects or tracks as arrays."""
    labels, scores = np.array([i.label for i in items], str), np.array([i.score for i in items])
    boxes = np.reshape([item.box for item in items], (-1, 7))
    return BoxDetections(labels, boxes, scores, np.array(point_counts))


def score_boxes(samples: _Samples, min_score: float) -> dict[str, Table]:
    """Return tables in percent: AP over all detections, and the other metrics from `min_score`."""
    rows: Table = {}
    names = {str(name) for _, truth in samples for name in truth.labels}
    for label in [*LABELS, *sorted(names - KNOWN_LABELS)]:
        complete = [sample for sample in samples if sample[1].is_complete(label)]
        ious = [compute_label_ious(label, *sample) for sample in complete]
        for near, far in [(0, np.inf), *itertools.pairwise(_RANGE_BINS)]:
            row = {}
            for min_iou in (0.7, 0.5) if label in VEHICLE_LABELS else (0.5, 0.25):
                scores, is_true, count = _match_boxes(label, complete, ious, min_iou, (near, far))
                row[f"AP {min_iou}"] = compute_average_precision(scores, is_true, count)
            if count:
                is_true = is_true[scores >= min_score]
                row |= {"recall": 100 * is_true.sum() / count, "boxes": count}
                row |= {"precision": 100 * is_true.mean()} if len(is_true) else {}
                rows[label if far == np.inf else f"{label}, {near} to {far} m"] = row
    return {"average precision": rows, "vehicles found": _score_vehicle_recall(samples, min_score)}


def compute_average_precision(scores: Floats, is_true: Mask, truth_count: int) -> float:
    """Return the interpolated AP in percent, given which detections are true positives."""
    true_counts = is_true[np.argsort(-scores, kind="stable")].cumsum()
    precision = true_counts / np.arange(1, len(true_counts) + 1)
    envelope = np.r_[np.maximum.accumulate(precision[::-1])[::-1], 0]
    targets = np.arange(1, _RECALL_POSITION_COUNT + 1) * truth_count
    indices = np.searchsorted(true_counts * _RECALL_POSITION_COUNT, targets)
    return float(100 * envelope[indices].mean())


def compute_label_ious(label: str, detections: BoxDetections, truth: LabeledBoxes) -> Floats:
    """Return the (detections, ground-truth boxes) 3D IoUs, 0 where `label` rules out a match."""
    ious = np.zeros((len(detections.boxes), len(truth.boxes)))
    can_match = np.isin(truth.labels, (label, *_IGNORED_LABELS.get(label, (OTHER,))))
    for i, j in np.argwhere(np.outer(detections.labels == label, can_match)):
        ious[i, j] = compute_3d_iou(detections.boxes[i], truth.boxes[j])
    return ious


def _is_in_range(boxes: Floats, limits: tuple[float, float]) -> Mask:
    return np.digitize(np.hypot(boxes[:, 0], boxes[:, 1]), limits) == 1


def _match_boxes(
    label: str, samples: _Samples, ious: list[Floats], min_iou: float, limits: tuple[float, float]
) -> tuple[Floats, Mask, int]:
    """Return the evaluated detections' scores, their true positive mask, and the truth count."""
    scores, is_true, truth_count = [], [], 0
    for (detections, truth), iou in zip(samples, ious, strict=True):
        is_target = truth.is_evaluated & (truth.labels == label) & _is_in_range(truth.boxes, limits)
        is_candidate = _is_in_range(detections.boxes, limits) & (detections.labels == label)
        is_in_view = truth.view.select_evaluated_boxes(detections.boxes, detections.point_counts)
        is_free, truth_count = np.ones(len(is_target), bool), truth_count + int(is_target.sum())
        for i in np.argsort(-detections.scores, kind="stable"):
            matches = np.flatnonzero(is_free & (iou[i] >= min_iou))
            if len(matches):
                best = matches[iou[i, matches].argmax()]
                is_free[best] = False
            if is_target[best] if len(matches) else is_candidate[i] and is_in_view[i]:
                scores.append(detections.scores[i])
                is_true.append(len(matches) > 0)
    return np.array(scores), np.array(is_true, bool), truth_count


def _score_vehicle_recall(samples: _Samples, min_score: float) -> Table:
    """Every labeled vehicle counts, however occluded, and any vehicle label matches."""
    outcomes, min_iou = [], THRESHOLDS.min_match_iou
    for (labels, boxes, scores, _), truth in samples:
        boxes = boxes[np.isin(labels, VEHICLE_LABELS) & (scores >= min_score)]
        rows = np.isin(truth.labels, (*VEHICLE_LABELS, VAN))
        for target, is_evaluated in zip(truth.boxes[rows], truth.is_evaluated[rows], strict=True):
            hits = [box for box in boxes if compute_bev_iou(box, target) >= min_iou]
            is_reversed = np.cos(hits[0][6] - target[6]) < 0 if hits and is_evaluated else np.nan
            outcomes.append((np.hypot(*target[:2]), bool(hits), is_reversed))
    ranges, is_detected, reversals = np.reshape(outcomes, (-1, 3)).T
    table = {}
    for near, far in [(0, _RANGE_BINS[-1]), *itertools.pairwise(_RANGE_BINS)]:
        if (rows := (ranges >= near) & (ranges < far)).any():
            row = {"found %": 100 * is_detected[rows].mean(), "boxes": rows.sum()}
            if np.isfinite(reversals[rows]).any():
                row["reversed %"] = 100 * np.nanmean(reversals[rows])
            table[f"{near} to {far} m"] = row
    return table
