"""Detection of scans that have point times but were deskewed already."""

from dataclasses import replace

import numpy as np

from usip_core.geometry import transform_points
from usip_core.odometry.local_map import LocalMap
from usip_core.odometry.prediction import Estimate
from usip_core.odometry.update import LEVER_ARM, update_state

_SCAN_SPACING = 4  # a rigid motion explains nearly all of the skew between consecutive scans
_MIN_LEAD = 0.01  # of the overlap, for a vote
_MAX_VOTE_COUNT = 2  # by which one choice must lead


class DeskewSelector:
    """Registers pairs of scans with and without deskewing, until one choice leads."""

    def __init__(self) -> None:
        self._reference: Estimate | None = None
        self._scan_count = self._vote_count = 0

    @property
    def is_enabled(self) -> bool:
        """Whether to deskew. It changes at most once."""
        return self._vote_count > -_MAX_VOTE_COUNT

    def add_estimate(self, estimate: Estimate) -> None:
        """Take the posterior of the stream's next registered scan."""
        if abs(self._vote_count) >= _MAX_VOTE_COUNT or not _has_skew(estimate):
            self._reference, self._scan_count = None, 0
            return
        if not self._scan_count % _SCAN_SPACING:
            if reference := self._reference:
                deskewed, raw = (_compute_overlap(reference, estimate, on) for on in (True, False))
                lead = deskewed - raw
                self._vote_count += int(np.sign(lead) * (abs(lead) > _MIN_LEAD))
            self._reference = estimate
        self._scan_count += 1


def _has_skew(estimate: Estimate) -> bool:
    """Return whether deskewing moves the first and the last points by over a voxel in all."""
    offsets, voxel_size = estimate.sweep.time_offsets, estimate.sweep.voxel_size
    rates = estimate.state.twist * np.repeat([LEVER_ARM, 1 / voxel_size], 3)
    return offsets is not None and bool(np.ptp(offsets) * np.linalg.norm(rates) > 1)


def _compute_overlap(target: Estimate, source: Estimate, is_deskewed: bool) -> float:
    target_sweep, source_sweep = (
        item.sweep.apply_deskew(item.state.twist)
        if is_deskewed
        else replace(item.raw_sweep, time_offsets=None)
        for item in (target, source)
    )
    points = transform_points(target.state.pose, target_sweep.points.astype(float))
    variances = np.repeat([source_sweep.voxel_size, 1 / LEVER_ARM], 3) ** 2
    prior = source.state.replace_pose(source.state.pose, variances)
    local_map = LocalMap(points, target_sweep.voxel_size)
    unmasked = replace(source_sweep, movable_mask=None)
    return update_state(prior, unmasked, local_map, is_strict=False).overlap
