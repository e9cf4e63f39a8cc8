"""Dense outer surfaces of shapes, from which depth views are rendered."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.completion.partial_shapes import estimate_point_spacing, render_depth_image
from usip_core.geometry import compute_bounding_sphere
from usip_core.simulation.meshes import Mesh, sample_surface
from usip_core.training.shape_samples import sort_true_first

DENSE_POINT_COUNT = 8192
_CANDIDATE_COUNT = 12288  # before the inner surfaces are removed
_NEIGHBOR_COUNT = 7
_CAMERA_DISTANCE = 6.0  # radii
_CHUNK_SIZE = 128


def sample_meshes(meshes: Iterable[Mesh], rng: np.random.Generator) -> Floats:
    """Return (S, N, 3) points in ShapeNet's frame, of meshes that face +x with z up."""
    shapes = []
    for mesh in meshes:
        points = sample_surface(mesh, _CANDIDATE_COUNT, rng)[:, [0, 2, 1]] * (1, 1, -1)
        center, radius = compute_bounding_sphere(points)
        shapes.append(((points - center) / radius).astype(np.float16))
    return np.array(shapes, np.float16).reshape(-1, _CANDIDATE_COUNT, 3)


def build_dense_shapes(shapes: Floats, device: torch.device) -> Tensor:
    """Return (S, DENSE_POINT_COUNT, 3) float16 points of (S, N, 3) `shapes`, on `device`."""
    chunks = [torch.empty(0, DENSE_POINT_COUNT, 3, dtype=torch.float16, device=device)]
    for start in range(0, len(shapes), _CHUNK_SIZE):
        chunk = torch.from_numpy(shapes[start : start + _CHUNK_SIZE]).to(device).float()
        if chunk.shape[1] < _CANDIDATE_COUNT:
            chunk = _interpolate_points(chunk)
        chunks.append(_remove_inner_surfaces(chunk).half())
    return torch.cat(chunks)


def _interpolate_points(shapes: Tensor) -> Tensor:
    """Return points in random triangles of each point and two of its nearest neighbors."""
    neighbors = ops.find_k_nearest(shapes, shapes, _NEIGHBOR_COUNT)
    repeat_count, device = _CANDIDATE_COUNT // shapes.shape[1], shapes.device
    ranks = torch.randint(1, _NEIGHBOR_COUNT, (_CANDIDATE_COUNT, 2), device=device)
    corners = neighbors.repeat(1, repeat_count, 1).take_along_dim(ranks[None], 2)
    points = shapes.repeat(1, repeat_count, 1)
    weights = 0.5 * torch.rand(_CANDIDATE_COUNT, 2, 1, device=device)
    return points + (weights * (ops.gather_rows(shapes, corners) - points[:, :, None])).sum(dim=2)


def _remove_inner_surfaces(shapes: Tensor) -> Tensor:
    """Keep the points that a camera sees from a corner of a cube or from near one of its faces."""
    corners = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=3)))
    faces = torch.cat([torch.eye(3), -torch.eye(3)]) + 0.1
    cameras = _CAMERA_DISTANCE * functional.normalize(torch.cat([corners, faces]), dim=1)
    is_visible = torch.zeros_like(shapes[..., 0], dtype=torch.bool)
    spacing = estimate_point_spacing(shapes)
    for camera in cameras.to(shapes.device):
        is_visible |= render_depth_image(shapes, camera.expand(len(shapes), 3), spacing).is_visible
    permutation = torch.randperm(shapes.shape[1], device=shapes.device)
    order, counts = sort_true_first(is_visible, permutation)
    slots = torch.arange(DENSE_POINT_COUNT, device=shapes.device)
    return ops.gather_rows(shapes, order.gather(1, slots % counts))
