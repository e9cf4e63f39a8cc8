"""The state of all tracks as one structured array, with its prediction and correction steps.

Everything is in a level world frame that is fixed to the ground, in meters and seconds.
"""

import numpy as np

from usip_core.arrays import Floats, Mask
from usip_core.labels import LABELS
from usip_core.tracking.config import THRESHOLDS
from usip_core.tracking.measurements import (
    PERSON,
    VEHICLE,
    Measurements,
    get_model_indices,
    make_rotations,
)

STATE_DTYPE = np.dtype(
    [
        ("id", int),
        ("label", int),
        ("motion", float, 4),  # x, y, vx, vy of a constant-velocity Kalman filter
        ("covariance", float, (4, 4)),
        ("box", float, 7),
        ("anchor", float, 2),  # x and y, if the object is stationary
        ("last_position", float, 2),  # as measured
        ("position", float, 2),  # of a stationary box: like `anchor`, with a shorter memory
        ("weights", float, 5),  # of the running means: anchor, z, size, axis and position
        ("heading_evidence", float),  # for the box's heading, against the opposite one
        ("motion_evidence", float),  # log likelihood ratio of `motion` against `anchor`
        ("is_moving", bool),
        ("label_votes", float, len(LABELS)),
        ("score", float),
        ("evidence", float),  # that the object exists
        ("hit_count", int),
        ("observed_time", float),
        ("coast_time", float),
        ("was_coasting", bool),  # in the previous scan
    ]
)
# The next two have a row for each model.
ACCELERATION_SIGMAS = np.array([1.6, 1.2, 1.6])  # m/s²
_INITIAL_SPEED_SIGMAS = np.array([[12.0, 3.0], [3.0, 3.0], [5.0, 5.0]])  # m/s along and across
# Decay time constants of `weights` in seconds, for a stationary and for a moving track.
# Consecutive boxes share their errors, so a long mean would keep those of the distant views.
_TIME_CONSTANTS = np.array([[4.0, 0.4, 2.0, 1.0, 0.5], [0.5, 0.15, 30.0, 0.15, 0.15]])
_MAX_HEADING_EVIDENCE = 6.0
_MOTION_EVIDENCE_LIMITS = -1.0, 4.0
_MIN_MOTION_STEP = -3.0
_MIN_SCORE_GAIN = 0.5  # of the score's running mean
_FULL_VOTE_SIGMA = 0.12  # m; a less certain box has a smaller vote on the heading
STUDENT_DEGREES = 4.0  # of freedom, for the errors of a box
PEDESTRIAN = LABELS.index("pedestrian")


def initialize_states(measurements: Measurements) -> np.ndarray:
    """Return one new row of STATE_DTYPE per measurement, with zero velocity and no id."""
    boxes, labels, scores, sigmas, _ = measurements
    states = np.zeros(len(boxes), STATE_DTYPE)
    states["box"], states["score"], states["label"] = boxes, scores, labels
    states["motion"][:, :2] = states["anchor"] = boxes[:, :2]
    states["position"] = states["last_position"] = boxes[:, :2]
    _vote_on_labels(states, measurements)
    states["weights"], states["hit_count"] = sigmas[:, None] ** -2.0, 1
    states["heading_evidence"] = compute_heading_weights(sigmas)
    axes = make_rotations(boxes[:, 6]) * _INITIAL_SPEED_SIGMAS[get_model_indices(labels)][:, None]
    states["covariance"][:, :2, :2] = measurements.compute_covariances()
    states["covariance"][:, 2:, 2:] = axes @ axes.transpose(0, 2, 1)
    return states


def predict_states(states: np.ndarray, dt: float, pose_sigma: float) -> None:
    """Advance `states` in place by `dt` seconds, in which the pose erred by `pose_sigma` m."""
    transition, is_moving = np.eye(4) + dt * np.eye(4, k=2), states["is_moving"]
    noise = np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], np.eye(2))
    # A stationary track's velocity is noise, which would make it drift while it is occluded.
    is_settled = states["hit_count"] >= THRESHOLDS.min_settled_hit_count
    states["motion"][~is_moving & (states["coast_time"] > 0) & is_settled, 2:] = 0
    states["motion"] = states["motion"] @ transition.T
    states["covariance"] = transition @ states["covariance"] @ transition.T
    sigmas = ACCELERATION_SIGMAS[get_model_indices(states["label"]), None, None]
    states["covariance"] += sigmas**2 * noise + np.diag([pose_sigma**2] * 2 + [0, 0])
    states["box"][is_moving, :2] = states["motion"][is_moving, :2]
    states["weights"] *= np.exp(-dt / _TIME_CONSTANTS[is_moving.astype(int)])
    states["weights"] /= 1 + states["weights"] * pose_sigma**2 * (1, 1, 0, 1, 1)
    states["was_coasting"] = states["coast_time"] > 0
    states["coast_time"] += dt


