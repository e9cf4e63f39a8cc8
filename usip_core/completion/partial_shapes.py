"""Makes partial shapes from complete ones: by PF-Net's holes, or by a depth camera's view."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from usip_core import ops
from usip_core.arrays import Floats

VIEWPOINTS = ((1.0, 0.0, 0.0), (0.0, 0.0, 1.0), (1.0, 0.0, 1.0), (-1.0, 0.0, 0.0), (-1.0, 1.0, 0.0))

_IMAGE_SIZE = 96  # pixels
_MIN_IMAGE_SPAN = 2.3  # at the shape's distance; larger for sparse shapes
_FAR_DEPTH = 100.0
_CAMERA_DISTANCES = (2.5, 5.0)
_CAMERA_ELEVATIONS = (math.radians(-10), math.radians(55))


def sample_viewpoints(count: int, rng: np.random.Generator) -> Floats:
    """Return (count, 3) points, uniform on the unit sphere."""
    directions = rng.standard_normal((count, 3), np.float32)
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def compute_outside_hole_mask(shapes: Tensor, viewpoints: Tensor, counts: Tensor) -> Tensor:
    """Return a (B, N) mask, false for the (B,) `counts` points nearest the (B, 3) `viewpoints`."""
    order = (shapes - viewpoints[:, None]).square().sum(dim=2).argsort(dim=1)
    is_far = torch.arange(shapes.shape[1], device=shapes.device) >= counts[:, None]
    return torch.empty_like(is_far).scatter_(1, order, is_far)


def split_by_holes(shapes: Floats, viewpoints: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the (B, N - count, 3) partial shapes, and the (B, count, 3) points of the holes."""
    counts = torch.full((len(shapes),), count)
    mask = compute_outside_hole_mask(torch.tensor(shapes), torch.tensor(viewpoints), counts).numpy()
    return shapes[mask].reshape(len(shapes), -1, 3), shapes[~mask].reshape(len(shapes), -1, 3)


def compute_camera_positions(samples: Tensor) -> Tensor:
    """Return (B, 3) positions around and mostly above the unit ball, from (B, 3) in [0, 1]."""
    distance, elevation = (
        lower + (upper - lower) * samples[:, column]
        for column, (lower, upper) in enumerate((_CAMERA_DISTANCES, _CAMERA_ELEVATIONS))
    )
    azimuth, cosine = 2 * math.pi * samples[:, 2], elevation.cos()
    direction = torch.stack([cosine * azimuth.cos(), elevation.sin(), cosine * azimuth.sin()], 1)
    return distance[:, None] * direction


class DepthImage(NamedTuple):
    """What a camera sees, for each of the (B, N) points."""

    is_visible: Tensor
    coordinates: Tensor  # (B, N, 2) in the image plane through the origin
    background_depths: Tensor  # how far behind the point the farthest adjacent pixel lies


def compute_visibility_mask(shapes: Tensor, cameras: Tensor) -> Tensor:
    """Return a (B, N) mask of the points, in random order, that the (B, 3) `cameras` see."""
    return render_depth_image(shapes, cameras).is_visible


def render_depth_image(
    shapes: Tensor, cameras: Tensor, spacing: Tensor | None = None
) -> DepthImage:
    """Return the view of (B, N, 3) points, in random order, from (B, 3) `cameras`.

    spacing: the result of `estimate_point_spacing`, if the caller has it.
    """
    forward = -functional.normalize(cameras, dim=1)
    right = functional.normalize(torch.stack([forward[:, 2], 0 * forward[:, 1], -forward[:, 0]], 1))
    axes = torch.stack([right, torch.linalg.cross(forward, right), forward], dim=1)
    xy, depth = ((shapes - cameras[:, None]) @ axes.mT).split(2, dim=2)

    spacing = estimate_point_spacing(shapes) if spacing is None else spacing
    pixel_size = (0.9 * spacing).clamp(min=_MIN_IMAGE_SPAN / _IMAGE_SIZE)
    coordinates = xy / depth * cameras.norm(dim=1)[:, None, None]
    u, v = (
        (coordinates / pixel_size + _IMAGE_SIZE / 2).long().clamp(0, _IMAGE_SIZE - 1).unbind(dim=2)
    )
    pixels, depth = u * _IMAGE_SIZE + v, depth[..., 0]
    z_buffer = depth.new_full((len(shapes), _IMAGE_SIZE**2), _FAR_DEPTH)
    image = z_buffer.scatter_reduce(1, pixels, depth, "amin").view(-1, 1, _IMAGE_SIZE, _IMAGE_SIZE)
    # Morphological closing fills the pixels between points, and preserves slopes and silhouettes.
    closed = _dilate_image(-_dilate_image(-image))
    is_visible = depth < closed.flatten(1).gather(1, pixels) + spacing[..., 0]
    background = _dilate_image(closed).flatten(1).gather(1, pixels)
    return DepthImage(is_visible, coordinates, background - depth)


def _dilate_image(image: Tensor) -> Tensor:
    """Return the 3x3 maxima. On a CPU, `max_pool2d` is slower for one channel."""
    padded = functional.pad(image, (1, 1, 1, 1), value=-math.inf)
    rows = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
    return rows[..., :-2, :].maximum(rows[..., 1:-1, :]).maximum(rows[..., 2:, :])


def estimate_point_spacing(shapes: Tensor) -> Tensor:
    """Return the (B, 1, 1) square root of the surface area per point."""
    queries, k = shapes[:, :64], 4
    neighbors = ops.gather_rows(shapes, ops.find_k_nearest(queries, shapes, 1 + k)[..., -1])
    areas = math.pi * (neighbors - queries).square().sum(dim=2, keepdim=True) / k
    return areas.mean(dim=1, keepdim=True).sqrt()
