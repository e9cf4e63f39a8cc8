"""Deterministic samples of a cloud, and their ranges. A cloud may hold any values."""

import numpy as np

from usip_core.arrays import Floats

SAMPLE_SIZE = 1024
_FRACTIONS = np.random.default_rng(0).random(32 * SAMPLE_SIZE)
_MAX_VALID_RANGE = 1e12


def sample_returns(cloud: Floats, size: int = SAMPLE_SIZE) -> Floats:
    """Return up to `size` valid returns, (M, 3) float64. Only a sparse cloud is read in full."""

    def draw_sample(points: Floats) -> Floats:
        if len(points) <= size:
            return points
        return points.take((_FRACTIONS[:size] * len(points)).astype(int), axis=0)

    sample = select_beyond_range(draw_sample(cloud), 0)
    if len(sample) <= size // 2 and len(cloud) > size:
        sample = draw_sample(select_beyond_range(cloud, 0))
    return sample.astype(float)


def center_on_sensor(cloud: Floats, origin: Floats, unit: float) -> Floats:
    """Return (N, 3) `cloud` in m relative to `origin`, in the input's axes."""
    with np.errstate(invalid="ignore", over="ignore"):
        return (cloud - origin) * unit


def select_beyond_range(points: Floats, min_range: float) -> Floats:
    """Return the (M, 3) finite points whose range exceeds `min_range`."""
    ranges = compute_ranges(points)
    return points.compress((ranges > min_range) & (ranges < _MAX_VALID_RANGE), axis=0)


def compute_ranges(points: Floats) -> Floats:
    """Return the (N,) float64 distances of (N, 3) `points` from the origin."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.sqrt(np.einsum("nc,nc->n", points, points, dtype=float))


def compute_range_percentile(sample: Floats, percentile: int) -> float:
    """Return the range within which `percentile` percent of (N, 3) `sample` lie."""
    return float(np.sort(compute_ranges(sample))[percentile * len(sample) // 100])
