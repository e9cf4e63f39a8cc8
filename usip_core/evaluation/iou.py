"""The intersection over union of upright boxes."""

import numpy as np

from usip_core.arrays import Floats
from usip_core.geometry import compute_box_corners, rotate_z


def compute_bev_iou(a: Floats, b: Floats) -> float:
    """Return the bird's-eye-view IoU of two (7,) boxes in one frame."""
    intersection = _compute_intersection_area(a, b)
    return float(intersection / (a[3] * a[4] + b[3] * b[4] - intersection))


def compute_3d_iou(a: Floats, b: Floats) -> float:
    """Return the volumetric IoU of two (7,) boxes in one frame."""
    height = min((a[5] + b[5]) / 2 - abs(a[2] - b[2]), a[5], b[5])
    intersection = _compute_intersection_area(a, b) * max(height, 0)
    return float(intersection / (a[3:6].prod() + b[3:6].prod() - intersection))


def _compute_intersection_area(a: Floats, b: Floats) -> float:
    """Sutherland-Hodgman clipping of `a` in the frame of `b`, with vertices as complex numbers."""
    if np.hypot(*(a - b)[:2]) > (np.hypot(*a[3:5]) + np.hypot(*b[3:5])) / 2:
        return 0.0
    corners = rotate_z(compute_box_corners(a.astype(float))[[0, 2, 6, 4]] - b[:3], -b[6])
    polygon = [complex(x, y) for x, y, _ in corners]
    for side in 2 * (b[3] / 2, b[4] / 2):
        inside = []
        for start, end in zip(polygon, polygon[1:] + polygon[:1], strict=True):
            if start.real <= side:
                inside.append(start)
            if (start.real <= side) != (end.real <= side):
                inside.append(start + (end - start) * (side - start.real) / (end.real - start.real))
        polygon = [1j * vertex for vertex in inside]
    edges = zip(polygon, polygon[1:] + polygon[:1], strict=True)
    return abs(sum((start.conjugate() * end).imag for start, end in edges)) / 2
