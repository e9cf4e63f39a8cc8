"""The second stage of both models: each candidate's position and sigma, from a finer patch.

Layers read only lengths and dot products with the candidate's axes, so the refiner has the
symmetries of those axes.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.keypoints.config import RefinerConfig
from usip_core.keypoints.consensus import LOG_SIGMA_LIMITS, Proposals, gather_columns
from usip_core.networks.layers import Dense, Mlp

_GEOMETRIC_FEATURES = 4
_POOLED_WIDTH = 32
_SUMMARY_WIDTH = 64
_SUPPRESSED_COST = 1e3  # exceeds every sigma


class Patches(NamedTuple):
    """The K points nearest to each of R candidates. A missing point is all zeros."""

    offsets: Tensor  # (R, 3, K) from the candidate, in patch radii
    attributes: Tensor  # (R, A + 1, K); the last is 1

    def compute_distances(self, shifts: Tensor) -> Tensor:
        """Return the (R,) distances from (R, 3) `shifts` to their patches, at most 1 radius."""
        distances = _compute_lengths(self.offsets - shifts[..., None])
        return (distances - self.attributes[:, -1:]).amin(dim=(1, 2)).clamp(max=0) + 1


def _compute_lengths(vectors: Tensor) -> Tensor:
    """Return the (R, 1, K) lengths of (R, 3, K) `vectors`, with a finite gradient at 0."""
    if vectors.is_cpu and not vectors.requires_grad:  # there, a norm is several times slower
        return vectors.square().sum(dim=1, keepdim=True).sqrt()
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True)


@torch.no_grad()
def compute_candidate_costs(pooled: Proposals, neighbors: Tensor, spacing: float) -> Tensor:
    """Return the (M,) sigmas, raised where one of (M, K) `neighbors` is near and has a smaller."""
    values = torch.cat([pooled.xyz.T, pooled.sigma[None]])
    differences = gather_columns(values, neighbors) - values[:, None]
    is_better = (differences[:3].square().sum(dim=0) < spacing**2) & (differences[3] < 0)
    return pooled.sigma.add(is_better.any(dim=0), alpha=_SUPPRESSED_COST)


def extract_patches(centers: Tensor, clouds: Tensor, config: RefinerConfig) -> Patches:
    """Return the B * R patches of (B, R, 3) `centers` in (B, N, 3 + A) `clouds`."""
    patches = ops.gather_patches(centers, clouds, config.radius, config.points)
    return Patches(patches[:, :3], patches[:, 3:])


class Refiner(nn.Module):
    """Attends to a point of each patch, and regresses a shift and a sigma from around it."""

    def __init__(
        self, config: RefinerConfig, feature_count: int, axis_count: int, attribute_count: int
    ) -> None:
        super().__init__()
        self.config, width, feature_count = config, config.width, feature_count + 1
        inputs = axis_count + _GEOMETRIC_FEATURES + attribute_count
        summary_width = _SUMMARY_WIDTH + axis_count
        self.point_net = Dense(inputs + feature_count, width)
        self.pooled_net = Dense(width, _POOLED_WIDTH)
        self.summary = Dense(feature_count + _POOLED_WIDTH + axis_count, _SUMMARY_WIDTH)
        self.keys = Dense(width + _SUMMARY_WIDTH, width)
        self.logits = Dense(width, 1, activation=None)
        self.centered_net = Mlp(inputs + 1 + summary_width, (width, _POOLED_WIDTH))
        self.head = Mlp(summary_width + _POOLED_WIDTH + width, (_SUMMARY_WIDTH, _SUMMARY_WIDTH))
        self.output = Dense(_SUMMARY_WIDTH, axis_count + 2, activation=None)
        nn.init.normal_(self.output.weight, std=1e-3)

    def forward(self, patches: Patches, candidates: Proposals, axes: Tensor) -> Proposals:
        """Return the R refined `candidates`, which have (R, 3, V) `axes`."""
        log_sigma = candidates.sigma.detach().log()
        features = torch.column_stack([candidates.features, log_sigma + 1])
        offsets, (count, _, size) = patches.offsets, patches.offsets.shape
        indices = torch.arange(count, device=offsets.device)[:, None].expand(-1, size).flatten()
        mean = offsets.mean(dim=2, keepdim=True)
        projections = torch.cat([axes, 4 * mean], dim=2).mT @ offsets
        moments = (offsets @ offsets.mT @ offsets * offsets).sum(dim=1, keepdim=True)
        deviations = (moments * (4 / size) + 1e-4).sqrt()
        columns = [projections, _compute_lengths(offsets), deviations, patches.attributes]
        inputs = torch.cat(columns, dim=1).mT.flatten(0, 1)

        points = self.point_net.forward_concatenated(inputs, features, indices)
        pooled = [features, self.pooled_net(points, size), 2 * projections[:, :-1].mean(dim=2)]
        summary = self.summary(torch.cat(pooled, dim=1))
        keys = self.keys.forward_concatenated(points, summary, indices)
        weights = self.logits(keys).view(count, 1, size).softmax(dim=2)
        center = (weights * offsets).sum(dim=2, keepdim=True)

        summary = torch.cat([summary, 2 * (center * axes).sum(dim=1)], dim=1)
        inputs = torch.cat([inputs, _compute_lengths(offsets - center).view(-1, 1)], dim=1)
        centered = self.centered_net.forward_concatenated(inputs, summary, indices, size)
        attended = (weights @ keys.view(count, size, -1))[:, 0]
        outputs = self.output(self.head(torch.cat([summary, centered, attended], dim=1))).float()
        shifts = (outputs[:, :1] - 1).sigmoid() * center[..., 0] + (
            axes * outputs[:, None, 2:]
        ).sum(2) / 4
        xyz = candidates.xyz.detach().add(shifts, alpha=self.config.radius)
        sigma = (log_sigma + outputs[:, 1]).clamp(*LOG_SIGMA_LIMITS).exp()
        sigma = self.config.sigma_scale * sigma**self.config.sigma_power
        return Proposals(xyz, sigma, candidates.features)
