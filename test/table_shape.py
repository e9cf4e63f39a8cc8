"""A procedural shape for the tests of completion."""

import numpy as np

from usip_core.completion.partial_shapes import VIEWPOINTS, split_by_holes
from usip_core.geometry import compute_bounding_sphere


def make_table():
    """Return (2048, 3) points of a top on four legs, in ShapeNet's frame."""
    rng = np.random.default_rng(0)
    top = rng.uniform((-0.5, 0.28, -0.8), (0.5, 0.3, 0.8), (1448, 3))
    positions = [(x, 0, z) for x in (-0.42, 0.42) for z in (-0.7, 0.7)]
    legs = [rng.uniform((-0.02, -0.5, -0.02), (0.02, 0.28, 0.02), (150, 3)) + p for p in positions]
    points = rng.permutation(np.concatenate([top, *legs]))
    center, radius = compute_bounding_sphere(points)
    return ((points - center) / radius).astype(np.float32)


def make_partial_table(missing_count=512):
    """Return the table without a hole of `missing_count` points, and the hole's points."""
    partial, missing = split_by_holes(make_table()[None], np.array(VIEWPOINTS[1:2]), missing_count)
    return partial[0], missing[0]
