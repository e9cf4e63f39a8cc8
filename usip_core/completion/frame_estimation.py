"""Estimates ShapeNet's canonical frame (center, scale and heading) from a partial shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from usip_core import ops
from usip_core.completion import refiner, symmetry
from usip_core.completion.config import CompletionConfig
from usip_core.completion.encoder import ScaleEncoder
from usip_core.networks.layers import build_perceptron, get_constant

# The fourth harmonic of the heading is invariant to a table's symmetry, so it can be learned
# exactly. The lower ones only select the quadrant.
_HARMONICS = (1.0, 2.0, 4.0)
_QUADRANTS = (0.0, math.pi / 2, math.pi, -math.pi / 2)
_ALIGNMENT_STEPS = 2
_ALIGNMENT_POINTS = 128
_ALIGNER_WIDTH = 48
_VOTE_WIDTHS = (1, 3, 3, 3, 1, 6)  # logit, hole offset, origin, hole centroid, scale, harmonics
_RESIDUAL_COUNT = 18
_RESIDUAL_GAINS = (50.0, 4.0)  # two gains separate an exact match, a near match and none


class ShapeFrame(NamedTuple):
    """A similarity transform with y up: a local frame in input coordinates."""

    origin: Tensor  # (B, 1, 3)
    scale: Tensor  # (B, 1, 1)
    heading: Tensor  # (B, 1, 1) rad, from +x toward +z

    def to_local(self, points: Tensor) -> Tensor:
        """Return (B, N, 3) input points in this frame."""
        return rotate_y(points - self.origin, -self.heading) / self.scale

    def to_input(self, points: Tensor) -> Tensor:
        """Return (B, N, 3) local points in input coordinates."""
        return rotate_y(points, self.heading) * self.scale + self.origin

    def compose_with(self, inner: "ShapeFrame") -> "ShapeFrame":
        """Return `inner`, which is relative to this frame, in input coordinates."""
        origin = self.to_input(inner.origin)
        return ShapeFrame(origin, self.scale * inner.scale, self.heading + inner.heading)

    def to_matrix(self) -> Tensor:
        """Return the (B, 4, 4) matrix of `to_local`."""
        axes = rotate_y(torch.eye(3, device=self.scale.device)[None], self.heading) / self.scale
        matrix = nn.functional.pad(torch.cat([axes, -axes @ self.origin.mT], dim=2), (0, 0, 0, 1))
        matrix[:, 3, 3] = 1
        return matrix

    def detach_tensors(self) -> "ShapeFrame":
        """Return this frame without gradients."""
        return ShapeFrame(*(tensor.detach() for tensor in self))

    def reset_to_identity(self, mask: Tensor) -> "ShapeFrame":
        """Return this frame, with the identity where the (B, 1, 1) `mask` is true."""
        pairs = zip(self, (0.0, 1.0, 0.0), strict=True)
        return ShapeFrame(*(tensor.masked_fill(mask, value) for tensor, value in pairs))


class ShapeFrameEstimate(NamedTuple):
    frames: list[ShapeFrame]  # successive refinements
    hole_centroid: Tensor  # (B, 1, 3) of the missing part, in input coordinates
    harmonics: Tensor  # (B, 1, 6) of the heading relative to `principal_heading`
    principal_heading: Tensor  # (B, 1, 1) of the part's major horizontal axis
    centers: Tensor  # (B, T, 3) of the regions, in input coordinates
    regions: Tensor  # (B, T, C) features
    vote_logits: Tensor  # (B, T, 1) weight of each region's vote
    hole_offsets: Tensor  # (B, T, 3) to the missing part, relative to `principal_heading`
    summary: Tensor  # (B, C) mean of `regions`


def rotate_y(points: Tensor, angle: Tensor) -> Tensor:
    """Return (B, N, 3) `points` rotated by (B, 1, 1) radians from +x toward +z."""
    # This is element-wise, since autocast would round a matrix product.
    cosines = angle.cos().where(get_constant((True, False, True), points.device), 1.0)
    sines = get_constant((-1.0, 0.0, 1.0), points.device) * angle.sin()
    return torch.addcmul(points * cosines, points.flip(2), sines)


def compute_harmonics(angle: Tensor) -> Tensor:
    """Return the (B, N, 6) cosines and sines of 1, 2 and 4 times the (B, N, 1) `angle`."""
    angles = angle * get_constant(_HARMONICS, angle.device)
    return torch.cat([angles.cos(), angles.sin()], dim=2)


def sample_from_outermost_point(points: Tensor, count: int) -> Tensor:
    """Return a (B, count, 3) farthest-point sample that is invariant to pose and duplicates."""
    outermost = (points - points.mean(dim=1, keepdim=True)).square().sum(dim=2).argmax(dim=1)
    points = torch.cat([ops.gather_rows(points, outermost[:, None]), points], dim=1)
    indices = ops.sample_farthest_points(points, count)
    columns = torch.arange(count, device=indices.device) % (1 + indices.count_nonzero(1)[:, None])
    return ops.gather_rows(points, indices.gather(1, columns))


def compute_principal_frame(cloud: Tensor) -> ShapeFrame:
    """Return the PCA frame of (B, N, 3) points, equivariant to translation, heading and scale."""
    origin = cloud.mean(dim=1, keepdim=True)
    centered = cloud - origin
    scale = vector_norm(centered, dim=2, keepdim=True).amax(dim=1, keepdim=True)
    x, _, z = (centered / scale).split(1, dim=2)
    moments = torch.cat([2 * x * z, x * x - z * z], dim=2).sum(dim=1, keepdim=True)
    heading = torch.atan2(*moments.split(1, dim=2)) / 2
    skewness = (x * heading.cos() + z * heading.sin()).pow(3).sum(dim=1, keepdim=True)
    return ShapeFrame(origin, scale, heading + math.pi * (skewness < 0))


class Aligner(nn.Module):
    """Corrects a frame's origin and heading, so that the cloud aligns with its mirror images."""

    def __init__(self, context_width: int) -> None:
        super().__init__()
        self.look = build_perceptron(3 + 2 * symmetry.FEATURE_WIDTH, _ALIGNER_WIDTH, _ALIGNER_WIDTH)
        self.decide = build_perceptron(_ALIGNER_WIDTH + context_width, 2 * _ALIGNER_WIDTH, 3)

    def forward(self, frame: ShapeFrame, cloud: Tensor, summary: Tensor) -> ShapeFrame:
        local_cloud = frame.to_local(cloud)
        points = local_cloud[:, :_ALIGNMENT_POINTS]
        residuals = symmetry.compute_symmetry_features(points, local_cloud)
        # A residual times its coordinate along the mirror plane is the gradient of a rotation.
        arms = points[..., ::2].repeat_interleave(residuals.shape[2] // 2, dim=2)
        pooled = self.look(torch.cat([points, residuals, 2 * residuals * arms], dim=2)).mean(dim=1)
        step = 0.1 * self.decide(torch.cat([4 * pooled, summary], dim=1)).float()[:, None]
        shift = step * get_constant((1.0, 0.0, 1.0), step.device)
        return ShapeFrame(frame.to_input(shift), frame.scale, frame.heading + step[..., 1:2])


class ShapeFrameEstimator(nn.Module):
    """Votes for the frame of a (B, N, 3) result of `sample_from_outermost_point`."""

    def __init__(self, config: CompletionConfig) -> None:
        super().__init__()
        width = config.widths[-1]
        self.encoder = ScaleEncoder(4, config.replace_fields({"attention_layers": 0}))
        self.place = nn.Linear(width + refiner.POSITION_WIDTH, width)
        layers = (refiner.TransformerLayer(width) for _ in range(config.framing_layers))
        self.exchange = nn.Sequential(*layers, nn.LayerNorm(width))
        self.vote = nn.Linear(width, sum(_VOTE_WIDTHS))
        self.aligner = Aligner(width)
        self.wholeness = build_perceptron(2 * width, width, 1)
        self.judge = build_perceptron(width + len(_RESIDUAL_GAINS) * _RESIDUAL_COUNT, width, 1)

    def forward(
        self, cloud: Tensor, cue: Tensor | float, principal: ShapeFrame
    ) -> ShapeFrameEstimate:
        """`cue` is one more input channel. The network reads `cloud` in the frame `principal`."""
        local_cloud = principal.to_local(cloud)
        regions = self.encoder(torch.cat([local_cloud, 0 * cloud[..., :1] + cue], dim=2))
        centers = local_cloud[:, : regions.shape[1]]
        regions = refiner.append_features(regions, refiner.encode_positions(centers))
        regions = self.exchange(self.place(regions))
        logits, hole_offsets, *votes = self.vote(regions).float().split(_VOTE_WIDTHS, dim=2)
        weights = logits.softmax(dim=1)
        votes = torch.cat([0.2 * votes[0], centers + votes[1], 0.2 * votes[2], votes[3]], dim=2)
        mean_vote = (weights * votes).sum(dim=1, keepdim=True)
        origin, hole, log_scale, harmonics = mean_vote.split(_VOTE_WIDTHS[2:], dim=2)

        summary, heading = regions.mean(dim=1), _decode_heading(harmonics.detach())
        frames = [principal.compose_with(ShapeFrame(origin, log_scale.exp(), heading))]
        for _ in range(_ALIGNMENT_STEPS):
            frames.append(self.aligner(frames[-1].detach_tensors(), cloud, summary))
        per_shape = frames, principal.to_input(hole), harmonics, principal.heading
        per_region = cloud[:, : regions.shape[1]], regions, logits, hole_offsets
        return ShapeFrameEstimate(*per_shape, *per_region, summary)

    def score_completeness(self, estimate: ShapeFrameEstimate) -> Tensor:
        """Return (B,) logits that nothing is missing."""
        # The highest vote weights mark a hole's boundary, which a complete shape lacks.
        boundary = (estimate.vote_logits.detach().softmax(dim=1) * estimate.regions).sum(dim=1)
        return self.wholeness(refiner.append_features(estimate.summary, boundary)).float()[:, 0]

    def score_input_frame(
        self, estimate: ShapeFrameEstimate, cloud: Tensor, canonical_hole: Tensor
    ) -> Tensor:
        """Return (B,) logits that the input frame is canonical, which implies `canonical_hole`."""
        frame = estimate.frames[-1].detach_tensors()
        lower, upper = cloud.amin(dim=1, keepdim=True), cloud.amax(dim=1, keepdim=True)
        residuals = (
            frame.origin,
            frame.scale.log(),
            (2 * frame.heading).sin() / 2,
            (frame.heading / 2).sin(),
            vector_norm(cloud, dim=2, keepdim=True).amax(dim=1, keepdim=True) - 1,
            (estimate.hole_centroid.detach() - canonical_hole) / 3,
            (lower + upper) / 2,  # 0 if centered on its bounding box
            lower[..., 1:2],  # 0 if standing on the floor
            vector_norm(canonical_hole, dim=2, keepdim=True) / 3,  # 0 if centered on its centroid
            canonical_hole / 3,
        )
        gains = get_constant(_RESIDUAL_GAINS, cloud.device)[:, None]
        features = (torch.cat(residuals, dim=2).abs() * gains).tanh().flatten(1)
        return self.judge(refiner.append_features(estimate.summary, features)).float()[:, 0]


def _decode_heading(harmonics: Tensor) -> Tensor:
    axis_angle = torch.atan2(harmonics[..., 5:], harmonics[..., 2:3]) / 4
    candidates = axis_angle + get_constant(_QUADRANTS, harmonics.device)[:, None]
    scores = (compute_harmonics(candidates) * harmonics).sum(dim=2, keepdim=True)
    return candidates.gather(1, scores.argmax(dim=1, keepdim=True))
