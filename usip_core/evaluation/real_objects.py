"""Completion of real depth views, against complete scans of the same objects."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.completion.config import THRESHOLDS
from usip_core.errors import InputError
from usip_core.evaluation.shapes import CompletionTrial, average_rows
from usip_core.evaluation.tables import Table
from usip_core.io.formats.clouds import is_cloud_file, read_cloud


def complete_real_objects(
    completer: Callable[[Floats], Floats], directory: Path
) -> dict[str, CompletionTrial]:
    """Return a trial for each cloud in `directory`/partial, whose truth is its namesake in gt/."""
    paths = sorted(filter(is_cloud_file, directory.glob("partial/*")))
    if not paths:
        raise InputError(f"{directory} has no clouds in partial/, with complete scans in gt/")
    trials = {}
    for path in paths:
        partial, truth = read_cloud(path), read_cloud(directory / "gt" / path.name)
        trials[path.stem] = CompletionTrial(partial, completer(partial), truth)
    return trials


def measure_real_object(trial: CompletionTrial) -> dict[str, float]:
    """Return the hidden surface's error as a ratio to the input's, and the precision in percent.

    Lengths are relative to the longest side of the complete scan `trial.truth`.
    """
    partial, generated, truth = trial
    tolerance = THRESHOLDS.surface_tolerance * np.ptp(truth, axis=0).max()
    before = ops.compute_nearest_distances(truth, partial)
    after = np.minimum(before, ops.compute_nearest_distances(truth, generated))
    is_hidden = before > tolerance
    correct_count = (ops.compute_nearest_distances(generated, truth) < tolerance).sum()
    return {
        "hidden error ratio": after[is_hidden].sum() / before[is_hidden].sum()
        if is_hidden.any()
        else 1.0,
        "precision, %": 100 * correct_count / max(len(generated), 1),
        "points": len(generated),
    }


def score_real_objects(trials: dict[str, CompletionTrial]) -> Table:
    """Return the measures of each object, and their mean."""
    table = {name: measure_real_object(trial) for name, trial in trials.items()}
    return table | {"mean": average_rows(list(table.values()))}
