"""The completion network for single shapes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core.completion import frame_estimation, symmetry
from usip_core.completion.config import SHAPE_POINT_COUNT, THRESHOLDS, CompletionConfig
from usip_core.completion.decoder import Decoder, Pyramid
from usip_core.completion.encoder import Encoding, build_encoder, sample_in_fps_order
from usip_core.completion.frame_estimation import ShapeFrame, ShapeFrameEstimate
from usip_core.networks.layers import build_perceptron

_CUE_WIDTH = 5  # the hole's centroid, whether that is an estimate, and the missing fraction


class FramePrediction(NamedTuple):
    """The additional outputs of a network with a frame estimator."""

    estimate: ShapeFrameEstimate
    frame: ShapeFrame  # the last estimate, or the identity
    canonical_logits: Tensor  # (B,) high if the input is in ShapeNet's frame
    uses_input_frame: Tensor  # (B,) true where `frame` is the identity
    completeness_logits: Tensor  # (B,) high if nothing is missing


class ShapeNetwork(nn.Module):
    def __init__(self, config: CompletionConfig) -> None:
        super().__init__()
        self.config, width = config, config.widths[-1]
        inputs = 3 + config.cues * (_CUE_WIDTH + symmetry.FEATURE_WIDTH)
        self.encoder, self.decoder = build_encoder(inputs, config), Decoder(config)
        if config.cues:
            self.frame = nn.Linear(_CUE_WIDTH, config.code_width)
        if config.framing_layers:
            self.framer = frame_estimation.ShapeFrameEstimator(config)
            self.summary = nn.Linear(width, config.code_width)
            self.borrow = nn.Linear(width, width)  # projects the frame estimator's regions
            self.wholeness = build_perceptron(config.code_width, width, 1)

    def forward(
        self, partial: Tensor, count: int, is_canonical: Tensor
    ) -> tuple[Pyramid, FramePrediction | None]:
        """Return the `count` missing points of (B, N, 3) shapes, in input coordinates.

        is_canonical: (B,) true if the input claims ShapeNet's frame. A frame estimator verifies it.
        """
        centroid = partial.mean(dim=1, keepdim=True)
        return self.complete_sample(self.sample_input(partial), centroid, is_canonical, count)

    def sample_input(self, partial: Tensor) -> Tensor:
        """Return the (B, points, 3) farthest-point sample of (B, N, 3) shapes."""
        if self.config.framing_layers:
            return frame_estimation.sample_from_outermost_point(partial, self.config.points)
        return sample_in_fps_order(partial, self.config.points)

    def complete_sample(
        self, cloud: Tensor, centroid: Tensor, is_canonical: Tensor, count: int
    ) -> tuple[Pyramid, FramePrediction | None]:
        """Return `forward`'s result, from `sample_input`'s and the shapes' (B, 1, 3) centroids."""
        if not self.config.cues:
            return self.decoder(self.encoder(cloud), count, cloud), None
        mask, (hole, fraction_cue) = is_canonical[:, None, None], _compute_cues(centroid, count)
        if not self.config.framing_layers:
            encoding = self.encode_cloud(cloud, hole * mask, ~mask, fraction_cue)
            return self.decoder(encoding, count, cloud, hole * mask), None

        estimate, logits = self.estimate_frame(cloud, centroid, count)
        mask = mask & (logits > THRESHOLDS.min_logit)[:, None, None]
        frame = estimate.frames[-1].detach_tensors().reset_to_identity(mask)
        cloud = frame.to_local(cloud)
        hole = frame.to_local(hole.where(mask, estimate.hole_centroid.detach()))
        encoding = self.encode_cloud(cloud, hole, ~mask, fraction_cue)
        encoding = self.add_frame_features(encoding, estimate.summary, estimate.regions)
        pyramid = self.decoder(encoding, count, cloud, hole)
        levels = frame.to_input(torch.cat(pyramid, dim=1)).split([p.shape[1] for p in pyramid], 1)
        completeness = self.framer.score_completeness(estimate).detach()
        completeness = completeness + self.wholeness(encoding.code).float()[:, 0]
        prediction = FramePrediction(estimate, frame, logits, mask[:, 0, 0], completeness)
        return Pyramid(*levels), prediction

    def estimate_frame(
        self, cloud: Tensor, centroid: Tensor, count: int
    ) -> tuple[ShapeFrameEstimate, Tensor]:
        """Return the estimate, and (B,) logits that the input is in ShapeNet's frame."""
        hole, fraction_cue = _compute_cues(centroid, count)
        estimate = self.framer(cloud, fraction_cue, frame_estimation.compute_principal_frame(cloud))
        return estimate, self.framer.score_input_frame(estimate, cloud, hole)

    def add_frame_features(self, encoding: Encoding, summary: Tensor, regions: Tensor) -> Encoding:
        """Return `encoding` plus the frame estimator's (B, C) `summary` and (B, T, C) `regions`."""
        code = encoding.code + self.summary(summary)
        return Encoding(code, self.borrow(regions) + encoding.regions)

    def encode_cloud(
        self, cloud: Tensor, hole: Tensor, is_estimate: Tensor, cue: Tensor | float
    ) -> Encoding:
        """Return the encoding of a sample, whose hole has the (B, 1, 3) centroid `hole`."""
        cues = torch.cat([2 * hole, is_estimate, 0 * hole[..., :1] + cue], dim=2)
        features = symmetry.compute_symmetry_features(cloud, cloud)
        inputs = torch.cat([cloud, features, cues.expand(-1, cloud.shape[1], -1)], dim=2)
        code, regions = self.encoder(inputs)
        return Encoding(code + self.frame(cues[:, 0]), regions)


def _compute_cues(centroid: Tensor, count: int) -> tuple[Tensor, float]:
    """Return the hole centroid that centers the complete shape, and the scaled missing fraction."""
    fraction = count / SHAPE_POINT_COUNT
    return centroid * (1 - 1 / fraction), 4 * fraction - 1
