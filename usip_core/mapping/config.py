"""The options and decision thresholds of mapping."""

from dataclasses import dataclass

from usip_core.config import option
from usip_core.keypoints.config import KeypointOptions
from usip_core.odometry.config import OdometryOptions
from usip_core.registration.config import MatchKeywords


@dataclass(frozen=True)
class MapOptions(KeypointOptions, OdometryOptions):
    spacing: float = option(
        4.0,
        "The minimum distance between keyframes, in meters. The default shrinks in a small scene.",
        (0.0, 100.0),
    )
    check_poses: bool = option(True, "Reject poses that registration of sampled scans contradicts.")
    dense: bool = option(False, "Store all points at 5 cm, for a dense cloud from `usip convert`.")


class MapKeywords(MatchKeywords, total=False):
    deskew: str
    spacing: float
    check_poses: bool
    dense: bool


@dataclass(frozen=True)
class KeyframeThresholds:
    max_range: float = 15.0  # m from a keyframe, within which scans are localized
    max_tile_range: float = 40.0  # m; the same for the tiles of a merged cloud
    max_local_spacing: float = 5.0  # cells, unless `spacing` is set
    rotation_spacing: float = 0.5  # rad; counts as one spacing for a narrow field of view
    min_revisit_spacing: float = 0.75  # spacings; loop closure may move neighbors closer together
    dynamic_radius: float = 0.9  # cells; no ray passes the base of an object, so its points go too


@dataclass(frozen=True)
class SegmentThresholds:
    max_reckoning_error: float = 1.0  # m; the standard deviation over a degenerate stretch
    max_unmeasured_climb: float = 0.3  # m of predicted height change; below it, height is exempt
    min_gap_period_count: float = 2.5  # scan periods; across a gap, the odometry is verified
    max_predictable_gap: float = 1.0  # s; after a longer one, repeated structure is ambiguous
    max_translation: float = 0.5  # cells between the odometry and the keypoint registration
    max_rotation: float = 3.0  # degrees; likewise
    max_violation: float = 0.05  # free-space violation ratio, if the keypoints do not register


@dataclass(frozen=True)
class PlaneThresholds:
    max_thickness: float = 0.08  # voxels; the standard deviation of a neighborhood off its plane
    min_width: float = 0.3  # voxels; the same across its longest axis. Less is one scan line
    max_distance: float = 0.15  # voxels from a point's plane to a neighbor in its region
    min_normal_cosine: float = 0.97  # between such neighbors
    min_point_count: int = 8  # points per region
    residual_scale: float = 0.08  # voxels; of the fit's robust loss
    correlated_fraction: float = 0.1  # of the residuals' variance
    unevenness: float = 0.003  # m


@dataclass(frozen=True)
class GravityThresholds:
    wall_sigma: float = 0.005  # rad by which a wall leans
    view_count: int = 30  # keyframes that share one plane's error: 60 m on either side of it
    outlier_sigma_count: float = 4.0  # standard deviations, beyond which a plane is no wall
    floor_sigma: float = 0.1  # rad, for all floors and ceilings of one keyframe
    floor_slope: float = 0.02  # rad; the scale of their robust loss
    level_sigma: float = 10.0  # rad, for all level frames of one segment
    force_noise: float = 0.05  # m/s²/√Hz, including the odometry's errors
    bias_sigma: float = 0.2  # m/s², including the error of the IMU's mounting
    max_imu_correction: float = 0.06  # rad; planes that contradict an IMU by more are ignored
    bias_walk: float = 0.002  # m/s²/√s


@dataclass(frozen=True)
class LoopThresholds:
    min_index_gap: int = 6  # keyframes between the ends of a loop
    max_descriptor_distance: float = 2.5  # spacings, plus the possible drift
    translation_drift: float = 0.04  # m per m of path; an upper bound for odometry
    rotation_drift: float = 0.08  # degrees per m of path
    translation_margin: float = 1.0  # m
    rotation_margin: float = 4.0  # degrees
    # Beyond these limits, ICP without descriptors may converge to a repeated structure.
    max_icp_distance: float = 1.0  # spacings
    max_graph_distance: float = 25.0  # spacings along odometry and loop edges
    max_icp_translation: float = 3.0  # voxels
    max_icp_rotation: float = 4.0  # degrees
    min_overlap: float = 0.35  # ratio


@dataclass(frozen=True)
class JoinThresholds:
    max_support_lead: float = 1.5  # of a keyframe's best candidate over another that is verified
    min_match_lead: float = 2.0  # times the registrations that support any other pose
    # The keyframes around a join must not contradict each other.
    max_neighbor_path: float = 6.0  # spacings from the join
    max_neighbor_distance: float = 2.5  # spacings between two keyframes that are compared
    min_observed_fraction: float = 0.05  # of their points, on the other's surfaces or in free space
    max_contradicted_fraction: float = 1 / 3  # of those pairs


@dataclass(frozen=True)
class OriginThresholds:
    """They select the ground points or the input poses that define a new map's frame."""

    max_guess_translation: float = 1.0  # m; a larger error in one step is a jump of the input
    max_guess_rotation: float = 20.0  # degrees; likewise
    keyframe_count: int = 6  # the first ones
    max_range: float = 40.0  # m from the first pose
    max_ground_height: float = 0.15  # m above the ground estimate
    max_obstacle_height: float = 1.5  # m; a lower point makes its column an obstacle
    column_width: float = 0.5  # m
    point_count: int = 200  # the nearest ones
    min_point_count: int = 10  # points
    slope_damping: float = 10.0  # m²; weighs as much as 10 points that are 1 m from the center


@dataclass(frozen=True)
class ValidationThresholds:
    """A normalized error is a pose error divided by the tolerance that the first five give."""

    translation: float = 0.5  # m
    translation_per_meter: float = 0.1  # m per m of the motion
    rotation: float = 3.0  # degrees
    rotation_per_degree: float = 0.05  # degrees per degree of the motion
    rotation_per_meter: float = 0.15  # degrees per m of the motion
    outlier_error: float = 3.0  # normalized; odometry drift stays below it
    min_evidence_error: float = 0.5  # normalized; supports a correction that removes it
    max_residual_ratio: float = 0.3  # of an error, that a correction may leave
    tie_margin: float = 0.15  # normalized; between the mean errors of equally good corrections
    min_outlier_fraction: float = 1 / 3  # of the moving pairs, if no correction fits
    min_registered_lead: float = 1.1  # a registered pose's overlap over the reported pose's
    min_overlap: float = 0.05  # ratio, of a corrected pose where registration fails
    min_overlap_lead: float = 1.6  # times the reported pose's overlap
    min_violation_lead: float = 2.0  # the reported pose's violation ratio over the corrected one's
    max_baseline: float = 50.0  # m; more distant scans that register may show similar places
    min_unit_distance: float = 20.0  # between some pair's poses, for mm or cm to be considered
    min_mount_rotation: float = 12.0  # degrees; less is odometry error


KEYFRAMES = KeyframeThresholds()
SEGMENTS = SegmentThresholds()
PLANES = PlaneThresholds()
GRAVITY = GravityThresholds()
LOOPS = LoopThresholds()
JOINS = JoinThresholds()
ORIGIN = OriginThresholds()
VALIDATION = ValidationThresholds()
