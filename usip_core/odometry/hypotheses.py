"""The choice among the updates of one scan from several priors."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import inv

from usip_core.arrays import Floats
from usip_core.odometry.alignment import Coarse, SweepAligner
from usip_core.odometry.config import CONFIG
from usip_core.odometry.covariance import compute_max_deviation, update_gaussian
from usip_core.odometry.local_map import SEARCH_RADIUS, LocalMap
from usip_core.odometry.prediction import Estimate, Predictor
from usip_core.odometry.result import RegistrationRequest
from usip_core.odometry.state import POSE, POSITION, ROTATION, TWIST
from usip_core.odometry.update import LEVER_ARM, SOURCE_POINT_COUNT, Update
from usip_core.registration.result import Registration
from usip_core.registration.rigid_transform import compute_pose_increments

_YAW_OFFSETS = np.radians([0, 20, -20, 45, -45, 70, -70])
_TILT_OFFSET = np.radians(10)
_MIN_MATCH_FRACTION = 0.15  # of a sweep that lies on the map
_BASIN_RADIUS = 1.5  # voxels; for a less certain prior, keypoints are tried first
_NOISE_INFLATION = 25.0  # on the process noise, for a retry
_PENALTY = 7.0  # chi-square, for an event with a probability of 3 %
_OVERLAP_COST = 250.0  # chi-square that the mean overlap is worth

type Coroutine[Result] = Generator[RegistrationRequest, Registration, Result]


class Hypothesis(NamedTuple):
    posterior: Estimate
    update: Update
    overlap_ratio: float  # to the stream's mean overlap
    chi_squared: float  # of the innovation against the prediction
    is_retry: bool = False

    @property
    def passes_gate(self) -> bool:
        """Whether the innovation fits the process noise, which a retry inflates."""
        return self.chi_squared <= CONFIG.innovation_gate * _NOISE_INFLATION**self.is_retry

    @property
    def is_acceptable(self) -> bool:
        """Whether it is a measurement at all. The overlap of few points varies more."""
        size = min(len(self.posterior.sweep.points) / SOURCE_POINT_COUNT, 1)
        return self.overlap_ratio >= CONFIG.min_overlap_ratio * math.sqrt(size)

    @property
    def is_disjoint(self) -> bool:
        """Whether the predicted sweep lies beside the map, as a revolution's next sector does."""
        return not self.is_retry and self.update.match_fraction < _MIN_MATCH_FRACTION

    @property
    def is_good(self) -> bool:
        """Whether neither its innovation nor its overlap calls for another prior."""
        return self.passes_gate and self.overlap_ratio >= CONFIG.retry_overlap_ratio

    @property
    def cost(self) -> float:
        """A negative log likelihood. The innovation has heavy tails, as Student's t does."""
        innovation_cost = 12 * math.log1p(self.chi_squared / 6)
        penalty_count = 2 * self.update.is_degenerate + self.is_retry + 2 * (not self.passes_gate)
        return innovation_cost + _PENALTY * penalty_count - _OVERLAP_COST * self.overlap_ratio


