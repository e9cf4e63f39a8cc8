"""Mean-shift pooling of proposals, with a new sigma for each mode.

USIP's sigma predicts the distance to the nearest of all the other view's proposals. It is small
wherever proposals are dense, as along a wall, so it ranks the best few poorly.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.keypoints.config import THRESHOLDS, DetectorConfig

LOG_SIGMA_LIMITS = (-7.0, 4.0)
_VOTES_PER_MODE = 12


class Proposals(NamedTuple):
    xyz: Tensor  # (M, 3) m
    sigma: Tensor  # (M,) m
    features: Tensor  # (M, C)

    def select_rows(self, rows: Tensor) -> "Proposals":
        """Return the proposals at the indices `rows`; a padding index gives NaN coordinates."""
        return Proposals(ops.select_rows(self.xyz, rows), self.sigma[rows], self.features[rows])


class NodeOutputs(NamedTuple):
    """The first stage's results, with one row per node."""

    votes: Proposals
    pooled: Proposals
    neighbors: Tensor  # (M, K) indices of the nearest nodes
    axes: Tensor  # (M, 3, V) vectors that rotate with the scene, for the refiner


def pool_votes(votes: Proposals, neighbors: Tensor, bandwidth: float, head: nn.Module) -> Proposals:
    """Return each vote after one mean-shift step among its node's (M, K) `neighbors`.

    Only neighboring nodes can agree, so it needs no search. `head` predicts the new sigmas.
    """
    values = torch.cat([votes.xyz.T, votes.sigma.detach()[None] ** -2])
    others = gather_columns(values, neighbors)
    offsets, precision = others[:3] - values[:3, None], others[3].detach()
    squared = offsets.detach().square().sum(dim=0) / bandwidth**2
    weights = precision * (1 - squared).relu()
    support = weights.sum(dim=0) + 1e-4
    weights = weights / support
    statistics = support.log() / 2 - 2, 4 * (weights * squared).sum(0), weights.square().sum(0)
    log_sigma = head(torch.column_stack([votes.features, *statistics])).float()[:, 0]
    xyz = votes.xyz + (weights * offsets).sum(dim=1).T
    return Proposals(xyz, (log_sigma - 1).clamp(*LOG_SIGMA_LIMITS).exp(), votes.features)


def gather_columns(values: Tensor, neighbors: Tensor) -> Tensor:
    """Return (C, K, M) of (C, M) `values` at (M, K) `neighbors`. Short last axes are slow."""
    indices = neighbors.T.flatten().expand(len(values), -1)
    return values.gather(1, indices).view(len(values), -1, len(neighbors))


class Consensus(nn.Module):
    """Maps the proposals of one view to one pooled proposal per mode."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.bandwidth, width = config.vote_bandwidth, config.head_widths[-1]
        # The sigma head. Weights files store the names of all layers.
        self.judge = nn.Sequential(nn.Linear(width + 3, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, votes: Proposals) -> Proposals:
        precision = votes.sigma.detach() ** -2
        merged, density = ops.merge_votes(votes.xyz, precision, self.bandwidth)
        maxima = ops.suppress_non_maxima(merged, -density, THRESHOLDS.min_mode_spacing, len(merged))
        modes = ops.select_rows(merged, maxima)
        indices = ops.find_k_nearest(modes, votes.xyz, _VOTES_PER_MODE)
        offsets = votes.xyz[indices] - modes[:, None]
        squared_distances = offsets.detach().square().sum(dim=-1)
        weights = precision[indices] * (1 - squared_distances / self.bandwidth**2).clamp(min=1e-4)
        # With fewer than _VOTES_PER_MODE proposals, the last index repeats.
        weights[:, 1:] *= indices[:, 1:] != indices[:, :-1]
        support = weights.sum(dim=1, keepdim=True)
        weights = weights / support
        xyz = modes + (weights[..., None] * offsets).sum(dim=1)
        features = nn.functional.embedding_bag(
            indices, votes.features, mode="sum", per_sample_weights=weights
        )
        deviation = (weights * squared_distances).sum(dim=1).sqrt()
        statistics = [support.log() / 2 - 1, 4 * deviation, weights.square().sum(dim=1)]
        log_sigma = self.judge(torch.column_stack([features, *statistics]))[:, 0]
        return Proposals(xyz, (log_sigma - 1).exp(), features)
