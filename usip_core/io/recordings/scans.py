"""A stamped scan, and the interface of a sequence of scans."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, as_cloud
from usip_core.errors import InputError
from usip_core.fields import Fields, NamedFields
from usip_core.imu_samples import ImuSamples
from usip_core.io.formats.point_times import normalize_point_times

NO_IMU = "none"  # as an IMU topic


@dataclass(frozen=True, init=False)
class Scan:
    """One scan of a stream: `Scan(points, stamp, frame_id, times=None)`.

    points: (N, 3) x y z in the frame `frame_id`, optionally followed by the fields `extra_names`.
    stamp: in nanoseconds.
    times: (N,) seconds after `stamp` at which each point was measured; negative before it.
    imu: a keyword; the IMU samples since the previous scan, through the end of this sweep.
    """

    columns: Floats  # the input points, including invalid returns and generated points
    stamp: int
    frame_id: str
    times: Floats | None
    extra_names: tuple[str, ...]
    imu: ImuSamples | None
    other_fields: Mapping[str, np.ndarray]  # (N, ...) as stored; see `Recording.keeps_all_fields`

    def __init__(
        self,
        points: Any = None,
        stamp: int | None = None,
        frame_id: str = "",
        times: Any = None,
        extra_names: Any = None,
        *,
        imu: ImuSamples | None = None,
        other_fields: Mapping[str, np.ndarray] | None = None,
        columns: Any = None,  # `dataclasses.replace` passes the points by this name
    ) -> None:
        if stamp is None or (columns := columns if points is None else points) is None:
            raise TypeError("Scan needs points and a stamp in nanoseconds")
        if isinstance(times, tuple) and all(isinstance(name, str) for name in times):
            times, extra_names = extra_names, times
        extra_names = ("intensity",) if extra_names is None else extra_names
        is_table = isinstance(columns, np.ndarray) and columns.ndim == 2
        if not (is_table and 3 <= columns.shape[1] <= 3 + len(extra_names)):
            columns = as_cloud(columns)
        if times is not None and len(times := np.ravel(times)) != len(columns):
            raise InputError(f"`times` has {len(times)} values for {len(columns)} points")
        vars(self).update(columns=columns, stamp=stamp, frame_id=frame_id)
        vars(self).update(times=times, extra_names=extra_names, imu=imu)
        vars(self).update(other_fields=other_fields or {})

    @property
    def points(self) -> Floats:
        """(M, 3) x y z of the measured points, without those marked as generated."""
        return Fields(self.columns, self.field_names[3:]).measured

    @property
    def intensity(self) -> Floats | None:
        """(M,) intensities of `points` in the sensor's unit, or None without that field."""
        if "intensity" not in (names := self.field_names):
            return None
        values = self.columns[:, names.index("intensity")]
        return values[~Fields(self.columns, names[3:]).is_generated]

    @property
    def end_stamp(self) -> int:
        """The time of the last point in nanoseconds; `stamp` without point times."""
        if self.times is None or not len(self.times):
            return self.stamp
        return self.stamp + round(float(self.times.max()) * NANOSECONDS_PER_SECOND)

    @property
    def field_names(self) -> tuple[str, ...]:
        """The name of each column of `columns`."""
        return ("x", "y", "z", *self.extra_names)[: self.columns.shape[1]]


class Recording(ABC):
    """A sequence of scans that is streamed and can be iterated repeatedly."""

    is_stream = True  # whether the scans are known to be consecutive scans of one sensor
    keeps_all_fields = False  # set it to fill `Scan.other_fields`, which costs time and memory
    imu_topic = ""  # the topic that `Scan.imu` comes from

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def iterate_loaders(self) -> Iterator[Callable[[], Scan]]:
        """Yield a loader per scan, so that a caller can skip scans or continue after an error."""

    def iterate_message_loaders(self) -> Iterator[Callable[[], tuple[Scan, list[Any]]]]:
        """Like `iterate_loaders`, with each scan's Imu messages as (message, stamp) pairs."""
        return (functools.partial(lambda load: (load(), []), f) for f in self.iterate_loaders())

    def __iter__(self) -> Iterator[Scan]:
        return (load() for load in self.iterate_loaders())

    @property
    def names(self) -> list[str]:
        return [f"{index:06d}" for index in range(len(self))]


def make_scan(
    fields: Fields, stamp: int, frame_id: str, period: float | None, keeps_all_fields: bool
) -> Scan:
    """Return the scan of `fields`. `period` (s), if known, decides the unit of the point times."""
    times, other_fields = None, None
    if isinstance(fields, NamedFields):
        if fields.times is not None:
            times = normalize_point_times(fields.times, stamp, period)
        other_fields = fields.load_other_fields() if keeps_all_fields else None
    columns, extra_names = fields
    return Scan(columns, stamp, frame_id, times, extra_names, other_fields=other_fields)


def get_message_stamp(message: Any, log_time: int) -> int:
    """Return the header's stamp in nanoseconds, or `log_time` if the driver left it at zero."""
    stamp = message.header.stamp
    return int(stamp.sec * NANOSECONDS_PER_SECOND + stamp.nanosec or log_time)
