"""The decision thresholds of the evaluation protocols. Published figures depend on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvaluationThresholds:
    match_radius: float = 0.5  # m between two keypoints that count as repeated
    suppression_radius: float = 1.0  # m, of the non-maximum suppression of keypoints
    min_kitti_baseline: float = 4.0  # m between the scans of a KITTI pair
    loose_pose_error: tuple[float, float] = (2.0, 5.0)  # m, degrees; the literature's tolerance
    strict_pose_error: tuple[float, float] = (0.3, 3.0)  # m, degrees
    wrong_pose_error: tuple[float, float] = (1.0, 5.0)  # m, degrees; above it a pose is wrong
    wrong_deviation_count: float = 4.0  # standard deviations that a wrong tracked pose exceeds
    recovery_scan_count: int = 5  # scans from a start or a fault on that count as disturbed
    chi_squared_3d: float = 7.81  # 95 % quantile, 3 degrees of freedom
    chi_squared_6d: float = 12.59  # 95 % quantile, 6 degrees of freedom
    min_query_distance: float = 2.0  # m from a localization query to every keyframe
    max_revisit_distance: float = 3.0  # m between a revisit and the first pass
    min_revisit_path_length: float = 25.0  # m traveled between them
    spurious_distance: float = 0.1  # unit-ball radii from a generated point to a complete shape
    max_spurious_fraction: float = 0.05  # of generated points; more make a spurious part
    min_match_iou: float = 0.25  # IoU from which a box counts as detecting an object
    min_ranked_score: float = 0.05  # lowest score that average precision ranks
    min_car_point_count: int = 100  # points of an evaluated car
    max_recall_range: float = 30.0  # m
    min_labeled_fraction: float = 0.8  # of a detection's points, for it to count in precision
    inside_margin: float = 0.2  # m around a labeled box, for generated points
    label_margin: float = 0.15  # m around a labeled box, for measured points
    max_ground_height: float = 0.2  # m above the bottom of a labeled box
    ray_radius: float = 0.05  # m from a ray to a point that it passes through
    min_ray_overshoot: float = 0.3  # m from that point to the ray's return
    min_track_age: int = 5  # scans, from which a track's velocity is evaluated
    max_parked_speed: float = 0.5  # m/s
    min_passed_distance: float = 8.0  # m from a passed car to both ends of a simulated drive
    max_lateral_distance: float = 12.0  # m from a passed car to the lane
    min_passed_iou: float = 0.4  # bird's-eye-view IoU of a passed car with its track
    # The remaining fields belong to the geometric vehicle baselines.
    max_voxel_offset: float = 0.15  # m per axis from a point to the voxel whose cluster it joins
    min_cluster_point_count: int = 30  # points
    cluster_diagonals: tuple[float, float] = (1.3, 6.5)  # m; limits of a car's footprint diagonal
    cluster_heights: tuple[float, float] = (0.7, 2.3)  # m; limits of a car's height
    min_flank_length: float = 2.3  # m; a shorter side is a car's front or rear


THRESHOLDS = EvaluationThresholds()
