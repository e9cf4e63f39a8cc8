"""The most likely boxes of one object in every scan, given all its detections."""

import numpy as np

from usip_core.arrays import Floats
from usip_core.tracking import kalman_filter
from usip_core.tracking.config import SMOOTHING, THRESHOLDS
from usip_core.tracking.measurements import Measurements, get_model_indices
from usip_core.tracking.series_smoothing import Series, Timeline, smooth_series

# Drifts per √s. Those of a parked object are the odometry's.
_PARKED_DRIFT = 0.06  # m
_Z_DRIFTS = 0.05, 0.3  # m; parked and moving
_YAW_DRIFTS = 0.01, 0.2  # rad; likewise
_SCORE_DRIFT = 0.5
_Z_WEIGHT_RATIO = 9.0  # a box's z has a third of the error of its x and y
_BEST_SCORE_COUNT = 5
_LOCAL_SCORE_FRACTION = 0.3
_INTERPOLATED_SCORE_FACTOR = 0.9


def smooth_trajectory(measurements: Measurements, timeline: Timeline) -> np.ndarray:
    """Return (N,) rows of STATE_DTYPE with one label and one size, and no id."""
    boxes, labels, scores, sigmas, _ = measurements
    label = np.bincount(labels, scores / sigmas + 1e-9).argmax()
    # Poor views share their errors, so they weigh less than their variances imply.
    weights = np.median(sigmas) / sigmas**3
    size = np.average(boxes[:, 3:6], axis=0, weights=weights)
    model = int(get_model_indices(np.array(label)))
    path, is_parked = _smooth_path(measurements, weights, timeline, size, model)

    states = np.zeros(len(timeline.intervals), kalman_filter.STATE_DTYPE)
    states["label"], states["score"] = label, _smooth_scores(scores, timeline)
    states["motion"] = np.column_stack([path.values, path.rates]).view(float)
    states["covariance"] = np.kron(path.covariances, np.eye(2))
    noise = THRESHOLDS.stop_speed_sigmas * np.sqrt(path.covariances[:, 1, 1])
    states["is_moving"] = np.abs(path.rates) > noise.clip(THRESHOLDS.min_speeds[model] / 2)
    # The bottom is on the ground, whatever the error of the height.
    z = boxes[:, 2] + (size[2] - boxes[:, 5]) / 2
    z = smooth_series(z, _Z_WEIGHT_RATIO * weights, timeline, _Z_DRIFTS[not is_parked]).values
    yaws = _smooth_yaws(measurements, weights, timeline, states, _YAW_DRIFTS[not is_parked])
    states["box"] = np.c_[states["motion"][:, :2], z, np.tile(size, (len(z), 1)), yaws]
    return states


def _smooth_path(
    measurements: Measurements, weights: Floats, timeline: Timeline, size: Floats, model: int
) -> tuple[Series, bool]:
    """Return the positions as x + iy, and whether a single one explains the detections."""
    positions, sigmas = measurements.compute_centers(size) @ (1, 1j), measurements.sigmas
    path = smooth_series(positions, weights, timeline, 0, kalman_filter.ACCELERATION_SIGMAS[model])
    anchor = smooth_series(positions, weights, timeline, _PARKED_DRIFT)
    distances = np.abs(path.values - anchor.values)[timeline.detection_rows]
    tolerances = SMOOTHING.parked_length_fraction * size[0] + SMOOTHING.parked_sigmas * sigmas
    is_parked = bool(np.average(distances / tolerances, weights=1 / sigmas) < 1)
    is_parked |= len(positions) < SMOOTHING.min_moving_detection_count
    return anchor if is_parked else path, is_parked


def _smooth_scores(scores: Floats, timeline: Timeline) -> Floats:
    """A box is mostly as good as the object's best views, and partly as those near its scan."""
    best = np.sort(scores)[-_BEST_SCORE_COUNT:].mean()
    timeline = timeline._replace(pose_variances=np.zeros(len(timeline.intervals)))
    local = smooth_series(scores, np.ones(len(scores)), timeline, _SCORE_DRIFT).values
    factors = np.full(len(local), _INTERPOLATED_SCORE_FACTOR)
    factors[timeline.detection_rows] = 1
    return factors * (best + _LOCAL_SCORE_FRACTION * (local - best))


def _smooth_yaws(
    measurements: Measurements,
    weights: Floats,
    timeline: Timeline,
    states: np.ndarray,
    drift: float,
) -> Floats:
    """A box's axis is smoothed as a vector at twice its angle, so that a reversed box agrees."""
    yaws = measurements.boxes[:, 6]
    vectors = smooth_series(np.exp(2j * yaws), weights, timeline, 2 * drift).values
    axes = np.unwrap(np.angle(vectors)) / 2
    velocities = states["motion"][:, 2:] @ (1, 1j) * states["is_moving"]
    is_fast = np.abs(velocities) > THRESHOLDS.min_heading_speed
    box_weights = kalman_filter.compute_heading_weights(measurements.sigmas)
    votes = np.cos(yaws - axes[timeline.detection_rows]) @ box_weights
    votes += 2 * np.cos(np.angle(velocities) - axes) @ is_fast
    is_walking = (states["label"] == kalman_filter.PEDESTRIAN) & states["is_moving"]
    yaws = np.where(is_walking, np.angle(velocities), axes + np.pi * (votes < 0))
    return (yaws + np.pi) % (2 * np.pi) - np.pi
