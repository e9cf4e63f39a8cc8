"""The times at which a stream's scans may have been measured, given that a stamp can be wrong."""

import statistics
from collections import deque

from usip_core.arrays import NANOSECONDS_PER_SECOND

_DEFAULT_PERIOD = NANOSECONDS_PER_SECOND // 10
_MAX_DELAY = 4  # periods by which a scan can arrive out of order
_JITTER = 0.1  # of the period


class ScanClock:
    """All times are in ns. The period is the median of the last intervals."""

    def __init__(self) -> None:
        self.stamp: int | None = None  # of the last scan, as it was given
        self._intervals: deque[int] = deque(maxlen=5)

    @property
    def period(self) -> int:
        """The nominal interval between scans."""
        return statistics.median_low(self._intervals or [_DEFAULT_PERIOD])

    def propose_stamps(self, stamp: int, last_stamp: int) -> tuple[int, list[int]]:
        """Return the last scan's stamp, and the candidates for this one's, most probable first.

        last_stamp: the candidate that was chosen for the last scan.
        """
        previous, self.stamp = last_stamp if self.stamp is None else self.stamp, stamp
        period = self.period if self._intervals or stamp <= previous else stamp - previous
        if stamp > previous:
            self._intervals.append(stamp - previous)
        if abs(stamp - last_stamp - period) <= _JITTER * period:
            return last_stamp, [stamp]
        # Two stamps that agree with the period overrule an earlier choice.
        if abs(stamp - previous - period) <= _JITTER * period:
            return previous, [stamp]
        is_possible = (
            stamp not in (last_stamp, previous) and stamp > last_stamp - _MAX_DELAY * period
        )
        return last_stamp, [stamp] * is_possible + [last_stamp + period]
