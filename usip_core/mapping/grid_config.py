"""The options and decision thresholds of a map's occupancy grid and exported cloud."""

import math
from dataclasses import dataclass

from usip_core.config import Config, option
from usip_core.errors import InputError


@dataclass(frozen=True)
class GridOptions(Config):
    resolution: float = option(0.05, "The side of a grid cell (m).", (0.02, 5.0))
    min_height: float = option(
        0.15,
        "The height above the local ground (m) from which a point is an obstacle.",
        (0.0, 10.0),
    )
    max_height: float = option(
        2.0, "The height above the local ground (m) up to which it is one.", (0.1, 5.0)
    )
    ray_range: float = option(25.0, "The range (m) up to which a scan marks cells.", (1.0, 60.0))
    min_z: float = option(-math.inf, "Skip keyframes below this z (m), to select a floor.")
    max_z: float = option(math.inf, "Skip keyframes above this z (m).")

    def check_consistency(self) -> None:
        if self.min_height >= self.max_height:
            raise InputError(
                f"min_height ({self.min_height}) must be below max_height ({self.max_height})"
            )


@dataclass(frozen=True)
class CloudOptions(Config):
    voxel_size: float = option(0.05, "Keep one point per voxel of this side (m).", (0.01, 10.0))


@dataclass(frozen=True)
class GridThresholds:
    max_cell_count: int = 500_000_000  # cells; 1.1 km squared at 5 cm
    max_tilt: float = 35.0  # degrees between the map's z and the keyframes' mean up axis
    max_scan_tilt: float = 1.0  # degrees; the error of a scan's pose within its record
    record_radius: float = 1.5  # median distances between records, up to a keyframe they cover
    max_plane_height: float = 0.1  # m above the ground, of the points that give its plane
    max_ray_gap: float = 0.3  # m between two rays of a scan; the cells between them are free
    max_ground_gap: float = 0.8  # m; the same between the ground points of a merged cloud
    hit_radius: float = 0.1  # m, within which another scan's point confirms an obstacle
    miss_margin: float = 0.15  # m that a ray must continue behind an obstacle to contradict it
    min_miss_offset: float = 0.1  # m; rays must also pass on both sides, from this offset
    max_miss_offset: float = 0.25  # m; up to this one
    min_hit_ratio: float = 1.0  # confirming scans per contradicting scan, of a static obstacle
    thin_miss_weight: float = 0.25  # of a contradiction, if the obstacle lies in one slice
    min_crossing_count: int = 4  # scans that cross the cell of an outlier, which none confirms
    vote_sharing_size: float = 0.5  # m; the side of the squares whose columns share votes
    max_body_range: float = 2.5  # m from the sensor, of the robot's body or its operator
    max_body_size: float = 2.0  # m along x and y
    body_cell_size: float = 0.15  # m; adjacent cells of this side form a cluster
    path_radius: float = 0.2  # m around the sensor's path, in which such a cluster is the body
    max_voter_count: int = 64  # scans that test one scan's obstacles
    max_dynamic_height: float = 4.5  # m above the ground, of points that the cloud may omit


GRID = GridThresholds()
