"""Synchronization of the clouds of several LiDARs, by their topics, frames and stamps."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.io.config import THRESHOLDS
from usip_core.io.formats.point_times import DEFAULT_SCAN_PERIOD
from usip_core.io.recordings.scans import Scan

_INTERVAL_COUNT = 9  # intervals whose median is a source's period
_MAX_QUEUE_LENGTH = 64
_MAX_SOURCE_COUNT = 256

# The topic and the frame of one LiDAR.
type Source = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Cloud:
    """One message, whose points are not decoded yet."""

    topic: str
    frame_id: str
    stamp: int  # ns
    decode_scan: Callable[[float | None], Scan]  # takes `period`
    receive_time: int = 0  # ns, on the receiver's clock
    period: float | None = None  # s between the scans of its source; set by CloudGrouper

    @property
    def source(self) -> Source:
        return self.topic, self.frame_id


@dataclass(frozen=True)
class CloudGroup:
    """The clouds of one scan. The first gives its stamp."""

    frame_id: str
    clouds: list[Cloud]
    warnings: dict[Source, str]  # why a source's clouds were discarded


class CloudGrouper:
    """Assigns clouds, in their order of arrival, to groups: one per cloud of a reference source.

    The reference is the first source on `topic`. If it falls silent, another takes over, and the
    groups keep their frame. Only a new frame that replaces it on `topic` changes theirs.

    delays_first: hold the first group until the second starts, to learn the sources and periods.
    merges_frames: if false, each cloud is a group, and all must be on `topic`.
    """

    def __init__(self, topic: str, delays_first: bool = False, merges_frames: bool = True) -> None:
        self._topic, self._is_delaying, self._merges_frames = topic, delays_first, merges_frames
        self._stamps: dict[Source, int] = {}  # the latest of each source
        self._intervals: dict[Source, deque[int]] = {}
        self._frame_id = ""
        self._reference: Cloud | None = None  # the latest cloud of the reference source
        self._previous: Cloud | None = None  # the last one before the frame changed
        self._is_open = False  # whether the reference's group has not been returned yet
        self._members: set[Source] = set()  # the sources known to run at the same time
        self._queue: deque[Cloud] = deque(maxlen=_MAX_QUEUE_LENGTH)  # of the other sources
        self._recent: list[Cloud] = []  # those that arrived after the reference

    @property
    def is_waiting(self) -> bool:
        """Whether `flush_groups` would return a group."""
        return self._is_open or any(cloud.source not in self._members for cloud in self._recent)

    def add_cloud(self, cloud: Cloud) -> list[CloudGroup]:
        """Return the groups that `cloud` completes, in order."""
        if len(self._stamps) > _MAX_SOURCE_COUNT:
            self._stamps.clear()
            self._intervals.clear()
        if (interval := cloud.stamp - self._stamps.get(cloud.source, cloud.stamp)) > 0:
            self._intervals.setdefault(cloud.source, deque(maxlen=_INTERVAL_COUNT)).append(interval)
        self._stamps[cloud.source] = cloud.stamp
        return self._route_cloud(cloud)

    def flush_groups(self) -> list[CloudGroup]:
        """Return the groups that wait for further clouds, at a stream's end or after a timeout."""
        groups = self._close_group()
        while self.is_waiting:
            groups += self._replace_reference() + self._close_group()
        return groups

    def _route_cloud(self, cloud: Cloud) -> list[CloudGroup]:
        groups = []
        if cloud.topic != self._topic or self._is_alternation(cloud):
            self._members.add(cloud.source)
        if not self._merges_frames or (cloud.topic == self._topic and not self._reference):
            groups, self._reference = self._close_group(), cloud
            self._frame_id = cloud.frame_id
        if self._reference and cloud.source == self._reference.source:
            # The reference continues, so the frames since its last cloud alternate with it.
            self._members.update(other.source for other in self._recent)
            groups += self._close_group()
            self._reference, self._is_open, self._recent = cloud, True, []
        else:
            self._queue.append(cloud)
            self._recent += [cloud] * bool(self._reference)
            if self._is_reference_silent(cloud):
                return self._replace_reference()
        return groups + (self._close_group() if self._is_complete() else [])

    def _is_alternation(self, cloud: Cloud) -> bool:
        """Return whether the frame that seemed to be replaced continues without a gap."""
        previous = self._previous
        if not previous or previous.source != cloud.source:
            return False
        return 0 < cloud.stamp - previous.stamp <= self._get_timeout(previous.source)

    def _is_reference_silent(self, cloud: Cloud) -> bool:
        if not self._reference:
            return False
        timeout = self._get_timeout(self._reference.source)
        # Within one source, since the clocks of two sensors may differ.
        start = next(other.stamp for other in self._recent if other.source == cloud.source)
        if cloud.source not in self._members and not self._is_delaying:
            start = self._reference.stamp
        is_expired = abs(cloud.stamp - start) >= timeout
        return is_expired or len(self._recent) >= _MAX_QUEUE_LENGTH

    def _replace_reference(self) -> list[CloudGroup]:
        assert self._reference
        groups = self._close_group(discards_outliers=False)
        clouds, self._recent = [cloud for cloud in self._recent if cloud in self._queue], []
        if not clouds:
            return groups
        successor = min(clouds, key=lambda cloud: cloud.source in self._members)
        if successor.source in self._members:
            self._members.add(self._reference.source)
        else:
            self._previous, self._frame_id = self._reference, successor.frame_id
        self._reference = successor
        self._queue.clear()
        for cloud in sorted(clouds, key=lambda cloud: cloud is not successor):
            groups += self._route_cloud(cloud)
        return groups

    def _is_complete(self) -> bool:
        """Return whether no running source is due to send another cloud for the open group."""
        if not self._reference or self._is_delaying:
            return False
        source, stamp = self._reference.source, self._reference.stamp
        start, end = stamp - self._get_timeout(source), self._get_window_end()
        return not any(
            start <= self._stamps.get(member, end) + self._get_period(member) < end
            for member in self._members - {source}
        )

    def _close_group(self, discards_outliers: bool = True) -> list[CloudGroup]:
        if not (self._is_open and (reference := self._reference)):
            return []
        self._is_open = self._is_delaying = False
        clouds, warnings, end = [reference], {}, self._get_window_end()
        start = end - 2 * self._get_period(reference.source)
        timeout = self._get_timeout(reference.source)
        for cloud in [cloud for cloud in self._queue if cloud.source in self._members]:
            offset = self._stamps.get(cloud.source, cloud.stamp) - reference.stamp
            if start <= cloud.stamp < end:
                clouds.append(cloud)
            elif discards_outliers and abs(offset) > timeout:
                warnings[cloud.source] = (
                    f"clouds of '{cloud.frame_id}' on {cloud.topic} are not merged: their stamps "
                    f"are {offset / NANOSECONDS_PER_SECOND:+.2f} s from those of "
                    f"'{reference.frame_id}'; synchronize the sensors' clocks"
                )
            elif cloud.stamp >= end or not discards_outliers:
                continue
            self._queue.remove(cloud)
        clouds = [replace(cloud, period=self._estimate_period(cloud.source)) for cloud in clouds]
        return [CloudGroup(self._frame_id, clouds, warnings)]

    def _estimate_period(self, source: Source) -> float | None:
        intervals = self._intervals.get(source)
        return statistics.median_low(intervals) / NANOSECONDS_PER_SECOND if intervals else None

    def _get_period(self, source: Source) -> int:
        """Return the period in ns, at most the longest sweep."""
        period = self._estimate_period(source) or DEFAULT_SCAN_PERIOD
        return round(min(period, THRESHOLDS.max_sweep_duration) * NANOSECONDS_PER_SECOND)

    def _get_timeout(self, source: Source) -> int:
        return round(THRESHOLDS.max_silent_periods * self._get_period(source))

    def _get_window_end(self) -> int:
        assert self._reference
        period = self._get_period(self._reference.source)
        return self._reference.stamp + round(THRESHOLDS.merge_window_end * period)
