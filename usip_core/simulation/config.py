"""Decision thresholds of the simulator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SimulationThresholds:
    min_obstacle_height: float = 0.25  # m above ground; obstacle points block pasting
    max_obstacle_height: float = 2.0  # m above ground
    min_hit_count: int = 3  # returns that a pasted actor needs
    min_sensor_clearance: float = 0.5  # m between the sensor and a pasted actor
    max_cutout_offset: float = 0.7  # beam spacings between a ray and the cutout point that it hits
    max_resolution_ratio: float = 1.6  # between the beam spacings of similar sensors
    min_forward_cosine: float = 0.6  # of the azimuth of the points that a distant view keeps
    car_length_range: tuple[float, float] = (3.3, 5.6)  # m, for a mesh fitted to a cloud
    car_height_range: tuple[float, float] = (1.3, 2.1)  # m


THRESHOLDS = SimulationThresholds()
