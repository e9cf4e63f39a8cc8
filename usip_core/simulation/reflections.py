"""Specular reflections on a wet road, which add mirror images of objects below the ground."""

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats


def add_ground_reflections(
    points: Floats, boxes: Floats, fraction: float, rng: np.random.Generator
) -> Floats:
    """Return (N, 3) `points`, then `fraction` of those in (B, 7) `boxes`, mirrored in each base."""
    box_indices, _ = ops.assign_points_to_boxes(points, boxes, 0.1)
    indices = np.flatnonzero(box_indices >= 0)
    indices = indices[rng.random(len(indices)) < fraction]
    mirrored, base_heights = points[indices], boxes[:, 2] - boxes[:, 5] / 2
    mirrored[:, 2] = 2 * base_heights[box_indices[indices]] - mirrored[:, 2]
    return np.concatenate([points, mirrored])
