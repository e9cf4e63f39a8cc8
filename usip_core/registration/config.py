"""The options and decision thresholds of registration.

A length in cells scales with the scene. For the street model a cell is 1 m in keypoint matching
and STREET_CELL in geometric verification.
"""

from dataclasses import dataclass
from pathlib import Path

from usip_core.config import option
from usip_core.keypoints.config import KeypointKeywords, KeypointOptions

QUERY_KEYPOINT_COUNT = 512
LOCAL_QUERY_KEYPOINT_COUNT = 1280
STREET_CELL = 1.5  # m


@dataclass(frozen=True)
class RegisterOptions(KeypointOptions):
    refine: bool = option(True, "Refine the pose by point-to-plane ICP on the full scans.")


class MatchKeywords(KeypointKeywords, total=False):
    local_weights: str | Path
    descriptor_weights: str | Path


class RegisterKeywords(MatchKeywords, total=False):
    refine: bool


@dataclass(frozen=True)
class MatchingThresholds:
    min_keypoint_count: int = 30  # per scan
    max_length_difference: float = 0.6  # cells; between the spans of two compatible matches
    min_span: float = 3.0  # cells; closer matches constrain no direction
    max_inlier_distance: float = 1.0  # cells
    min_inlier_count: int = 5  # correspondences per hypothesis
    # A street's keypoints are nearly coplanar, so upside down they would fit a mirrored scene.
    min_street_up_cosine: float = 0.3  # between the two z axes
    min_street_support: int = 28  # mutual inliers that one hypothesis needs for verification
    min_local_inlier_count: int = 35  # the same for the local model, of all inliers
    min_refinement_similarity: float = 0.35  # descriptor cosine
    min_refinement_inlier_count: int = 20  # keypoints


@dataclass(frozen=True)
class VerificationThresholds:
    max_plane_distance: float = 0.12  # cells; of a surface inlier
    max_point_distance: float = 0.8  # cells; of a surface inlier
    free_space_margin: float = 0.5  # cells that a ray must extend beyond a point
    max_patch_radius: float = 0.95  # cells; of a densely sampled neighborhood
    min_local_inlier_count: int = 55  # correspondences
    min_local_support: int = 11  # mutual inliers
    strong_support: int = 25  # mutual inliers
    min_overlap: float = 0.15  # ratio
    max_violations: tuple[float, ...] = (0.035, 0.11, 0.15)  # ratio, by the strength of evidence
    max_local_change: float = 0.026  # violation ratio times overlap
    min_distinct_distance: float = 1.2  # cells; RMS displacement of the points between two poses
    min_periodic_overlap: float = 0.3  # ratio of a shifted top view's overlap to the unshifted
    # A competing pose is seen from farther away, so it needs only this ratio of the best overlap.
    competitor_overlap: float = 0.7  # ratio
    matched_competitor_overlap: float = 0.45  # ratio, with matched_competitor_inliers
    matched_competitor_inliers: float = 0.3  # ratio of the best pose's inlier count
    periodic_competitor_overlap: float = 0.38  # ratio, for a periodic shift
    max_periodic_overlap: float = 0.6  # ratio; shared scan lines inflate the best pose's overlap
    competitor_violation_factor: float = 1.5  # times the best pose's violation ratio
    competitor_violation_margin: float = 0.006  # ratio
    min_static_violation_count: int = 6  # points that must contradict every perturbation
    min_static_violation_fraction: float = 0.045  # of all the points that contradict it
    movable_violation_count: int = 60  # points, from which movable objects constrain the pose
    min_facing_point_count: int = 12  # on dense planes that face the weakest direction
    min_travel: float = 1.5  # cells along the weakest direction, for keypoints to constrain it
    min_static_inlier_fraction: float = 0.4  # of those keypoints
    min_inlier_lead: float = 2.0  # times any other hypothesis's inliers, without surfaces
    max_corridor_score: float = 0.8  # Keypoints.corridor, without surfaces
    max_same_translation: float = 3.0  # cells; between results for two tiles or keyframes
    max_same_rotation: float = 10.0  # degrees
    min_support_lead: float = 1.5  # times the support of a result with another pose
    max_icp_translation: float = 0.4  # cells that the final ICP may move the pose
    max_icp_rotation: float = 2.0  # degrees


@dataclass(frozen=True)
class MovableThresholds:
    min_cell: float = 0.3  # m; in a smaller scene, vehicle-sized objects are furniture
    min_cluster_height: float = 0.3  # m above the ground, of the points that are clustered
    max_cluster_height: float = 2.2  # m
    max_height: float = 4.3  # m
    min_length: float = 1.1  # m; posts and trunks are thinner than a vehicle's rear
    max_length: float = 20.0  # m
    max_width: float = 3.4  # m
    min_merged_width: float = 2.2  # m, at any length: a vehicle clustered with a barrier
    max_merged_width: float = 4.6  # m


@dataclass(frozen=True)
class IcpThresholds:
    coarse_distance: float = 8.0  # voxels; the correspondence distance after a coarse guess
    default_distance: float = 2.5  # voxels
    fine_distance: float = 1.25  # voxels; also the inlier distance
    sufficient_overlap: float = 0.8  # ratio, below which a pass at fine_distance follows
    min_normal_cosine: float = 0.9  # between the two normals of a plane correspondence
    min_facing_cosine: float = 0.4  # between a normal and a direction that it constrains
    weak_eigenvalue: float = 0.05  # of the normals' scatter matrix, whose trace is 1
    min_facing_point_count: int = 3  # on dense patches, to constrain such a weak direction
    max_patch_radius: float = 2.2  # voxels; of a dense patch


MATCHING = MatchingThresholds()
VERIFICATION = VerificationThresholds()
MOVABLE = MovableThresholds()
ICP = IcpThresholds()
