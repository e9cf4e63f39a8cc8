"""The options and the parameters of the odometry."""

from dataclasses import dataclass

from usip_core.config import option
from usip_core.preprocessing.config import FrameOptions


@dataclass(frozen=True)
class OdometryOptions(FrameOptions):
    deskew: str = option(
        "auto",
        "Correct a scan's motion distortion by its point times. auto does so unless the scans "
        "register better without, as those that a driver has deskewed do.",
        choices=("auto", "on", "off"),
    )


@dataclass(frozen=True)
class OdometryConfig:
    """A voxel is the sweep's resolution. An overlap is the fraction of its points on the map."""

    # Process noise. The first two are lower bounds on what the filter learns from the motion.
    acceleration_noise: float = 1.0  # m/s²/√Hz
    angular_acceleration_noise: float = 0.3  # rad/s²/√Hz
    wheel_noise: float = 0.1  # m/√m of the robot's own odometry
    gyroscope_noise: float = 0.003  # rad/s/√Hz, including vibration and timing errors
    accelerometer_noise: float = 0.05  # m/s²/√Hz, likewise
    # Measurement noise.
    point_noise: float = 0.1  # voxels; a lower bound on the thickness of a surface
    normal_noise_factor: float = 0.2  # on a normal's variance, in a lenient update
    information_factor: float = 2.2  # on the Hessian; calibrated on simulated drives
    # Position and rotation covariances that the map inherits while its view is replaced once.
    drift_factors: tuple[float, float] = (0.1, 2.8)
    # Acceptance of an update.
    innovation_gate: float = 27.9  # chi-square: the 99.99 % quantile for 6 degrees of freedom
    min_overlap_ratio: float = 0.45  # of the mean overlap; below it an update is rejected
    retry_overlap_ratio: float = 0.8  # of the mean overlap; below it other priors are tried
    max_lost_scan_count: int = 3  # consecutive rejected scans before the local map restarts
    max_map_point_count: int = 40_000  # points


@dataclass(frozen=True)
class MotionThresholds:
    """They tell the sensor's motion from that of scan lines and traffic, which move with it."""

    min_speed: float = 2.0  # m/s; a lower one needs a strict update, with vehicles masked
    min_dense_point_count: int = 4000  # points; a sparser scan shows no scan lines or vehicles
    missed_vehicle_ratio: float = 0.025  # of the vehicles' constraint, which the rest must exceed
    min_facing_fraction: float = 0.025  # of a sweep, on the static clusters that confirm a stop
    min_static_overlap: float = 0.9  # ratio of their overlap to that of all points


CONFIG = OdometryConfig()
MOTION = MotionThresholds()
