"""The losses of a two-stage keypoint model, on a batch of 2 B views with M nodes each.

View i pairs with view i + B. All shapes are fixed, so that a GPU can replay a step as one graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from usip_core.keypoints import losses
from usip_core.keypoints.consensus import NodeOutputs, Proposals
from usip_core.keypoints.refiner import Refiner, compute_candidate_costs, extract_patches
from usip_core.training.loop import Metrics

PADDING = 1e3  # the coordinate of padding rows, far from all others
_VOTE_WEIGHT = 0.7
_CALIBRATION_WEIGHT = 0.1
_POOLED_RANKING_RATIO = 0.4  # of the refiner's ranking weight
_POOLED_SURFACE_WEIGHT = 0.5
_SURFACE_TOLERANCE = 0.1  # patch radii; the points of a patch are a quarter of its radius apart
_SUPPRESSION_ROUNDS = 3


class LossSettings(NamedTuple):
    """Lengths are in the model's unit."""

    distance_cap: float  # of the likelihoods
    suppression_radius: float
    pooled_radius: float  # of the first stage's soft repeatability
    refined_radii: tuple[float, ...]  # of the second stage's
    counts: tuple[int, ...]  # keypoints per view, of both
    ranking_weight: float  # of the refiner's soft repeatability
    surface_weight: float  # of the refined keypoints' distances to their patches


class PairFrames(NamedTuple):
    poses: Tensor  # (2 B, 4, 4) from each view to the second view of its pair
    is_node: Tensor  # (2 B, M) false for padding

    def transform_points(self, xyz: Tensor, is_valid: Tensor) -> Tensor:
        """Return (2 B, N, 3) points in their pair's frame. Invalid ones are near no other point."""
        xyz = xyz.view(*is_valid.shape, 3) @ self.poses[:, :3, :3].mT + self.poses[:, None, :3, 3]
        view_indices = torch.arange(len(xyz), device=xyz.device)[:, None, None]
        return xyz.where(is_valid[..., None], PADDING + 10.0 * view_indices)


def swap_views(values: Tensor) -> Tensor:
    """Return (2 B, ...) `values` with the two views of each pair exchanged."""
    return values.roll(len(values) // 2, dims=0)


def average_where(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it never is."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def compute_keypoint_metrics(
    refiner: Refiner,
    outputs: NodeOutputs,
    clouds: Tensor,
    frames: PairFrames,
    is_shared: Tensor,
    settings: LossSettings,
) -> Metrics:
    """Return the loss, and each stage's soft repeatability in %.

    `clouds` is (2 B, N, 3 + A), padded with NaN. `is_shared` marks the nodes that both views see.
    """
    config, shape, pooled = refiner.config, frames.is_node.shape, outputs.pooled
    costs = compute_candidate_costs(pooled, outputs.neighbors, config.spacing).view(shape)
    costs = costs.where(frames.is_node, torch.inf)
    costs, rows = costs.topk(min(config.candidates, shape[1]), largest=False)
    rows = (rows + shape[1] * torch.arange(shape[0], device=rows.device)[:, None]).flatten()
    candidates = Proposals(*(field.index_select(0, rows) for field in pooled))
    centers = candidates.xyz.detach()
    patches = extract_patches(centers.view(shape[0], -1, 3), clouds, config)
    refined = refiner(patches, candidates, outputs.axes.index_select(0, rows))
    is_valid = costs.isfinite() & (patches.attributes[:, -1].amax(dim=1) > 0).view_as(costs)

    def measure_stage(keypoints: Proposals, radii: tuple[float, ...]) -> tuple[Tensor, ...]:
        distances = patches.compute_distances((keypoints.xyz - centers) / config.radius)
        excess = config.radius * (distances - _SURFACE_TOLERANCE).relu().view_as(is_valid)
        ranking = _rank_keypoints(*keypoints[:2], is_valid, frames, radii, settings)
        return *ranking, average_where(excess, is_valid)

    with torch.autocast("cuda" if centers.is_cuda else "cpu", enabled=False):
        votes = frames.transform_points(outputs.votes.xyz, frames.is_node)
        nll = _compute_nll(votes, outputs.votes.sigma.view(shape), settings.distance_cap)
        pooled_score, pooled_nll, pooled_surface = measure_stage(
            candidates, (settings.pooled_radius,)
        )
        score, refined_nll, surface = measure_stage(refined, settings.refined_radii)
    loss = (
        _VOTE_WEIGHT * average_where(nll, is_shared)
        + _CALIBRATION_WEIGHT * (pooled_nll + refined_nll)
        - settings.ranking_weight * (score + _POOLED_RANKING_RATIO * pooled_score)
        + settings.surface_weight * surface
        + _POOLED_SURFACE_WEIGHT * pooled_surface
    )
    return {
        "loss": loss,
        "surface": surface,
        "pooled_repeatability": 100 * pooled_score,
        "repeatability": 100 * score,
    }


def _compute_nll(xyz: Tensor, sigma: Tensor, cap: float) -> Tensor:
    return losses.compute_match_nll(xyz, sigma, swap_views(xyz), swap_views(sigma), cap)


@torch.no_grad()
def _find_survivors(xyz: Tensor, sigma: Tensor, is_valid: Tensor, radius: float) -> Tensor:
    """Return a mask that approximates greedy suppression; each round resolves longer chains."""
    is_near = (xyz[:, :, None] - xyz[:, None]).square().sum(dim=3) < radius**2
    is_better, keep_mask = is_near & (sigma[:, None] < sigma[..., None]), is_valid
    for _ in range(_SUPPRESSION_ROUNDS):
        keep_mask = is_valid & ~(is_better & keep_mask[:, None]).any(dim=2)
    return keep_mask


def _rank_keypoints(
    xyz: Tensor,
    sigma: Tensor,
    is_valid: Tensor,
    frames: PairFrames,
    radii: tuple[float, ...],
    settings: LossSettings,
) -> tuple[Tensor, Tensor]:
    """Return the soft repeatability, which orders the sigmas, and a loss that calibrates them."""
    xyz, sigma = xyz.view(*is_valid.shape, 3), sigma.view_as(is_valid)
    keep_mask = _find_survivors(xyz, sigma, is_valid, settings.suppression_radius)
    xyz = frames.transform_points(xyz, keep_mask)
    sigma = sigma.where(keep_mask, sigma.detach().amax(dim=1, keepdim=True))
    other = swap_views(xyz), swap_views(sigma)
    score = losses.compute_soft_repeatability(xyz, sigma, *other, radii, settings.counts)
    return score, average_where(_compute_nll(xyz.detach(), sigma, settings.distance_cap), keep_mask)
