"""Selection of the best keypoints among a view's proposals."""

import math
from typing import NamedTuple

from torch import Tensor

from usip_core import ops
from usip_core.keypoints.config import THRESHOLDS, DetectorOptions
from usip_core.keypoints.consensus import NodeOutputs, Proposals
from usip_core.keypoints.grouping import group_points
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.refiner import Refiner, compute_candidate_costs, extract_patches
from usip_core.keypoints.views import View


class SelectionLimits(NamedTuple):
    """The options that selection depends on."""

    max_keypoints: int = DetectorOptions.max_keypoints
    nms_radius: float = DetectorOptions.nms_radius
    max_cloud_distance: float = DetectorOptions.max_cloud_distance
    is_for_matching: bool = False  # the local model then keeps flat regions, and skips its refiner


def select_keypoints(network: DetectorNetwork, view: View, limits: SelectionLimits) -> Proposals:
    """Return the street network's keypoints in the view's frame, by increasing sigma."""
    config = network.config
    if not len(view.points):
        return Proposals(view.points, view.points[:, 0], view.attributes)
    votes = network(groups := group_points(view, config))
    if not config.refiner.candidates:
        return select_proposals(network.consensus(votes), view, limits)
    nodes = network.pool_votes(votes, groups)
    return select_refined_proposals(network.refiner, nodes, view.refiner_points, limits)


def reject_flat_nodes(nodes: NodeOutputs) -> NodeOutputs:
    """Return the local model's `nodes`, with an infinite sigma for uncertain ones on a plane."""
    xyz, sigma, _ = pooled = nodes.pooled
    _, variances = ops.compute_local_pca(xyz.contiguous(), nodes.neighbors.contiguous())
    is_thin = variances[:, 0] < THRESHOLDS.max_flat_deviation**2
    is_flat = is_thin & (sigma > THRESHOLDS.max_flat_sigma)
    return nodes._replace(pooled=pooled._replace(sigma=sigma.masked_fill(is_flat, math.inf)))


def select_refined_proposals(
    refiner: Refiner,
    nodes: NodeOutputs,
    cloud: Tensor,
    limits: SelectionLimits,
    features: Tensor | None = None,
) -> Proposals:
    """Return the best proposals after refinement on (N, 3 + A) `cloud`, by increasing sigma.

    The result holds their rows of the (M, C) `features`, if those are given.
    """
    config, pooled = refiner.config, nodes.pooled
    count = max(config.candidates, round(THRESHOLDS.candidate_ratio * limits.max_keypoints))
    costs = compute_candidate_costs(pooled, nodes.neighbors, config.spacing)
    rows = costs.topk(min(count, len(costs)), largest=False).indices
    candidates = Proposals(*(field.index_select(0, rows) for field in pooled))
    patches = extract_patches(candidates.xyz[None], cloud[None], config)
    refined = refiner(patches, candidates, nodes.axes.index_select(0, rows))
    distances = patches.compute_distances((refined.xyz - candidates.xyz) / config.radius)
    if features is not None:
        refined = refined._replace(features=ops.take_rows(features, rows))
    is_near = distances <= limits.max_cloud_distance / config.radius
    return _select_accepted(refined, is_near & (candidates.sigma < math.inf), limits)


def select_proposals(proposals: Proposals, view: View, limits: SelectionLimits) -> Proposals:
    """Return the proposals near the cloud (the offsets are unbounded), after suppression."""
    # The nodes are a small subset of the points, so they accept most proposals cheaply.
    distances = compute_cloud_distances(proposals.xyz, view.nodes)
    far_indices = ops.find_true_rows(distances > limits.max_cloud_distance)
    distances[far_indices] = compute_cloud_distances(proposals.xyz[far_indices], view.points)
    is_near = distances <= limits.max_cloud_distance
    return _select_accepted(proposals, is_near & (proposals.sigma < math.inf), limits)


def _select_accepted(proposals: Proposals, mask: Tensor, limits: SelectionLimits) -> Proposals:
    xyz, indices = ops.filter_rows(proposals.xyz, mask)
    return suppress_proposals(proposals.select_rows(indices)._replace(xyz=xyz), limits)


def suppress_proposals(proposals: Proposals, limits: SelectionLimits) -> Proposals:
    """Return the proposals left by non-maximum suppression, by increasing sigma."""
    radius, count = limits.nms_radius, limits.max_keypoints
    indices = ops.suppress_non_maxima(proposals.xyz, proposals.sigma, radius, count)
    return proposals.select_rows(indices)


def compute_cloud_distances(points: Tensor, cloud: Tensor) -> Tensor:
    """Return the (N,) distances from (N, 3) `points` to their nearest neighbors in `cloud`."""
    return (points - ops.take_rows(cloud, ops.find_nearest(points, cloud))).norm(dim=1)