def correct_states(states: np.ndarray, measurements: Measurements) -> None:
    """Correct each row of `states` in place with its measurement."""
    (measured, _, scores, sigmas, _), box = measurements, states["box"]
    yaw_residual = wrap_axis_angle(measured[:, 6] - box[:, 6])
    # A perpendicular box carries no information on the size, and little on the axis.
    reliability = np.where(np.abs(yaw_residual) < THRESHOLDS.max_yaw_residual, 1, 0.1)
    anchor_variances = 1 / states["weights"][:, 0].clip(1e-6)
    weight = reliability / sigmas**2
    states["weights"] += weight[:, None]
    gains = weight[:, None] / states["weights"]
    box[:, 3:6] += gains[:, 2:3] * (measured[:, 3:6] - box[:, 3:6])
    box[:, 2] += gains[:, 1] * (measured[:, 2] - box[:, 2])
    heading_votes = np.cos(measured[:, 6] - box[:, 6]) * compute_heading_weights(sigmas)
    box[:, 6] += gains[:, 3] * yaw_residual

    position = measurements.compute_centers(box[:, 3:6])
    noise = measurements.compute_covariances() / reliability[:, None, None]
    _correct_motion(states, position, noise, anchor_variances * weight, scores)
    _vote_on_labels(states, measurements)
    score_gains = np.maximum(_MIN_SCORE_GAIN, 1 / (states["hit_count"] + 1))
    states["score"] += score_gains * (scores - states["score"])
    states["observed_time"] += states["coast_time"]
    states["hit_count"], states["coast_time"] = states["hit_count"] + 1, 0
    was_moving = states["is_moving"].copy()
    states["is_moving"] = is_moving = _classify_motion(states)
    states["anchor"] += gains[:, :1] * (position - states["anchor"])
    states["position"] += gains[:, 4:] * (position - states["position"])
    has_stopped = was_moving & ~is_moving
    states["anchor"][has_stopped] = states["motion"][has_stopped, :2]
    # Until a motion is confirmed, the box follows the more likely of the two positions.
    is_following = states["motion_evidence"] > THRESHOLDS.min_following_evidence
    is_following &= states["hit_count"] <= THRESHOLDS.min_settled_hit_count
    is_following |= is_moving
    box[:, :2] = np.where(is_following[:, None], states["motion"][:, :2], states["position"])
    _update_headings(states, heading_votes)


def wrap_axis_angle(angles: Floats) -> Floats:
    """Return `angles` modulo 180°, from -pi / 2 to pi / 2."""
    return (angles + np.pi / 2) % np.pi - np.pi / 2


def compute_heading_weights(sigmas: Floats) -> Floats:
    """Return the (D,) weights, up to 1, of the boxes' votes on which end is the front."""
    return np.minimum(_FULL_VOTE_SIGMA / sigmas, 1)


def _correct_motion(
    states: np.ndarray,
    position: Floats,
    noise: Floats,
    anchor_variance_ratios: Floats,
    scores: Floats,
) -> None:
    """Update the Kalman filter, and the evidence that it predicts better than the anchor does."""
    covariance, innovation = states["covariance"], position - states["motion"][:, :2]
    innovation_covariance = covariance[:, :2, :2] + noise
    anchor_covariance = noise * (1 + anchor_variance_ratios[:, None, None])
    likelihood = _compute_log_likelihoods(innovation, innovation_covariance)
    ratio = likelihood - _compute_log_likelihoods(position - states["anchor"], anchor_covariance)
    # One misplaced box looks exactly like a velocity, until the next box stays where it is.
    stop_ratio = (
        _compute_log_likelihoods(position - states["last_position"], 2 * noise) - likelihood
    )
    has_stayed = (stop_ratio > THRESHOLDS.min_stop_evidence) & (states["hit_count"] > 1)
    ratio = np.where(has_stayed, np.minimum(-stop_ratio, ratio), ratio)
    # After a missed scan, the detection may be a neighbor's.
    max_steps = THRESHOLDS.max_motion_step * scores * ~states["was_coasting"]
    evidence = states["motion_evidence"] + ratio.clip(_MIN_MOTION_STEP, max_steps)
    states["motion_evidence"] = evidence.clip(*_MOTION_EVIDENCE_LIMITS)
    states["last_position"] = position
    kalman_gain = covariance[:, :, :2] @ np.linalg.inv(innovation_covariance)
    states["motion"] += np.einsum("nij,nj->ni", kalman_gain, innovation)
    states["covariance"] = covariance - kalman_gain @ covariance[:, :2]


