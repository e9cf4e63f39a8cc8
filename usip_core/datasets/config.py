"""Decision thresholds of the dataset readers, and what a user states about a set of labels."""

from dataclasses import dataclass

from usip_core.config import Config, option
from usip_core.labels import parse_labels


@dataclass(frozen=True)
class DatasetThresholds:
    min_box_height: float = 25.0  # px; this and the next two define KITTI's moderate difficulty
    max_truncation: float = 0.3  # fraction of the box outside the image
    max_occlusion: int = 1  # KITTI's level
    min_ignored_depth: float = 25.0  # m; objects in front of a DontCare region are labeled
    min_box_side: float = 0.01  # m
    max_box_side: float = 60.0  # m; longer than a tram
    max_box_range: float = 10_000.0  # m; a farther box is not in its scan's frame
    max_camera_azimuth: float = 60.0  # degrees from the x axis
    min_camera_fraction: float = 0.9  # of the boxes within that azimuth, in a camera's view
    max_pair_distance: float = 10.0  # m between the scans of a KITTI odometry pair
    max_rotation_error: float = 0.01  # largest deviation of R @ R.T from the identity
    min_shape_point_count: int = 32  # points


THRESHOLDS = DatasetThresholds()


@dataclass(frozen=True)
class LabelSettings(Config):
    """The content of a directory's `labels.yaml`."""

    field_of_view: float = option(
        0.0, "Width of the labeled sector, in degrees; 0 is not stated.", (0.0, 360.0)
    )
    heading: float = option(0.0, "Azimuth of the sector's center, in degrees.", (-360.0, 360.0))
    max_range: float = option(50.0, "Range of the labeled sector, in meters.", (1.0, 1000.0))
    min_points: int = option(20, "Minimum point count of an evaluated box.", (0, 1_000_000))
    complete_labels: tuple[str, ...] = option(
        (), "Classes of which every object in the sector has a box.", parse=parse_labels
    )
    loose_boxes: bool = option(False, "Learn classes from these boxes, but not sizes or yaws.")
