"""Segments a depth camera's scene into the objects that stand on its tables and floors."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.completion.config import SCENE_THRESHOLDS as THRESHOLDS

_HYPOTHESIS_COUNT = 400
_SAMPLE_SIZE = 2000
_REFIT_COUNT = 3
_MAD_TO_SIGMA = 1.48


class Plane(NamedTuple):
    """Lengths are in voxels."""

    normal: Floats  # (3,) toward the camera
    inliers: Floats  # (N, 3)
    tolerance: float

    def compute_heights(self, points: Floats) -> Floats:
        """Return the (N,) signed distances of (N, 3) `points`."""
        return (points - self.inliers.mean(axis=0)) @ self.normal


class SceneObject(NamedTuple):
    indices: Indices  # (N,) into the scene, ascending
    up: Floats  # (3,) the normal of its support
    support_height: float  # of that plane along `up`, in the scene's frame and unit


def segment_scene(points: Floats, camera: Floats, up: Floats) -> list[SceneObject]:
    """Return the objects of (N, 3) `points` in any unit, the largest first. `up` is approximate."""
    sample = points[:_SAMPLE_SIZE]
    center = np.median(sample, axis=0)
    voxel_size = np.median(np.linalg.norm(sample - center, axis=1)) / THRESHOLDS.voxels_per_radius
    if not voxel_size > 0:
        return []
    scaled = as_float32((points - center) / voxel_size)
    voxel_indices, voxels = ops.index_voxels(scaled, 1.0)[0], ops.downsample_voxels(scaled, 1.0)
    planes, remaining = _extract_large_planes(voxels, (camera - center) / voxel_size)
    supports = [plane for plane in planes if plane.normal @ up > THRESHOLDS.min_support_cosine]
    objects = []
    for rows, plane in _assign_supports(voxels, _cluster_voxels(voxels, remaining), supports):
        height = (center + voxel_size * plane.inliers.mean(axis=0)) @ plane.normal
        indices = np.flatnonzero(np.isin(voxel_indices, rows))
        objects.append(SceneObject(indices, plane.normal, float(height)))
    return objects


def _extract_large_planes(voxels: Floats, camera: Floats) -> tuple[list[Plane], Indices]:
    """Return the walls, floors and table tops, and the indices of all other voxels."""
    rng, planes, remaining = np.random.default_rng(0), list[Plane](), np.arange(len(voxels))
    min_count = max(THRESHOLDS.min_plane_fraction * len(voxels), THRESHOLDS.min_object_voxel_count)
    while len(remaining) >= min_count:
        plane = _fit_plane(voxels[remaining], camera, rng)
        extent = np.linalg.norm(plane.inliers.std(axis=0))
        if len(plane.inliers) < min_count or extent < THRESHOLDS.min_plane_extent:
            break
        planes.append(plane)
        remaining = remaining[np.abs(plane.compute_heights(voxels[remaining])) > plane.tolerance]
    return planes, remaining


def _fit_plane(voxels: Floats, camera: Floats, rng: np.random.Generator) -> Plane:
    """Return the RANSAC plane, refitted with a tolerance that follows the sensor's noise."""
    sample = voxels[rng.integers(len(voxels), size=_SAMPLE_SIZE)]
    first, second, third = voxels[rng.integers(len(voxels), size=(3, _HYPOTHESIS_COUNT))]
    normals = np.cross(second - first, third - first) + 1e-9
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    heights = sample @ normals.T - np.einsum("hc,hc->h", first, normals)
    best = (np.abs(heights) < THRESHOLDS.min_plane_tolerance).sum(axis=0).argmax()
    plane = Plane(normals[best], first[best : best + 1], THRESHOLDS.min_plane_tolerance)
    for _ in range(_REFIT_COUNT):
        distances = np.abs(plane.compute_heights(voxels))
        sigma = _MAD_TO_SIGMA * np.median(distances[distances <= 2 * plane.tolerance])
        tolerance = max(3 * float(sigma), THRESHOLDS.min_plane_tolerance)
        inliers = voxels[distances <= tolerance]
        centered = inliers - inliers.mean(axis=0)
        normal = np.linalg.eigh(centered.T @ centered)[1][:, 0].astype(np.float64)
        plane = Plane(normal * np.copysign(1, normal @ (camera - inliers[0])), inliers, tolerance)
    return plane


def _cluster_voxels(voxels: Floats, rows: Indices) -> list[Indices]:
    """Return the connected components of `voxels[rows]`, the largest first."""
    if not len(rows):
        return []
    tree = cKDTree(voxels[rows])
    spacing = np.median(tree.query(voxels[rows], 2)[0][:, 1]) if len(rows) > 1 else 1.0
    pairs = tree.query_pairs(THRESHOLDS.cluster_radius * max(spacing, 1.0), output_type="ndarray")
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), 2 * (len(rows),))
    labels = connected_components(graph, directed=False)[1]
    counts = np.bincount(labels)
    order = np.argsort(-counts, kind="stable")
    order = order[counts[order] >= THRESHOLDS.min_fragment_voxel_count]
    return [rows[labels == label] for label in order[: THRESHOLDS.max_cluster_count]]


def _assign_supports(
    voxels: Floats, clusters: list[Indices], supports: list[Plane]
) -> list[tuple[Indices, Plane]]:
    """Return each object's voxels and support. A floating fragment joins an adjacent object."""
    objects: list[tuple[Indices, Plane]] = []
    for rows in clusters:
        cluster = voxels[rows]
        size = float(np.ptp(cluster, axis=0).max())
        plane = next((plane for plane in supports if _is_supported(cluster, size, plane)), None)
        if plane is not None and len(rows) >= THRESHOLDS.min_object_voxel_count:
            objects.append((rows, plane))
            continue
        gaps = [
            ops.compute_nearest_distances(cluster[:: 1 + len(rows) // 64], voxels[other]).min()
            / np.ptp(voxels[other], axis=0).max()
            for other, _ in objects
        ]
        if gaps and gaps[index := int(np.argmin(gaps))] < THRESHOLDS.max_fragment_gap:
            objects[index] = np.r_[objects[index][0], rows], objects[index][1]
    return objects


def _is_supported(cluster: Floats, size: float, plane: Plane) -> bool:
    """Return whether `cluster` rises from the plane, next to a measured part of it."""
    heights = plane.compute_heights(cluster)
    max_gap = 2 * plane.tolerance + THRESHOLDS.max_support_gap * size
    if heights.min() < 0 or heights.max() < THRESHOLDS.min_object_height * plane.tolerance:
        return False
    base = cluster[np.argsort(heights)[:32]]
    return bool(ops.compute_nearest_distances(base, plane.inliers).min() < max_gap)
