"""When global localization verifies a tracked pose."""

from usip_core.localization.config import TRACKING

_MEAN_GAIN = 0.1  # of the violation's running mean


def is_violation_higher(violation: float, reference: float) -> bool:
    """Return whether a fraction of points in free space exceeds `reference` beyond its noise."""
    return violation > 2 * reference + TRACKING.max_violation_change


class VerificationSchedule:
    """Requests a global search at a low rate, and at once when the free-space violations change.

    They rise on a wrong floor, and fall when an occlusion such as an elevator's door ends. While
    no search confirms a new pose or one with many violations, the interval backs off exponentially.
    """

    def __init__(self) -> None:
        self._searched_violation = self._mean_violation = 0.0
        self._interval, self._elapsed_count, self._is_confirmed = 1, 0, False

    def is_sudden_rise(self, violation: float) -> bool:
        """Return whether a confirmed pose's scan has more violations than those before it."""
        return self._is_confirmed and is_violation_higher(violation, self._mean_violation)

    def count_scan(self, violation: float) -> bool:
        """Return whether a search is due at a scan with this fraction of points in free space."""
        searched, mean = self._searched_violation, self._mean_violation
        self._mean_violation += _MEAN_GAIN * (violation - mean)
        self._elapsed_count += 1
        pairs = (violation, mean), (mean, searched), (searched, mean)
        if any(is_violation_higher(*pair) for pair in pairs):
            self._interval = 1
        return self._elapsed_count >= self._interval

    def record_search(self, violation: float, is_success: bool, is_new_pose: bool) -> None:
        """Start the next interval. `is_new_pose`: a hypothesis was accepted at this scan."""
        if is_new_pose:
            self._interval, self._is_confirmed = 1, False
        self._is_confirmed |= is_success
        has_violations = not is_success and violation > TRACKING.max_violation_change
        is_suspect = has_violations or not self._is_confirmed
        limit = TRACKING.verification_interval
        self._interval = min(2 * self._interval, limit) if is_suspect else limit
        self._searched_violation = self._mean_violation = violation
        self._elapsed_count = 0
