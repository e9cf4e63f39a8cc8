"""Completion losses on (B, N, 3) clouds."""

import torch
from torch import Tensor
from torch.nn import functional

from usip_core import ops
from usip_core.completion.decoder import Pyramid


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the (B, N) squared distances from `a` to the nearest of `b`."""
    return (a - ops.gather_rows(b, ops.find_nearest(a, b))).square().sum(dim=-1)


def compute_chamfer_loss(a: Tensor, b: Tensor) -> Tensor:
    """Return 100 times the mean of both directions; that factor balances the adversarial loss."""
    return 50 * (compute_squared_distances(a, b).mean() + compute_squared_distances(b, a).mean())


def compute_pyramid_loss(predicted: Pyramid, truth: Tensor, alpha: float) -> Tensor:
    """Return the chamfer loss of all levels; the coarser ones against samples of `truth`."""
    coarse, medium, fine = predicted
    samples = ops.gather_rows(truth, ops.sample_farthest_points(truth, medium.shape[1]))
    loss = compute_chamfer_loss(fine, truth) + alpha * compute_chamfer_loss(medium, samples)
    return loss + 2 * alpha * compute_chamfer_loss(coarse, samples[:, : coarse.shape[1]])


def sample_permutation(clouds: Tensor) -> Tensor:
    """Return an (N,) random permutation of the points."""
    return torch.rand(clouds.shape[1], device=clouds.device).argsort()


def compute_repulsion_loss(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return 100 times the squared deficit of predicted point spacing against the true mean."""
    # The chamfer loss alone tolerates clusters at the most probable positions. Matching two random
    # halves is far cheaper than a search for second-nearest neighbors.
    order = sample_permutation(predicted)
    spacing, true_spacing = (
        (compute_squared_distances(*cloud.index_select(1, order).chunk(2, dim=1)) + 1e-9).sqrt()
        for cloud in (predicted, truth)
    )
    return 100 * (true_spacing.mean(dim=1, keepdim=True) - spacing).relu().square().mean()


def get_pyramid_weight(progress: float) -> float:
    """Return alpha at a fraction of the training; PF-Net raises it at epochs 30 and 80 of 200."""
    return 0.01 if progress < 0.15 else 0.05 if progress < 0.4 else 0.1


def compute_adversarial_loss(logits: Tensor, is_real: bool) -> Tensor:
    """Return the binary cross-entropy of the discriminator's (B,) `logits` against `is_real`."""
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))
