"""A small built-in scan for warm-up and device self-tests. It needs no file or simulator."""

import functools

import numpy as np

from usip_core.arrays import Floats

_GROUND_Z = -1.7
# Each model is a list of boxes, given by their minimum and maximum corners.
_CAR = np.array([((-2.1, -0.85, 0.25), (2.1, 0.85, 0.9)), ((-1.6, -0.7, 0.9), (0.8, 0.7, 1.45))])
_POLE = np.array([((-0.12, -0.12, 0), (0.12, 0.12, 5))])
_HOUSE = np.array([((-3, -1, 0), (3, 1, 5))])
_INSTANCES = (
    (_CAR, [(7, -4), (-6, 4)]),
    (_POLE, [(4, 6), (10, 4), (-3, -6), (-11, -3), (13, -1), (0, 8), (-13, 2), (3, -8)]),
    (_HOUSE, [(9, 10), (-8, -10)]),
)


@functools.cache
def make_example_scan(beams: int = 28, columns: int = 600) -> Floats:
    """Return (N, 3) points of cars, poles, houses and ground within 18 m, in the sensor frame."""
    models = [model + (x, y, _GROUND_Z) for model, positions in _INSTANCES for x, y in positions]
    ground = np.array([[(-30, -30, _GROUND_Z - 1), (30, 30, _GROUND_Z)]])
    elevations = np.radians(np.linspace(-20.1, 6, beams))
    elevation, azimuth = np.meshgrid(elevations, np.linspace(0.01, 6.27, columns))
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=-1).reshape(-1, 3)
    ranges = np.full(len(rays), np.inf)
    for box in np.concatenate([*models, ground]):
        slabs = box[:, None] / rays
        near, far = slabs.min(axis=0).max(axis=1), slabs.max(axis=0).min(axis=1)
        ranges = np.where((near > 0) & (near < far), np.minimum(ranges, near), ranges)
    ranges += np.random.default_rng(0).normal(0, 0.01, len(rays))
    return (rays * ranges[:, None])[ranges < 18].astype(np.float32)
