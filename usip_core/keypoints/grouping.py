"""Point-to-node grouping and node neighborhoods: the street network's geometric input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usip_core import ops
from usip_core.keypoints.config import DetectorConfig
from usip_core.keypoints.views import View

_VOXELS_PER_NODE_SIDE = 4
_POINT_MULTIPLE = 1024
_NODE_MULTIPLE = 128


class NodeGroups(NamedTuple):
    """The concatenated rows of one or more views. Offsets are in meters, in their node's frame."""

    point_inputs: Tensor  # (N, 3 + A) offset from the node's center, and attributes
    node_indices: Tensor  # (N,) each point's node
    centers: Tensor  # (M, 3) centroid of each node's points
    bearings: Tensor  # (M,) yaw of each node's frame
    neighbors: Tensor  # (M * K,)
    neighbor_offsets: Tensor  # (M * K, 3)


def group_points(view: View, config: DetectorConfig) -> NodeGroups:
    """Return the groups of a non-empty view. Nodes without points are removed."""
    if config.node_voxel_size:
        return _group_by_grid(view, config)
    node_indices = ops.find_nearest(view.points, view.nodes)
    centers, sizes = ops.compute_segment_mean(view.points, node_indices, len(view.nodes))
    centers, old_indices = ops.filter_rows(centers, sizes > 0)
    new_indices = torch.arange(len(centers), device=centers.device)
    node_indices = torch.zeros_like(sizes).scatter_(0, old_indices, new_indices).take(node_indices)
    return _describe_groups(view, node_indices, centers, config)


def _group_by_grid(view: View, config: DetectorConfig) -> NodeGroups:
    """The refiner reads the view's points, so coarser ones suffice here."""
    rows = torch.column_stack([view.points, view.attributes])
    rows = ops.downsample_voxels(rows, config.node_voxel_size / _VOXELS_PER_NODE_SIDE)
    rows = ops.sample_evenly(rows, config.network_point_count)
    centers, node_indices = ops.group_by_voxel(rows[:, :3], config.node_voxel_size, config.nodes)
    rows, indices = ops.filter_rows(rows, node_indices >= 0)
    view = View(rows[:, :3], rows[:, 3:], centers)
    return _describe_groups(view, node_indices.take(indices).clamp(min=0), centers, config)


def _describe_groups(
    view: View, node_indices: Tensor, centers: Tensor, config: DetectorConfig
) -> NodeGroups:
    new_indices = torch.arange(len(centers), device=centers.device)
    bearings = torch.atan2(centers[:, 1], centers[:, 0]) * config.view_aligned

    offsets = ops.to_local_frames(view.points, node_indices, centers, bearings)
    attributes = view.attributes
    if config.attributes == "normals":
        origins = torch.zeros_like(centers)
        normals = ops.to_local_frames(attributes[:, :3], node_indices, origins, bearings)
        attributes = torch.cat([normals, attributes[:, 3:]], dim=1)

    neighbors = ops.find_k_nearest(centers, centers, config.neighbours)
    xyz = ops.take_rows(centers, neighbors.flatten())
    origins = centers if config.fusion_centre == "node" else xyz.view(*neighbors.shape, 3).mean(1)
    edge_nodes = new_indices[:, None].expand_as(neighbors).flatten()
    edge_offsets = ops.to_local_frames(xyz, edge_nodes, origins, bearings)
    inputs = torch.cat([offsets, attributes], dim=1)
    return NodeGroups(inputs, node_indices, centers, bearings, neighbors.flatten(), edge_offsets)


def pad_groups(groups: NodeGroups) -> NodeGroups:
    """Return `groups` padded with the last point and node. No other node's output changes."""

    def pad_rows(rows: Tensor, count: int) -> Tensor:
        return torch.cat([rows, rows[-1:].expand(count, *rows.shape[1:])]) if count else rows

    point_padding = -len(groups.node_indices) % _POINT_MULTIPLE
    node_padding = -len(groups.centers) % _NODE_MULTIPLE
    edge_padding = node_padding * len(groups.neighbors) // len(groups.centers)
    counts = [point_padding] * 2 + [node_padding] * 2 + [edge_padding] * 2
    return NodeGroups(*map(pad_rows, groups, counts))


def concatenate_groups(batch: Sequence[NodeGroups]) -> NodeGroups:
    """Return the groups of several views as one, with node indices offset accordingly."""
    starts = np.cumsum([0] + [len(groups.centers) for groups in batch[:-1]]).tolist()
    shifted = [
        part._replace(node_indices=part.node_indices + start, neighbors=part.neighbors + start)
        for part, start in zip(batch, starts, strict=True)
    ]
    return NodeGroups(*map(torch.cat, zip(*shifted, strict=True)))


def compute_view_axes(bearings: Tensor) -> Tensor:
    """Return the (M, 3, 3) frames of nodes with (M,) `bearings`. Each column is an axis."""
    cos, sin, zero = bearings.cos(), bearings.sin(), torch.zeros_like(bearings)
    return torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], 1).view(-1, 3, 3)
