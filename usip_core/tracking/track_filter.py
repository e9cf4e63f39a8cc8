"""The life cycle of tracks in the world frame: association, start, confirmation and expiry."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.special import logit

from usip_core.arrays import Floats, Indices
from usip_core.tracking import kalman_filter
from usip_core.tracking.association import associate_detections
from usip_core.tracking.config import THRESHOLDS, TrackerOptions
from usip_core.tracking.measurements import Measurements

NO_TRACK = -1
_MAX_TRACK_COUNT = 512
_MISS_PENALTY = 1.0  # evidence lost per scan without a detection


def compute_evidence(scores: Floats, min_score: float) -> Floats:
    """Return the log odds of the (D,) `scores`, relative to those of `min_score`."""
    return logit(scores.clip(1e-3, 0.99)) - logit(np.clip(min_score, 0.01, 0.95))


class TrackFilter:
    """`states` has a row of STATE_DTYPE per track. New tracks take their ids from `ids`."""

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids, self.states = ids, np.zeros(0, kalman_filter.STATE_DTYPE)

    def update_tracks(
        self, measurements: Measurements, dt: float, pose_sigma: float, options: TrackerOptions
    ) -> Indices:
        """Advance by `dt` s, and return each measurement's (D,) row of `states`, or NO_TRACK.

        pose_sigma: the error of the sensor's motion since the last scan, in m.
        """
        states = self._remove_expired(dt, options.max_age)
        kalman_filter.predict_states(states, dt, pose_sigma)
        is_strong = measurements.scores >= options.min_score
        rows, columns = associate_detections(states, measurements, is_strong)
        matched_states = states[rows]
        kalman_filter.correct_states(matched_states, measurements.select_rows(columns))
        states[rows] = matched_states

        is_strong[columns] = False
        new_columns = np.flatnonzero(is_strong)[: _MAX_TRACK_COUNT - len(states)]
        new_states = kalman_filter.initialize_states(measurements.select_rows(new_columns))
        new_states["id"] = list(itertools.islice(self._ids, len(new_columns)))
        self.states = np.concatenate([states, new_states])
        rows, columns = np.r_[rows, len(states) : len(self.states)], np.r_[columns, new_columns]
        self._update_evidence(rows, measurements.scores[columns], dt, options)
        state_rows = np.full(len(is_strong), NO_TRACK)
        state_rows[columns] = rows
        return state_rows

    def get_ids(self, rows: Indices) -> Indices:
        """Return the track ids of a result of `update_tracks`; NO_TRACK stays."""
        return np.r_[self.states["id"], NO_TRACK][rows]

    def _remove_expired(self, dt: float, max_age: float) -> np.ndarray:
        states = self.states
        max_times = np.minimum(THRESHOLDS.base_coast_time + states["observed_time"], max_age)
        # A track that was just detected survives until the next scan, unless that is far too late.
        is_alive = states["coast_time"] + dt * (states["coast_time"] > 0) <= max_times
        return states[is_alive & (dt <= max(max_age, THRESHOLDS.tolerated_interval))]

    def _update_evidence(
        self, rows: Indices, scores: Floats, dt: float, options: TrackerOptions
    ) -> None:
        """Clutter is intermittent and has moderate scores, so it never reaches `min_evidence`."""
        change = np.full(len(self.states), -_MISS_PENALTY)
        change[rows] = compute_evidence(scores, options.min_score)
        # The cap leaves enough evidence to coast for max_age.
        cap = THRESHOLDS.min_evidence + _MISS_PENALTY * (options.max_age / max(dt, 0.01) + 1)
        self.states["evidence"] = (self.states["evidence"] + change).clip(0, cap)
