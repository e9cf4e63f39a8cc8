"""The options and decision thresholds of localization."""

from dataclasses import dataclass

from usip_core.config import option
from usip_core.odometry.config import OdometryOptions
from usip_core.preprocessing.config import ScanKeywords, ScanOptions


@dataclass(frozen=True)
class LocalizerOptions(ScanOptions, OdometryOptions):
    candidates: int = option(12, "The number of most similar keyframes to register on.", (1, 1000))


class LocalizerKeywords(ScanKeywords, total=False):
    deskew: str
    candidates: int


@dataclass(frozen=True)
class SearchThresholds:
    prior_count: int = 3  # keyframes around a prior pose that are candidates
    verified_count: int = 3  # keyframes that get geometric verification
    compared_count: int = 6  # keyframes among which different passes must agree
    max_same_pass_gap: int = 4  # keyframes, in the map's order
    max_pass_disagreement: float = 0.5  # cells


SEARCH = SearchThresholds()


@dataclass(frozen=True)
class PoseTrackingThresholds:
    """An overlap is the weighted fraction of a sweep that lies on the map's surfaces, and a
    violation is the fraction in its free space. A score is an overlap less a penalty for those."""

    # The first two calibrate the reported covariance, as in docs/measurements/trajectories.md.
    information_factor: float = 10.0  # on the odometry's information
    twist_factor: float = 0.05  # on the covariance of a tracked twist, which is mostly its floor
    dead_reckoning_factor: float = 4.0  # on the odometry's covariance; 8 m/s² is then 4 deviations
    jitter: float = 0.05  # voxels; process noise for each scan, besides that of the odometry
    max_measurement_deviation: float = 0.5  # voxels; a weaker direction is degenerate
    min_view_ratio: float = 0.2  # of the stream's field of view; a smaller one is blocked
    min_traffic_fraction: float = 0.05  # of a sweep in free space, which can capture the odometry
    min_overlap: float = 0.5  # fraction, of a hypothesis; a pose with other evidence needs half
    max_violation: float = 0.02  # fraction, of a hypothesis
    max_violation_change: float = 0.015  # fraction, beyond a factor of 2, that starts a search
    min_score_lead: float = 0.1  # score by which a pose must beat another
    min_distinct_distance: float = 0.5  # cells between two poses
    verification_interval: int = 100  # scans between global searches
    keypoint_verification_interval: int = 5  # scans; the same where no surfaces show violations
    max_failure_count: int = 10  # scans for which a hypothesis, or a search on each, is tried
    search_period: float = 1.0  # s between the searches after that
    max_position_deviation: float = 3.0  # m, at which tracking is lost
    max_rotation_deviation: float = 0.5  # rad, likewise
    keyframe_hysteresis: float = 1.0  # cells by which another keyframe must be nearer
    pass_hysteresis: float = 4.0  # cells more if it is of another pass, since passes may disagree
    max_pair_error: float = 0.2  # voxels between two keyframes; a larger one is corrected


TRACKING = PoseTrackingThresholds()
