"""Tracking: user options and decision thresholds."""

from dataclasses import dataclass

from usip_core.config import option
from usip_core.objects.config import CompleterKeywords, CompleterOptions
from usip_core.odometry.config import OdometryOptions


@dataclass(frozen=True)
class TrackerOptions(CompleterOptions, OdometryOptions):
    weak_score: float = option(
        0.15, "Minimum score to continue a track. Starting one needs min_score.", (0.0, 1.0)
    )
    max_age: float = option(1.5, "Maximum coasting time of a track, in seconds.", (0.0, 60.0))


class TrackerKeywords(CompleterKeywords, total=False):
    deskew: str
    weak_score: float
    max_age: float


@dataclass(frozen=True)
class TrackingThresholds:
    association_gate: float = 3.5  # Mahalanobis distance from a track to its detection
    min_evidence: float = 2.0  # to report a track: sum of its log odds relative to min_score's
    base_coast_time: float = 0.25  # s; a track coasts for this plus its observed duration
    tolerated_interval: float = 1.0  # s between scans that tracks survive, even above max_age
    max_yaw_residual: float = 0.6  # rad; a box with a larger one is down-weighted
    start_speed_sigmas: float = 2.6  # standard deviations; a faster track becomes moving
    stop_speed_sigmas: float = 1.2  # standard deviations; a slower track becomes stationary
    min_speeds: tuple[float, ...] = (0.8, 0.4, 0.4)  # m/s to start moving: vehicle, person, other
    max_lateral_ratio: float = 0.6  # lateral over longitudinal speed of a starting vehicle
    # Motion evidence is the log likelihood ratio of a constant velocity against standing still.
    min_motion_evidence: float = 2.0  # to start moving; more than one detection can add
    max_motion_step: float = 1.7  # that one detection adds, times its score
    min_following_evidence: float = 1.0  # for a new track's box to follow its detections
    min_stop_evidence: float = 1.0  # for an unchanged position to count against the motion
    min_person_hit_count: int = 3  # detections after which a person needs no motion evidence
    min_displacement: float = 0.2  # m, plus this fraction of the length, to detect slow motion
    min_settled_hit_count: int = 4  # detections after which a stationary track coasts in place
    min_heading_speed: float = 1.5  # m/s from which the velocity votes on the heading
    heading_flip_evidence: float = 0.5  # opposing votes that flip the heading
    # A viewpoint change is a bearing in rad, or a fraction by which the range has decreased.
    view_change: tuple[float, float] = (0.12, 0.15)  # since the last accumulated view
    completion_change: tuple[float, float] = (0.45, 0.4)  # since the last completion
    min_completion_point_count: int = 60  # accumulated points
    min_completion_interval: float = 0.3  # s between two runs of the completion model
    box_margin: float = 0.25  # m around the box within which points are accumulated
    min_icp_point_count: int = 10  # points in the source and in the target
    view_icp_radii: tuple[float, ...] = (0.6, 0.4, 0.25, 0.2)  # m; correspondences, per iteration
    mirror_icp_radii: tuple[float, ...] = (0.25, 0.2, 0.15)  # m, likewise
    min_generated_distance: float = 0.1  # m from a generated point to a measured one
    max_mirror_distance: float = 0.14  # m from a mirrored point to the predicted ones it replaces


@dataclass(frozen=True)
class SmoothingThresholds:
    min_evidence: float = 6.0  # to keep a track: the largest sum of consecutive log odds
    # A track is parked if its mean distance from one position is below the sum of these two.
    parked_length_fraction: float = 0.08  # of its length
    parked_sigmas: float = 0.8  # standard deviations of its detections
    min_moving_detection_count: int = 3  # detections; two cannot tell motion from a misplaced box


THRESHOLDS = TrackingThresholds()
SMOOTHING = SmoothingThresholds()
