"""Decision thresholds for generating training targets. The user's settings are in recipes.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KeypointThresholds:
    min_view_point_count: int = 32  # points in a view of the street model
    ego_radius: float = 3.0  # m; nearer points belong to the sensor's vehicle
    max_positive_distance: float = 0.7  # m between keypoints that correspond
    min_negative_distance: float = 2.0  # m between keypoints that do not
    street_suppression_radius: float = 1.0  # m
    street_refined_radius: float = 0.2  # m, for the refiner's soft repeatability
    min_registered_baseline: float = 2.0  # m between two real scans that form a pair
    max_registered_baseline: float = 16.0  # m
    min_local_point_count: int = 1000  # points in a scan of the local model
    min_local_overlap: float = 0.15  # fraction of a pair's nodes that correspond
    max_local_positive_distance: float = 0.7  # cells between nodes that correspond
    min_local_negative_distance: float = 1.5  # cells between nodes that do not
    local_suppression_radius: float = 0.6  # cells
    local_match_radius: float = 0.25  # cells, for the soft repeatability
    local_refined_radii: tuple[float, ...] = (0.3, 0.13)  # cells, likewise for the refiner


@dataclass(frozen=True)
class ObjectThresholds:
    label_margins: tuple[float, float] = (0.2, 0.08)  # m around a box: vehicles, people
    min_positive_fraction: float = 0.5  # of a positive proposal's points on one vehicle
    max_negative_fraction: float = 0.3  # of a negative proposal's points not on background
    max_positive_distance: float = 0.3  # box lengths from a person's center
    min_negative_distance: float = 0.55  # box lengths from a person's center
    max_unlabeled_fraction: float = 0.2  # of a negative person proposal's points
    min_object_logit: float = -2.0  # of a vote on an object, when proposals are sampled
    max_person_group_length: float = 1.9  # m; a longer new class joins the vehicles' group
    max_dense_beam_spacing: float = 0.012  # rad; a denser scan can be rendered from elsewhere
    min_cutout_point_count: int = 15  # points
    min_cutout_height: float = 0.12  # m above the box's base; lower points are ground
    min_false_positive_distance: float = 0.8  # m from every labeled box
    min_median_range: float = 1.0  # m; a simulated indoor scan with less is obstructed
    max_indoor_range: float = 25.0  # m; a real scan with less counts as indoors


@dataclass(frozen=True)
class PseudoLabelThresholds:
    min_teacher_score: float = 0.1  # score
    min_mean_score: float = 0.8  # score over all views, for a car label
    min_ignore_score: float = 0.3  # score in any view, at which a car's points are no negatives
    min_rare_ignore_score: float = 0.8  # score, likewise for the other vehicles
    min_person_ignore_score: float = 0.88  # score, likewise; below it, most are posts
    max_teacher_range: float = 35.0  # m; beyond it, recall is too low to give negatives
    max_exact_range: float = 24.0  # m; within it, the mean box is about as good as a human label
    min_exact_yaw_cosine: float = 0.99  # between the views of an exact box
    view_cluster_radius: float = 0.9  # m between the views of one car
    parked_cluster_radius: float = 0.7  # m between the observations of a parked car
    min_parked_baseline: float = 12.0  # m between its viewpoints; excludes cars waiting at a light
    min_drive_scan_count: int = 10  # scans
    min_observation_count: int = 3  # scans that show a parked car or a clutter voxel
    max_clutter_vehicle_fraction: float = 0.2  # of a clutter voxel's observations
    min_unlabeled_fraction: float = 0.9  # of a pseudo-label's points outside human labels


KEYPOINT_THRESHOLDS = KeypointThresholds()
OBJECT_THRESHOLDS = ObjectThresholds()
PSEUDO_LABEL_THRESHOLDS = PseudoLabelThresholds()
