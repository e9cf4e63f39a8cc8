"""The table and the curves of a keypoint evaluation."""

from collections.abc import Sequence

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.evaluation.repeatability import PairKeypoints, compute_mean_repeatability

_TIGHT_RADIUS_FACTOR = 0.4


def summarize_repeatability(pairs: Sequence[PairKeypoints]) -> dict[str, float]:
    """Return a row of repeatabilities in percent, and keypoint-to-scan distances in cm."""
    row = {f"k={k}": score for k, score in compute_mean_repeatability(pairs).items()}
    tight = compute_mean_repeatability(pairs, [64], _TIGHT_RADIUS_FACTOR)
    row[f"k=64, {_TIGHT_RADIUS_FACTOR * pairs[0].radius:g} m"] = tight[64]
    distances = 100 * np.concatenate([pair.cloud_distance for pair in pairs])
    if len(distances):
        row["to cloud, cm"] = float(np.median(distances))
        row["p95"] = float(np.percentile(distances, 95))
    return row


def compute_sigma_calibration(pairs: Sequence[PairKeypoints]) -> tuple[Floats, Floats]:
    """Return per decile of sigma its median, and the median distance (m) to the other keypoints."""
    sigma = np.concatenate([pair.cost for pair in pairs])
    error = np.concatenate([ops.compute_nearest_distances(pair.a, pair.b) for pair in pairs])
    bins = [rows for rows in np.array_split(np.argsort(sigma), 10) if len(rows)]
    medians = np.reshape([(np.median(sigma[i]), np.median(error[i])) for i in bins], (-1, 2))
    return medians[:, 0], medians[:, 1]


def compute_repeatability_curve(pairs: Sequence[PairKeypoints]) -> dict[int, float]:
    """Return the repeatability in percent for k = 4, 8, ..., 256."""
    return compute_mean_repeatability(pairs, [2**power for power in range(2, 9)])
