"""Rauch-Tung-Striebel smoothing of a real or complex value that is measured in some scans."""

from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Indices
from usip_core.jit import kernel, subroutine
from usip_core.tracking.kalman_filter import STUDENT_DEGREES

_REWEIGHTING_COUNT = 2
_UNKNOWN_VARIANCE = 1e6  # of the first value
_RATE_VARIANCE = 400.0  # of the first rate


class Timeline(NamedTuple):
    """The N scans from an object's first detection to its last."""

    intervals: Floats  # (N,) s since the previous scan; the first is ignored
    pose_variances: Floats  # (N,) m² of the sensor's motion in those intervals
    detection_rows: Indices  # (D,) ascending; the scan of each detection


class Series(NamedTuple):
    values: np.ndarray  # (N,) real, or x + iy
    rates: np.ndarray  # (N,) per second
    covariances: Floats  # (N, 2, 2) of a value's component and its rate


def smooth_series(
    values: np.ndarray, weights: Floats, timeline: Timeline, drift: float, acceleration: float = 0.0
) -> Series:
    """Return the estimate in every scan, from (D,) `values` with the inverse variances `weights`.

    The value drifts by `drift` per √s, and its rate by `acceleration`; with 0, the rate is zero.
    The weights are adapted to Student's t, so that outliers have little effect.
    """
    rows, count = timeline.detection_rows, len(timeline.intervals)
    dense_values, dense_weights = np.zeros(count, complex), np.zeros(count)
    dense_values[rows], dense_weights[rows] = values - values[0], weights
    dts = np.r_[0, timeline.intervals[1:]]
    model = dts, drift**2 * dts + timeline.pose_variances, float(acceleration) ** 2
    means, covariances = np.zeros((count, 2), complex), np.zeros((count, 2, 2))
    for _ in range(1 + _REWEIGHTING_COUNT):
        _run_rts(dense_values, dense_weights, *model, means, covariances)
        chi_squared = weights * np.abs(dense_values - means[:, 0])[rows] ** 2
        dense_weights[rows] = weights / (1 + chi_squared / STUDENT_DEGREES)
    offsets, rates = means.T if np.iscomplexobj(values) else means.real.T
    return Series(values[0] + offsets, rates, covariances)


@subroutine
def _predict_covariance(
    covariance: Floats, dt: float, variance: float, density: float
) -> tuple[float, float, float]:
    a, b, c = covariance[0, 0], covariance[0, 1], covariance[1, 1]
    a += dt * (2 * b + dt * c) + variance + density * dt**3 / 3
    return a, b + dt * c + density * dt**2 / 2, c + density * dt


@kernel
def _run_rts(
    values: np.ndarray,
    weights: Floats,
    dts: Floats,
    variances: Floats,
    density: float,
    means: np.ndarray,
    covariances: Floats,
) -> None:
    """Fill `means` and `covariances` by a Rauch-Tung-Striebel smoother of a value and its rate.

    A value's weight is its inverse variance. The value drifts by `variances`, and the rate by the
    spectral `density`; if that is 0, the rate is zero.
    """
    value, rate = 0j, 0j
    a, b, c = _UNKNOWN_VARIANCE, 0.0, _RATE_VARIANCE if density else 1e-12
    for i in range(len(values)):
        if i:
            value += dts[i] * rate
            a, b, c = _predict_covariance(covariances[i - 1], dts[i], variances[i], density)
        gain, innovation = weights[i] / (1 + a * weights[i]), values[i] - value
        value, rate = value + a * gain * innovation, rate + b * gain * innovation
        means[i, 0], means[i, 1] = value, rate
        covariances[i, 0, 0], covariances[i, 1, 1] = a - a * a * gain, c - b * b * gain
        covariances[i, 0, 1] = covariances[i, 1, 0] = b - a * b * gain
    for i in range(len(values) - 2, -1, -1):
        dt, current, later = dts[i + 1], covariances[i], covariances[i + 1]
        a, b, c = _predict_covariance(current, dt, variances[i + 1], density)
        residual = means[i + 1, 0] - means[i, 0] - dt * means[i, 1], means[i + 1, 1] - means[i, 1]
        # The gain has the rows (p, q) and (r, s).
        first, second = current[0, 0] + dt * current[0, 1], current[0, 1] + dt * current[1, 1]
        determinant = a * c - b * b
        p, q = (
            (first * c - current[0, 1] * b) / determinant,
            (current[0, 1] * a - first * b) / determinant,
        )
        r, s = (
            (second * c - current[1, 1] * b) / determinant,
            (current[1, 1] * a - second * b) / determinant,
        )
        means[i, 0] += p * residual[0] + q * residual[1]
        means[i, 1] += r * residual[0] + s * residual[1]
        a, b, c = later[0, 0] - a, later[0, 1] - b, later[1, 1] - c
        current[0, 0] += p * p * a + 2 * p * q * b + q * q * c
        current[1, 1] += r * r * a + 2 * r * s * b + s * s * c
        current[0, 1] += p * r * a + (p * s + q * r) * b + q * s * c
        current[1, 0] = current[0, 1]
