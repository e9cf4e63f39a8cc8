"""Variants of a recording that test robustness: reversed in time, or at half the scan rate."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from usip_core.imu_samples import ImuSamples
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.simulation.imu import distribute_samples

VARIANTS = "forwards", "reversed", "every second scan"


class RecordingVariants:
    """Reads `recording` once, for its stamps and its IMU samples."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        stamps, batches = [], []
        for scan in recording:
            stamps.append(scan.stamp)
            batches += [scan.imu] if scan.imu else []
        self._stamp_sum = min(stamps, default=0) + max(stamps, default=0)
        self.imu: ImuSamples | None = None
        if batches:
            imu_stamps, rates, forces, _ = map(np.concatenate, zip(*batches, strict=True))
            self.imu = ImuSamples(imu_stamps, rates, forces, batches[0].position)

    def convert_stamp(self, variant: str, stamp: int) -> int:
        """Return the variant's stamp for the recording's `stamp`, or vice versa, in ns."""
        return self._stamp_sum - stamp if variant == "reversed" else stamp

    def iterate_scans(self, variant: str, has_imu: bool) -> Iterator[Scan]:
        """Yield the scans of one of `VARIANTS`. Reversal also mirrors point times and the IMU."""
        imu = self.imu if has_imu else None
        scans: Iterable[Scan]
        if variant == "reversed":
            loaders = list(self._recording.iterate_loaders())
            scans = (self._reverse_scan(load()) for load in reversed(loaders))
            if imu:
                stamps, rates = self._stamp_sum - imu.stamps[::-1], -imu.angular_velocity[::-1]
                imu = ImuSamples(stamps, rates, imu.acceleration[::-1], imu.position)
        else:
            step = 1 if variant == "forwards" else 2
            loader_slice = itertools.islice(self._recording.iterate_loaders(), 0, None, step)
            scans = (load() for load in loader_slice)
        return distribute_samples(imu, scans)

    def _reverse_scan(self, scan: Scan) -> Scan:
        times = None if scan.times is None else -scan.times
        return replace(scan, stamp=self._stamp_sum - scan.stamp, times=times)
