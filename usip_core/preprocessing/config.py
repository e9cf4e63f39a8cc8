"""The options that all consumers of scans share, and the thresholds of frame estimation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from usip_core.arrays import Floats
from usip_core.config import Config, option
from usip_core.errors import InputError

UP_AXES = ("x", "y", "z", "-x", "-y", "-z")
METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
MAX_RANGE_LIMIT = 300.0  # m; the upper bound of `max_range`
DEFAULT_MAX_RANGE = 60.0  # m; applies if `max_range` is 0 and the model states no range


def parse_origin(value: Any) -> str | tuple[float, ...]:
    """Return "auto" or (x, y, z), from "auto", three numbers or a string such as "3, 4, 9"."""
    if isinstance(value, str) and value == "auto":
        return value
    try:
        parts = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
        position = tuple(map(float, parts))
    except (TypeError, ValueError):
        position = ()
    if len(position) != 3 or not all(map(math.isfinite, position)):
        raise InputError(f"origin must be auto, or the three numbers x, y and z, got {value!r}")
    return position


@dataclass(frozen=True)
class RangeOptions(Config):
    min_range: float = option(
        1.0,
        "Minimum distance from the sensor (m). It excludes returns from the robot's body.",
        (0.0, 100.0),
    )
    max_range: float = option(
        0.0,
        "Maximum distance from the sensor (m). 0 uses each model's default: 60 for keypoints, and "
        "75 for objects.",
        (0.0, MAX_RANGE_LIMIT),
    )

    @property
    def effective_max_range(self) -> float:
        """`max_range` in m, or DEFAULT_MAX_RANGE if it is 0."""
        return self.max_range or DEFAULT_MAX_RANGE

    def check_consistency(self) -> None:
        if self.min_range >= (max_range := self.effective_max_range):
            raise InputError(f"min_range ({self.min_range}) must be below max_range ({max_range})")

    def scale_distances(self, scale: float) -> Self:
        """Return the options for a cloud enlarged by `scale`: non-default distances are scaled."""
        if scale == 1:
            return self
        overrides = {
            field.name: min(scale * getattr(self, field.name), field.metadata["limits"][1])
            for field in fields(self)
            if isinstance(field.default, float) and getattr(self, field.name) != field.default
        }
        if overrides.keys() & {"min_range", "max_range"}:
            overrides.setdefault("max_range", MAX_RANGE_LIMIT)
        return self.replace_fields(overrides)


@dataclass(frozen=True)
class FrameOptions(RangeOptions):
    """The options that a `PreprocessedScan` depends on. Stages that agree on them share one."""

    up: str = option(
        "auto",
        "The scans' up axis. auto assumes z unless the points clearly contradict it.",
        choices=("auto", *UP_AXES),
    )
    unit: str = option(
        "auto",
        "Length unit of the points and results. auto assumes meters unless the cloud is clearly "
        "in millimeters.",
        choices=("auto", *METERS_PER_UNIT),
    )
    origin: str | tuple[float, ...] = option(
        "auto",
        "The sensor's position x, y, z in the frame and unit of the points. auto assumes 0, 0, 0 "
        "unless the points clearly contradict it.",
        parse=parse_origin,
    )


@dataclass(frozen=True)
class ScanOptions(FrameOptions):
    precision: str = option(
        "auto",
        "The network's floating-point type. auto uses bfloat16 where that is faster. Coordinates "
        "always stay float32.",
        choices=("auto", "float32"),
        read_only=True,
    )


@dataclass(frozen=True)
class ObstacleOptions(Config):
    min_obstacle_height: float = option(
        0.15, "The height above the local ground (m) from which a point is an obstacle.", (0.0, 5.0)
    )
    max_obstacle_height: float = option(
        0.0, "The height (m) up to which it is one, such as the robot's. 0 is no limit.", (0.0, 5.0)
    )
    obstacle_voxel_size: float = option(
        0.1,
        "Keep one obstacle point per voxel of this width (m), 3 times as high. 0 keeps all.",
        (0.0, 10.0),
    )

    def check_consistency(self) -> None:
        if 0 < self.max_obstacle_height <= self.min_obstacle_height:
            raise InputError(
                f"max_obstacle_height ({self.max_obstacle_height}) must be 0 or above "
                f"min_obstacle_height ({self.min_obstacle_height})"
            )


class ScanKeywords(TypedDict, total=False):
    min_range: float
    max_range: float
    up: str
    unit: str
    origin: str | Sequence[float] | Floats
    precision: str


@dataclass(frozen=True)
class ScaleThresholds:
    """Millimeter detection, close-range enlargement and street classification."""

    min_millimeter_extent: float = 100.0  # units; median distance from the origin and the center
    min_millimeter_spacing: float = 1.0  # units between neighboring points
    max_near_fraction: float = 0.01  # of a millimeter cloud, within DEFAULT_MAX_RANGE units
    min_unambiguous_range: float = 3000.0  # units; a lower median range may be centimeters
    max_close_range: float = 2.0  # m that hold 90 % of a cloud that is enlarged
    min_scene_voxel_count: int = 120  # 0.5 m voxels (30 m²) beyond that range, to prevent it
    min_street_point_count: int = 7000
    street_far_range: float = 15.0  # m
    min_street_far_fraction: float = 0.03  # of the points, beyond street_far_range
    min_ground_depth: float = 0.15  # m below the sensor
    min_street_ground_fraction: float = 0.1  # of the points, below min_ground_depth
    max_street_overhead_fraction: float = 0.06  # of the points; more lie overhead only under a roof
    min_ceiling_height: float = 0.6  # m above the sensor
    ceiling_thickness: float = 0.2  # m
    min_ceiling_upper_fraction: float = 0.25  # of the points above min_ceiling_height
    min_ceiling_fraction: float = 0.02  # of all points


@dataclass(frozen=True)
class LevelingThresholds:
    """The ground plane and the up axis."""

    min_point_count: int = 200
    max_inlier_distance: float = 0.15  # m from the plane
    min_off_plane_distance: float = 0.4  # m, at which a point is clearly above or below the plane
    min_plane_deviation: float = 1.0  # m; standard deviation along a tilted plane's short axis
    min_surface_contrast: float = 2.5  # inlier count, over the count in a parallel slab
    min_fraction: float = 0.1  # of inliers, for any ground plane
    min_inverted_fraction: float = 0.18  # for an inverted one with no surface contrast
    min_conclusive_fraction: float = 0.25  # for one that rules out an inverted sensor
    min_level_sample_count: int = 140  # of 384 at one height, which makes RANSAC unnecessary
    max_level_tilt: float = 3.0  # degrees that are left uncorrected; the networks tolerate them
    max_axis_deviation: float = 25.0  # degrees; a nearer spin axis snaps to a coordinate axis
    max_tilt: float = 35.0  # degrees from the assumed up direction, in the first search
    max_steep_tilt: float = 60.0  # degrees, in the second search
    min_tilt_gain: float = 1.5  # a tilted plane's score over a level one's; rejects embankments
    max_spin_axis_ratio: float = 0.35  # the rays' variance along the spin axis, over that across
    min_ray_spread: float = 0.1  # variance of unit rays on their second axis; about a 65° fan
    min_optical_cosine: float = 0.7  # mean z of the unit rays in a camera's optical frame
    min_outdoor_range: float = 12.0  # m; the 95th percentile of the ranges
    min_open_deviation: float = 1.25  # m along open ground's short axis; a tunnel roof has less
    max_sensor_height: float = 3.5  # m; a more distant plane may be a ceiling
    max_floor_span: float = 0.03  # m in height, of the lowest points on a floor
    min_room_height: float = 2.0  # m


@dataclass(frozen=True)
class OriginThresholds:
    """The sensor's position, and merged maps."""

    max_sensor_offset: float = 0.5  # m that count as 0; KITTI's lasers are 0.2 m above its origin
    min_depth_jump: float = 0.5  # m across a depth edge
    max_depth_jump: float = 500.0  # m; a larger jump is an outlier
    min_jump_ratio: float = 6.0  # a depth jump, over the steps before and after it
    min_edge_count_to_confirm: int = 12  # depth edges that confirm the frame's origin
    min_edge_count_to_override: int = 60  # depth edges that may override it
    max_edge_angle: float = 0.01  # rad between a depth edge's two rays
    min_residual_scale: float = 0.15  # m
    max_residual_scale: float = 1.0  # m
    min_inlier_fraction: float = 0.55  # of the depth edges
    small_offset: float = 3.0  # m; in a downsampled cloud, spurious intersections lie this near
    min_small_offset_inlier_fraction: float = 0.72
    min_ray_spread: float = 0.1  # about a 65° fan; a narrower one leaves the range unobservable
    max_step_angle: float = 0.013  # rad; the azimuth step of a sensor with 480 columns
    min_sweep_translation: float = 0.2  # m; a smaller estimate counts as a static sensor
    min_outside_range: float = 15.0  # m from an origin outside the cloud to 90 % of the points
    min_outside_ratio: float = 4.0  # that distance, over the same one from the cloud's center
    max_ground_height: float = 0.2  # m
    min_map_fraction: float = 0.02  # of the points, beyond the maximum range
    min_map_point_count: int = 2000  # beyond the maximum range
    min_map_block_count: int = 12  # covered blocks of 5 m x 5 m beyond the maximum range
    min_block_coverage: float = 0.9  # of a block's 1 m cells
    min_tile_point_count: int = 100
    max_map_range: float = 1e6  # m from a map's origin; farther points are outliers


@dataclass(frozen=True)
class StreamThresholds:
    """Hysteresis of a stream's frame."""

    confirmation_scan_count: int = 4  # scans that confirm a value, or replace an unconfirmed one
    rescale_scan_count: int = 30  # consecutive scans that replace a confirmed scale or cell size
    max_up_angle: float = 35.0  # degrees between two directions that count as one up axis
    max_cell_ratio: float = 1.7  # between two cell sizes that count as equal


SCALE_THRESHOLDS = ScaleThresholds()
LEVELING_THRESHOLDS = LevelingThresholds()
ORIGIN_THRESHOLDS = OriginThresholds()
STREAM_THRESHOLDS = StreamThresholds()
