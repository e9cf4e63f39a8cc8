"""Beam patterns of LiDARs and depth cameras. The sensor frame is x forward and z up."""

from dataclasses import dataclass

import numpy as np

from usip_core.arrays import Floats


@dataclass(frozen=True)
class Sensor:
    """A spinning LiDAR."""

    elevations: tuple[float, ...]  # degrees, one per beam
    columns: int  # firings per revolution
    height: float = 1.73  # m above ground
    noise: float = 0.015  # m, standard deviation of a range
    max_range: float = 80.0  # m

    def directions(self) -> Floats:
        """Return (beams * columns, 3) unit vectors, beam by beam."""
        elevation = np.radians(self.elevations)[:, None]
        azimuth, radius = np.linspace(-np.pi, np.pi, self.columns, False), np.cos(elevation)
        xyz = radius * np.cos(azimuth), radius * np.sin(azimuth), np.sin(elevation)
        return np.stack(np.broadcast_arrays(*xyz), axis=-1, dtype=np.float32).reshape(-1, 3)

    def get_range_sigma(self, ranges: Floats) -> Floats | float:
        """Return the standard deviation of `ranges`, in m."""
        return self.noise


@dataclass(frozen=True)
class Livox:
    """A LiDAR with no rings: a rosette in a cone of `field` degrees, or a band if that is 360."""

    field: float = 70.0
    band: tuple[float, float] = (-7.0, 52.0)  # degrees of elevation
    rays: int = 24_000
    noise: float = 0.02  # m
    max_range: float = 80.0  # m

    def directions(self) -> Floats:
        """Return (rays, 3) unit vectors."""
        steps = np.arange(self.rays) + 0.5
        if self.field == 360:
            z = np.interp(steps, (0, self.rays), np.sin(np.radians(self.band)))
            xy = np.sqrt(1 - z * z) * np.exp(1j * np.pi * (1 + 5**0.5) * steps)
            return np.column_stack([xy.real, xy.imag, z]).astype(np.float32)
        # Two counter-rotating prisms deflect a row of six lasers.
        phases = steps // 6 / self.rays * 1400
        yz = (np.exp(1j * phases) + np.exp(-0.6397j * phases)) / 2 + 0.008j * (steps % 6)
        angles = np.abs(yz) * np.radians(self.field / 2)
        yz *= np.sin(angles) / np.abs(yz)
        return np.column_stack([np.cos(angles), yz.real, yz.imag]).astype(np.float32)

    def get_range_sigma(self, ranges: Floats) -> Floats | float:
        """Return the standard deviation of `ranges`, in m."""
        return self.noise


@dataclass(frozen=True)
class DepthCamera:
    field: float = 58.0  # degrees, horizontal field of view
    columns: int = 160
    noise: float = 0.0015  # m, at a range of 1 m
    max_range: float = 4.5  # m

    def directions(self) -> Floats:
        """Return (rows * columns, 3) unit vectors of a 4:3 pinhole image, row by row."""
        edge = np.tan(np.radians(self.field / 2))
        rows = np.linspace(edge, -edge, self.columns * 3 // 4) * 3 / 4
        y, z = np.meshgrid(np.linspace(edge, -edge, self.columns), rows)
        rays = np.stack([np.ones_like(y), y, z], axis=-1, dtype=np.float32).reshape(-1, 3)
        return rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def get_range_sigma(self, ranges: Floats) -> Floats | float:
        """Return (N,) standard deviations in m. Triangulation error is quadratic in range."""
        return self.noise * ranges**2


type AnySensor = Sensor | Livox | DepthCamera


def fan(top: float, bottom: float, beam_count: int) -> tuple[float, ...]:
    """Return `beam_count` evenly spaced elevations from `top` to `bottom`, in degrees."""
    return tuple(np.linspace(top, bottom, beam_count).tolist())


SENSORS = {
    "hdl64": Sensor(fan(2.0, -8.33, 32) + fan(-8.83, -24.33, 32), 2000),
    "hdl32": Sensor(fan(10.67, -30.67, 32), 2170, height=1.85),
    "vlp16": Sensor(fan(15, -15, 16), 1800, height=1.2),
    "os1-64": Sensor(fan(16.6, -16.6, 64), 1024, height=1.8, noise=0.025),
    "os1-128": Sensor(fan(22.5, -22.5, 128), 1024, height=1.8, noise=0.02),
}


def sample_named_lidar(rng: np.random.Generator) -> Sensor:
    """Return one of `SENSORS`, with perturbed elevations, mounting height and noise."""
    base = list(SENSORS.values())[rng.choice(len(SENSORS), p=[0.45, 0.17, 0.1, 0.18, 0.1])]
    elevations = np.array(base.elevations) + rng.normal(0, 0.05, len(base.elevations))
    height = base.height * rng.uniform(0.75, 1.2)
    return Sensor(tuple(elevations.tolist()), base.columns, height, rng.uniform(0.008, 0.035))


def sample_robot_lidar(rng: np.random.Generator) -> Sensor | Livox:
    """Return a pattern that is common on small robots: 16 or 32 beams, or a Livox."""
    variant, noise = rng.random(), rng.uniform(0.008, 0.03)
    if variant < 0.3:
        return Livox(360 if variant < 0.22 else 70, rays=int(rng.integers(15_000, 40_000)))
    top, beam_count = (15.0, 16) if variant < 0.75 else (rng.uniform(15, 45), 32)
    return Sensor(fan(top, -top, beam_count), int(rng.choice([1024, 1800])), noise=noise)


def sample_any_lidar(rng: np.random.Generator, is_indoors: bool) -> Sensor:
    """Return a named LiDAR or a random pattern: wide indoors, dense at the horizon outdoors."""
    if rng.random() < 0.55:
        return sample_named_lidar(rng)
    columns, noise = int(rng.choice([1024, 1800])), rng.uniform(0.008, 0.03)
    if is_indoors:
        top = rng.uniform(15, 45)
        return Sensor(fan(top, -top, int(rng.choice([32, 64, 96]))), columns, 1.0, noise)
    dense = fan(2, -6, int(rng.choice([25, 25, 49])))
    elevations = fan(rng.uniform(7, 15), 3, 5) + dense + fan(-7, -14, 8) + (-19.0, -25.0)
    return Sensor(elevations, 1800, rng.uniform(1.5, 2.2), noise)