def _compute_chi_squared(vectors: Floats, covariances: Floats) -> Floats:
    return (vectors * np.linalg.solve(covariances, vectors[..., None])[..., 0]).sum(axis=1)


def _compute_log_likelihoods(residuals: Floats, covariances: Floats) -> Floats:
    """Student's t, up to a constant: a box that jumps is far more frequent than in a Gaussian."""
    tails = np.log1p(_compute_chi_squared(residuals, covariances) / STUDENT_DEGREES)
    return -0.5 * (np.log(np.linalg.det(covariances)) + (STUDENT_DEGREES + 2) * tails)


def _vote_on_labels(states: np.ndarray, measurements: Measurements) -> None:
    (rows,) = np.nonzero(measurements.labels < len(LABELS))
    votes = measurements.scores / measurements.sigmas
    states["label_votes"][rows, measurements.labels[rows]] += votes[rows] + 1e-9
    states["label"][rows] = states["label_votes"][rows].argmax(axis=1)


def _classify_motion(states: np.ndarray) -> Mask:
    """Return which tracks move, by a significance test on the velocity with hysteresis."""
    velocity, was_moving, box = states["motion"][:, 2:], states["is_moving"], states["box"]
    models = get_model_indices(states["label"])
    chi_squared = _compute_chi_squared(velocity, states["covariance"][:, 2:, 2:])
    min_sigmas = np.where(was_moving, THRESHOLDS.stop_speed_sigmas, THRESHOLDS.start_speed_sigmas)
    # No vehicle starts sideways: that is its box sliding along a row as its neighbors occlude it.
    along, across = np.abs(np.einsum("ni,nij->jn", velocity, make_rotations(box[:, 6])))
    can_start = (across < THRESHOLDS.max_lateral_ratio * along) | (models != VEHICLE)
    can_start |= chi_squared > (2 * THRESHOLDS.start_speed_sigmas) ** 2
    # A person's box cannot slide along its object, and is often missed between two detections.
    is_confirmed = (models == PERSON) & (states["hit_count"] >= THRESHOLDS.min_person_hit_count)
    can_start &= is_confirmed | (states["motion_evidence"] > THRESHOLDS.min_motion_evidence)
    # Slow motion shows only in the displacement from the stationary position.
    min_displacement = THRESHOLDS.min_displacement * box[:, 3] + THRESHOLDS.min_displacement
    is_displaced = np.hypot(*(states["motion"][:, :2] - states["anchor"]).T) > min_displacement
    min_speed = np.take(THRESHOLDS.min_speeds, models) * np.where(was_moving, 0.5, 1)
    is_fast = np.hypot(*velocity.T) > min_speed * np.where(is_displaced, 0.4, 1)
    is_significant = (chi_squared > min_sigmas**2) | (is_displaced & ~was_moving)
    return (was_moving | can_start) & is_significant & is_fast


def _update_headings(states: np.ndarray, box_votes: Floats) -> None:
    box, (vx, vy) = states["box"], states["motion"][:, 2:].T
    course, speed = np.arctan2(vy, vx), np.hypot(vx, vy) * states["is_moving"]
    is_walking = (states["label"] == PEDESTRIAN) & (speed > 0)
    box[is_walking, 6] = course[is_walking]
    motion_votes = 2 * np.cos(course - box[:, 6]) * (speed > THRESHOLDS.min_heading_speed)
    votes = np.minimum(states["heading_evidence"] + box_votes + motion_votes, _MAX_HEADING_EVIDENCE)
    # The hysteresis stops the heading from flipping back at the next scan.
    hysteresis = THRESHOLDS.heading_flip_evidence
    is_flipped = (votes < -hysteresis) & ~is_walking
    box[:, 6] = (box[:, 6] + np.pi * is_flipped + np.pi) % (2 * np.pi) - np.pi
    states["heading_evidence"] = np.where(is_flipped, hysteresis - votes, votes * ~is_walking)