@dataclass(frozen=True)
class HypothesisSearch:
    """The search for one scan's update."""

    predictor: Predictor
    local_map: LocalMap
    last: Estimate
    anchor: Estimate  # the last scan in the local map
    mean_overlap: float
    has_velocity: bool  # if not, the local map is skewed, and so the sweep must stay skewed too
    was_degenerate: bool  # the update of `last`; no retry resolves a degeneracy that lasts
    has_history: bool = True  # the twist of `last` was not measured from this scan

    def find_update(self, priors: list[Estimate]) -> Coroutine[Hypothesis]:
        """Return the best update. priors: the prediction for each candidate of the stamp."""
        prior, best = self._select_stamp(priors)
        if best.is_disjoint and not self.has_velocity:
            return best
        factor = SEARCH_RADIUS if best.is_good and self.has_velocity else 1
        is_ambiguous = not self.was_degenerate and self.exceeds_basin(prior, factor)
        if is_ambiguous:
            if matched := (yield from self._register_keypoints(prior)):
                return matched
            best = min(best, self.evaluate_prior(prior, "pose"), key=lambda h: h.cost)
        # A pose outside the convergence basin also looks degenerate.
        if not best.is_good or (best.update.is_degenerate and not self.was_degenerate):
            best = self._retry_update(best, prior)
        if best.is_good or is_ambiguous or (self.was_degenerate and best.is_acceptable):
            return best
        return (yield from self._register_keypoints(prior)) or best

    def evaluate_prior(self, prior: Estimate, coarse: Coarse = "nothing") -> Hypothesis:
        """Return the update of `prior`."""
        source = prior
        if not self.has_velocity:
            twist = prior.state.twist * np.repeat([prior.is_inertial, 0], 3)
            source = replace(prior, sweep=prior.sweep.apply_deskew(twist))
        history = self.has_history, self.was_degenerate
        update = SweepAligner(self.local_map, self.last, source, coarse, *history).select_update()
        posterior = replace(prior, state=update.state)
        return Hypothesis(posterior, update, update.overlap / self.mean_overlap, update.chi_squared)

    def _select_stamp(self, priors: list[Estimate]) -> tuple[Estimate, Hypothesis]:
        hypotheses = [self._evaluate_prediction(prior) for prior in priors]
        costs = [h.cost + _PENALTY * rank for rank, h in enumerate(hypotheses)]
        return priors[index := int(np.argmin(costs))], hypotheses[index]

    def _evaluate_prediction(self, prior: Estimate) -> Hypothesis:
        """A rotation outside the convergence basin can be mistaken for a translation."""
        deviation = compute_max_deviation(prior.state.covariance[ROTATION, ROTATION])
        hypothesis = self.evaluate_prior(prior)
        if 3 * deviation * LEVER_ARM < _BASIN_RADIUS or not self.has_velocity:
            return hypothesis
        return min(hypothesis, self.evaluate_prior(prior, "rotation"), key=lambda h: h.cost)

    def exceeds_basin(self, prior: Estimate, factor: float) -> bool:
        """Return whether the position's deviation exceeds `factor` times the convergence radius."""
        deviation = compute_max_deviation(prior.state.covariance[POSITION, POSITION])
        return deviation > factor * _BASIN_RADIUS * self.local_map.voxel_size

    def _retry_update(self, best: Hypothesis, prediction: Estimate) -> Hypothesis:
        for prior, coarse in self._iterate_retry_priors(prediction):
            best = min(best, self._evaluate_retry(prior, prediction, coarse), key=lambda h: h.cost)
            # Local minima with nearly the usual overlap exist for sparse scans, and further away.
            is_near = best.chi_squared < 4 * CONFIG.innovation_gate
            if best.is_good and ((prior.is_dense and is_near) or best.overlap_ratio >= 1):
                break
        return best

    def _evaluate_retry(self, prior: Estimate, prediction: Estimate, coarse: Coarse) -> Hypothesis:
        hypothesis = self.evaluate_prior(prior, coarse)
        innovation = compute_pose_increments(hypothesis.update.state.pose, prediction.state.pose)
        # Along a degenerate direction it is this prior that contradicts the prediction.
        covariance = prediction.state.covariance[POSE, POSE]
        information = hypothesis.update.information + np.diag(25 / self._compute_basin())
        chi_squared = update_gaussian(covariance, innovation, information)[2]
        return hypothesis._replace(chi_squared=chi_squared, is_retry=True)

    def _iterate_retry_priors(self, prior: Estimate) -> Iterator[tuple[Estimate, Coarse]]:
        """Yield wide priors for the last twist, a stop and other rotations, the nearest first."""
        last, interval = self.last.state, prior.compute_interval(self.last) or 1.0
        noise = np.diag(_NOISE_INFLATION * self.predictor.noise_densities * abs(interval))

        def predict_prior(twist: Floats) -> Estimate:
            state = replace(last, twist=twist).add_noise(TWIST, noise)
            return self.predictor.extrapolate_state(state, self.last, prior)

        yield predict_prior(last.twist), "rotation"
        yield predict_prior(last.twist), "nothing"
        yield predict_prior(np.zeros(6)), "nothing"
        for yaw in _YAW_OFFSETS:
            yield predict_prior(np.r_[yaw / interval * prior.sweep.up, last.twist[3:]]), "rotation"
        yield predict_prior(last.twist), "pose"
        for rotation in np.r_[np.eye(3), -np.eye(3)] * _TILT_OFFSET:
            yield predict_prior(np.r_[rotation / interval, last.twist[3:]]), "nothing"
        yield predict_prior(np.zeros(6)), "pose"

    def _register_keypoints(self, prior: Estimate) -> Coroutine[Hypothesis | None]:
        anchor, scan = self.anchor, prior.scan
        if not (registration := (yield RegistrationRequest(scan, anchor.scan))):
            return None
        anchor_from_scan = anchor.scan.frame.pose @ registration.transform @ inv(scan.frame.pose)
        pose = anchor.state.pose @ inv(anchor.sweep.scan_from_sweep) @ anchor_from_scan
        # The pose may have jumped, so it says nothing about the twist.
        state = prior.state.replace_pose(pose @ prior.sweep.scan_from_sweep, self._compute_basin())
        return self._evaluate_retry(replace(prior, state=state), prior, "nothing")

    def _compute_basin(self) -> Floats:
        """Return the (6,) variances of a pose that registration converges from."""
        return np.repeat([self.local_map.voxel_size, 1 / LEVER_ARM], 3) ** 2
