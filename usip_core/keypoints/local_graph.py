"""The local network's geometric input. Lengths are in cells, the spacing of its nodes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from usip_core import ops
from usip_core.keypoints.config import LocalConfig
from usip_core.ops.dispatch import remove_padding


class LocalGraph(NamedTuple):
    points: Tensor  # (N, 9) position, normal weighted by planarity, and three PCA features
    nodes: Tensor  # (M, 3)
    members: Tensor  # (M, K) indices of each node's nearest points
    neighbors: Tensor  # (M, spacings, L) indices of other nodes, sampled at each spacing


def build_local_graph(cloud: Tensor, config: LocalConfig) -> LocalGraph:
    """Return the graph of (N > 0, 3) points with the sensor at the origin."""
    # Unlike farthest-point sampling, voxel grids have no sequential dependency.
    points = _downsample_points(cloud, config.voxel_size, config.points)
    nodes = _downsample_points(points, 1.0, config.nodes)
    neighborhoods = ops.find_k_nearest(points, points, config.normal_neighbours)
    normals, variances = ops.compute_local_pca(points, neighborhoods)
    minor, median, major = (variances.sqrt() + 1e-3).split(1, dim=1)
    # Low planarity marks unreliable normals, as on a single LiDAR ring or on foliage.
    normals = normals * ((median - minor) / major).sqrt()
    columns = [points, normals, 3 * minor / major, median / major, (4 * major).log()]

    neighbors = []
    for spacing in config.spacings:
        samples = _downsample_points(nodes, spacing, config.nodes) if spacing > 1 else nodes
        nearest_samples = ops.find_k_nearest(nodes, samples, config.neighbours)
        neighbors.append(ops.find_nearest(samples, nodes)[nearest_samples])
    members = ops.find_k_nearest(nodes, points, config.members)
    return LocalGraph(torch.cat(columns, dim=1), nodes, members, torch.stack(neighbors, dim=1))


def _downsample_points(points: Tensor, voxel_size: float, count: int) -> Tensor:
    """Return the `count` voxels nearest the sensor, which preserves the training density."""
    voxels = ops.downsample_voxels(points, voxel_size)
    if len(voxels) <= count:
        return voxels
    squared, indices = voxels.square().sum(dim=1).nan_to_num(math.inf).topk(count, largest=False)
    is_valid = squared < torch.finfo(voxels.dtype).max
    return ops.select_rows(voxels, remove_padding(indices.where(is_valid, -1)))
