"""Which of a sweep's points and planes to trust in its update.

Scan lines and surrounding traffic move with the sensor, and so give a speed near 0. A lenient
update, which takes every point, therefore counts only if it measures a higher speed.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from usip_core.odometry.config import CONFIG, MOTION
from usip_core.odometry.local_map import LocalMap
from usip_core.odometry.prediction import Estimate
from usip_core.odometry.state import POSE, STATE_SIZE, FilterState
from usip_core.odometry.sweep import Sweep
from usip_core.odometry.update import SOURCE_POINT_COUNT, Update, discard_weakest_axis, update_state
from usip_core.registration.rigid_transform import compute_pose_increments

# What an alignment on the coarse map initializes. It can also move the position out of its basin.
type Coarse = Literal["nothing", "rotation", "pose"]


@dataclass
class SweepAligner:
    """The alternative updates of one prior."""

    local_map: LocalMap
    last: Estimate
    prior: Estimate
    coarse: Coarse
    has_history: bool  # the twist of `last` was not measured from this scan
    was_degenerate: bool  # the update of `last`

    def select_update(self) -> Update:
        """Return the update from the most reliable points that constrain the pose."""
        sweep = self.prior.sweep
        if not self.prior.is_dense:
            return self._align_sweep(sweep, self.coarse, is_strict=False)
        if not (self._is_guided or self.prior.state.may_be_slow):
            lenient = self._align_sweep(sweep, self.coarse, is_strict=False)
            if self._is_moving(lenient):
                return lenient
        strict = self._align_sweep(sweep, self.coarse, is_strict=True)
        if sweep.movable_mask is None:
            is_fast = strict.is_degenerate and self._is_moving(self._unmasked, 2.0)
            return self._unmasked if is_fast else strict
        if self._is_moving(strict) or self._confirms_stop(strict):
            return strict
        return self._select_among_vehicles(strict)

    def _select_among_vehicles(self, strict: Update) -> Update:
        """Use rough static clusters, such as trees, or else vehicles that the sensor passes."""
        sweep, unmasked = self.prior.sweep, self._unmasked
        static = self._align_sweep(sweep, "pose", is_strict=False)
        # Sparse clusters can match wrongly, so a second source must give the same velocity.
        if self._is_moving(static):
            is_shared = self._is_moving(unmasked) and _have_same_speed(static.state, unmasked.state)
            if is_shared or self._continues_motion(static):
                return static
        elif self._passes_vehicles():
            return unmasked
        elif static.facing_fraction > MOTION.min_facing_fraction and self._confirms_stop(static):
            return static
        strict = strict if strict.is_degenerate else discard_weakest_axis(strict, self.prior.state)
        return strict if self._is_guided else self._guess_mean(strict, static)

    def _guess_mean(self, update: Update, static: Update) -> Update:
        """Return the degenerate `update` with a more probable mean. Later scans may confirm it."""
        if self._is_moving(static):
            return update if self._has_speed else _replace_mean(update, static)
        unmasked, last = self._unmasked, self.last.state
        is_false_stop = not (self._is_moving(unmasked) or _have_same_speed(last, unmasked.state))
        is_outlier = is_false_stop or unmasked.chi_squared > CONFIG.innovation_gate
        return update if is_outlier else _replace_mean(update, unmasked)

    @functools.cached_property
    def _unmasked(self) -> Update:
        sweep = replace(self.prior.sweep, movable_mask=None)
        return self._align_sweep(sweep, self.coarse, is_strict=False)

    @property
    def _is_guided(self) -> bool:
        """The robot's own odometry is more reliable than vehicles are, at any speed."""
        return self.prior.guess is not None and self.last.guess is not None

    @property
    def _has_speed(self) -> bool:
        return self.prior.state.speed_deviation < MOTION.min_speed

    def _is_moving(self, update: Update, factor: float = 1.0) -> bool:
        """Return whether `update` measures over `factor` times the minimum speed.

        Where few points face its weakest direction, only the speed in that direction counts.
        They can match a narrow prior by chance, so they do not end its degeneracy.
        """
        is_weak = update.facing_fraction <= MOTION.min_facing_fraction
        if update.is_degenerate or (is_weak and self.was_degenerate and self._has_speed):
            return False
        step = (update.state.pose - self.last.state.pose)[:3, 3]
        distance = np.linalg.norm(step @ update.weakest_axis if is_weak else step)
        min_distance = factor * MOTION.min_speed * abs(self.prior.compute_interval(self.last))
        return bool(distance > min_distance)

    def _continues_motion(self, update: Update) -> bool:
        return self.has_history and _have_same_speed(update.state, self.last.state)

    def _confirms_stop(self, update: Update) -> bool:
        """At an unknown speed, vehicles that the mask missed can feign a stop, but fit worse."""
        return not update.is_degenerate and (
            self._has_speed or update.overlap > MOTION.min_static_overlap * self._unmasked.overlap
        )

    def _passes_vehicles(self) -> bool:
        """Return whether the vehicles are stationary. They sway, so the speed must be higher."""
        unmasked, prior = self._unmasked, self.prior.state
        if self._is_guided or not (
            self._is_moving(unmasked, 2.0) and self._continues_motion(unmasked)
        ):
            return False
        # Traffic at the sensor's speed fits better at the last position.
        pose = unmasked.state.pose.copy()
        pose[:3, 3] = self.last.state.pose[:3, 3]
        state = prior.replace_pose(pose, prior.covariance.diagonal()[POSE])
        sweep = replace(self.prior.sweep, movable_mask=None)
        stop = update_state(state, sweep, self.local_map, is_strict=False)
        return self._is_moving(stop) or stop.overlap < unmasked.overlap

    def _align_sweep(self, sweep: Sweep, coarse: Coarse, is_strict: bool) -> Update:
        state, start = self.prior.state, np.zeros(STATE_SIZE)
        if coarse != "nothing":
            is_free = np.repeat([coarse == "pose", True], 3)
            prior = state.replace_pose(state.pose, state.covariance.diagonal()[POSE] * is_free)
            rigid = sweep.sample_points(SOURCE_POINT_COUNT // 2).apply_deskew(state.twist)
            update = update_state(prior, rigid, self.local_map.coarse_map, is_strict=False)
            start[POSE] = compute_pose_increments(update.state.pose, state.pose)
        return update_state(state, sweep, self.local_map, start, is_strict)


def _have_same_speed(first: FilterState, second: FilterState) -> bool:
    """Return whether `second` has about the speed of `first`, in the direction of that."""
    speed = np.linalg.norm(velocity := first.twist[3:])
    return bool(abs(velocity @ (velocity - second.twist[3:])) <= MOTION.min_speed * speed)


def _replace_mean(update: Update, source: Update) -> Update:
    state = replace(source.state, covariance=update.state.covariance)
    return update._replace(state=state, overlap=source.overlap)
