"""USIP's losses, on (..., M, 3) keypoints `a` and `b` in one frame with (..., M) sigmas.

Searches carry no gradient; the matched distances are recomputed with one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm  # unlike a root of squares, it has a finite gradient at 0

from usip_core import ops

_MATCH_TEMPERATURE = 0.22  # match radii
_RANK_TEMPERATURE = 0.3  # standard deviations of log sigma


class ChamferLosses(NamedTuple):
    """Scalars, each summed over both directions. Only the first has a gradient."""

    probabilistic: Tensor
    plain: Tensor
    weighted: Tensor


def compute_chamfer_losses(
    a: Tensor, sigma_a: Tensor, b: Tensor, sigma_b: Tensor, cap: float = math.inf
) -> ChamferLosses:
    """Return the chamfer losses, with distances clamped to `cap`."""
    directions = []
    for operands in ((a, sigma_a, b, sigma_b), (b, sigma_b, a, sigma_a)):
        distances, sigma = _match_keypoints(*operands, cap)
        weighted = (distances / sigma / sigma.reciprocal().mean()).mean().detach()
        probabilistic = (sigma.log() + distances / sigma).mean()
        directions.append(torch.stack([probabilistic, distances.mean().detach(), weighted]))
    return ChamferLosses(*(directions[0] + directions[1]))


def compute_point_to_point_loss(keypoints: Tensor, cloud: Tensor) -> Tensor:
    """Return the mean distance from the keypoints to their (N, 3) cloud."""
    return compute_match_distances(keypoints, cloud).mean()


def compute_point_to_plane_loss(keypoints: Tensor, cloud: Tensor, normals: Tensor) -> Tensor:
    """Return the mean squared cosine between the nearest point's normal and the offset from it."""
    matches = ops.find_nearest(keypoints, cloud)
    offsets = keypoints - cloud[matches]
    cosines = (normals[matches] * offsets).sum(dim=1) / (vector_norm(offsets, dim=-1) + 1e-7)
    return cosines.square().mean()


def compute_soft_repeatability(
    a: Tensor,
    sigma_a: Tensor,
    b: Tensor,
    sigma_b: Tensor,
    radii: Sequence[float],
    counts: Sequence[int],
) -> Tensor:
    """Return the differentiable top-k repeatability, 0 to 1, averaged over `radii`, `counts`."""
    matches = ops.find_nearest(a, b)
    distances = vector_norm(a - b.take_along_dim(matches[..., None], dim=-2), dim=-1)
    is_match = sum(((1 - distances / r) / _MATCH_TEMPERATURE).sigmoid() for r in radii) / len(radii)
    top_a, top_b = _compute_soft_top_k(sigma_a, counts), _compute_soft_top_k(sigma_b, counts)
    repeated = (top_a * top_b.take_along_dim(matches[None], dim=-1) * is_match).sum(dim=-1)
    return (2 * repeated / (top_a.sum(dim=-1) + top_b.sum(dim=-1))).mean()


def compute_match_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the (..., M) distances from `a` to the nearest of `b`."""
    return vector_norm(a - b.take_along_dim(ops.find_nearest(a, b)[..., None], dim=-2), dim=-1)


def compute_match_nll(a: Tensor, sigma_a: Tensor, b: Tensor, sigma_b: Tensor, cap: float) -> Tensor:
    """Return the (..., M) negative log-likelihoods of those distances, clamped to `cap`."""
    distances, sigma = _match_keypoints(a, sigma_a, b, sigma_b, cap)
    return sigma.log() + distances / sigma


def _compute_soft_top_k(sigma: Tensor, counts: Sequence[int]) -> Tensor:
    """Return (len(counts), ..., M) soft indicators of the k smallest sigmas."""
    cost = sigma.log()
    variance, mean = torch.var_mean(cost, dim=-1, correction=0, keepdim=True)
    cost = (cost - mean) * (variance + 1e-6).rsqrt() / _RANK_TEMPERATURE
    sorted_costs, max_rank = cost.detach().sort().values, cost.shape[-1] * 3 // 4
    cutoffs = torch.stack([sorted_costs[..., min(k, max_rank), None] for k in counts])
    # A cutoff takes the gradient of the costs near it, or lowering all costs would reduce the loss.
    proximity = torch.softmax(-(cost.detach() - cutoffs).abs(), dim=-1)
    cutoff_shift = (proximity * (cost - cost.detach())).sum(dim=-1, keepdim=True)
    return torch.sigmoid(cutoffs + cutoff_shift - cost)


def _match_keypoints(
    a: Tensor, sigma_a: Tensor, b: Tensor, sigma_b: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    matches = ops.find_nearest(a, b)
    distances = vector_norm(a - b.take_along_dim(matches[..., None], dim=-2), dim=-1)
    return distances.clamp(max=cap), (sigma_a + sigma_b.gather(-1, matches)) / 2
