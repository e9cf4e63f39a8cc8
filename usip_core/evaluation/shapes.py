"""PF-Net's protocol: remove a region of each test shape, and measure both Chamfer terms."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.completion.partial_shapes import VIEWPOINTS, sample_viewpoints, split_by_holes
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.tables import Table
from usip_core.geometry import compute_bounding_sphere, transform_points
from usip_core.progress import show_progress

_MAX_PLOTTED_CATEGORY_COUNT = 40


class CompletionTrial(NamedTuple):
    partial: Floats
    predicted: Floats
    truth: Floats  # the removed points


def compute_partial_frame(partial: Floats, heading: float) -> Floats:
    """Return the 4x4 transform that normalizes `partial` and rotates it `heading` rad about y."""
    center, radius = compute_bounding_sphere(partial.astype(np.float64))
    cos, sin, frame = np.cos(heading), np.sin(heading), np.eye(4)
    frame[:3, :3] = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]]) / radius
    frame[:3, 3] = -frame[:3, :3] @ center[0]
    return frame


def complete_shapes(
    completer: Callable[[Floats], Floats],
    shapes: Floats,
    missing_percent: int,
    random_holes: bool = False,
    protocol: str = "pfnet",
) -> Iterator[CompletionTrial]:
    """Yield a trial per (N, 3) shape, in its frame. Holes are random or cycle through VIEWPOINTS.

    protocol: the input is in ShapeNet's frame ("pfnet"), normalized ("part"), or also "turned".
    """
    rng = np.random.default_rng(len(shapes))
    viewpoints = np.resize(np.array(VIEWPOINTS, np.float32), (len(shapes), 3))
    if random_holes:
        viewpoints = sample_viewpoints(len(shapes), rng)
    missing_count = round(shapes.shape[1] * missing_percent / 100)
    for partial, truth in zip(*split_by_holes(shapes, viewpoints, missing_count), strict=True):
        heading = rng.uniform(0, 2 * np.pi) * (protocol == "turned")
        pose = np.eye(4) if protocol == "pfnet" else compute_partial_frame(partial, heading)
        predicted = completer(transform_points(pose, partial))
        yield CompletionTrial(partial, transform_points(np.linalg.inv(pose), predicted), truth)


def compute_squared_error(points: Floats, reference: Floats) -> float:
    """Return 1000 times the mean squared distance from `points` to the nearest of `reference`."""
    return 1000 * float(np.mean(ops.compute_nearest_distances(points, reference) ** 2))


def measure_trial(trial: CompletionTrial) -> dict[str, float]:
    """Return the squared errors x 1000 in both directions, and the relative point spacing."""
    partial, predicted, truth = trial
    # An input that was classified as complete counts as the prediction, so its error is not zero.
    predicted = predicted if len(predicted) else partial
    shape, completed = np.r_[partial, truth], np.r_[partial, predicted]
    true_spacing = max(_measure_spacing(np.unique(truth, axis=0)), 1e-9)
    return {
        "missing, to truth": compute_squared_error(predicted, truth),
        "missing, from truth": compute_squared_error(truth, predicted),
        "whole, to truth": compute_squared_error(completed, shape),
        "whole, from truth": compute_squared_error(shape, completed),
        "spacing": _measure_spacing(predicted) / true_spacing,
        "taken for whole, %": 100.0 * (not len(trial.predicted)),
    }


def _measure_spacing(points: Floats) -> float:
    neighbors = points[ops.find_k_nearest(points, points, 2)[:, 1]]
    return float(np.linalg.norm(points - neighbors, axis=1).mean())


def score_shapes(trials: Mapping[str, list[CompletionTrial]]) -> Table:
    """Return the means of `measure_trial` per category, and the mean of the categories."""
    groups = show_progress(trials.items(), "measuring")
    return _average_categories({name: list(map(measure_trial, group)) for name, group in groups})


def score_whole_shapes(
    completer: Callable[[Floats], Floats], shapes: Mapping[str, Floats]
) -> Table:
    """Return the percentages of complete shapes that get no points, and a spurious part."""

    def measure_shape(shape: Floats) -> dict[str, float]:
        distances = ops.compute_nearest_distances(completer(shape), shape)
        spurious_count = (distances > THRESHOLDS.spurious_distance).sum()
        has_part = spurious_count > THRESHOLDS.max_spurious_fraction * len(distances)
        return {"taken for whole, %": 100.0 * (not len(distances)), "grown, %": 100.0 * has_part}

    groups = show_progress(shapes.items(), "completing")
    return _average_categories({name: list(map(measure_shape, group)) for name, group in groups})


def _average_categories(rows: Mapping[str, list[dict[str, float]]]) -> Table:
    table = {name: average_rows(group) | {"shapes": len(group)} for name, group in rows.items()}
    total = sum(map(len, rows.values()))
    return table | {"mean of categories": average_rows(list(table.values())) | {"shapes": total}}


def select_median_trials(trials: Mapping[str, list[CompletionTrial]]) -> dict[str, CompletionTrial]:
    """Return the trial with the median error in each of the first 40 categories, for a plot."""

    def compute_error(trial: CompletionTrial) -> float:
        return compute_squared_error(trial.truth, trial.predicted)

    groups = list(trials.items())[:_MAX_PLOTTED_CATEGORY_COUNT]
    return {name: sorted(group, key=compute_error)[len(group) // 2] for name, group in groups}


def average_rows(rows: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each column."""
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
