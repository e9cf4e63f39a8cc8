"""Classifies a partial shape, and estimates its up axis and the camera that saw it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import cross
from torch.nn.functional import normalize

from usip_core.completion import refiner
from usip_core.completion.config import CLASS_COUNT, CompletionConfig
from usip_core.completion.encoder import ScaleEncoder
from usip_core.networks.layers import build_perceptron

# The input frame's x, y and z axes and the direction of its origin. They are priors: a camera is
# seldom rolled, and is often at the origin.
_CUE_VECTOR_COUNT = 4
_CUE_SCALAR_COUNT = 3


class FrameCues(NamedTuple):
    """What the input's frame says about a cloud that was normalized to the unit ball."""

    origin: Tensor  # (B, 1, 3) the frame's origin, or the viewpoint if that is known
    has_viewpoint: Tensor  # (B, 1, 1) 1 if `origin` is the viewpoint
    has_up: Tensor  # (B, 1, 1) 1 if the user declared +y as up


class ViewPose(NamedTuple):
    """K hypotheses for each cloud, in its coordinates."""

    up: Tensor  # (B, K, 3) unit vectors
    direction: Tensor  # (B, K, 3) unit vectors from the centroid to the camera
    inverse_distance: Tensor  # (B, K, 1) of the camera, in 1 / radii

    def select_hypotheses(self, indices: Tensor) -> "ViewPose":
        """Return the hypotheses of (B,) `indices`, with K = 1 and without gradients."""
        indices = indices[:, None, None]
        return ViewPose(*(tensor.detach().take_along_dim(indices, 1) for tensor in self))

    def compute_level_axes(self) -> Tensor:
        """Return (B, 3, 3) rows: horizontally toward the camera, up, and their cross product."""
        lateral = normalize(cross(self.direction, self.up), dim=2)
        return torch.cat([cross(self.up, lateral), self.up, lateral], dim=1)

    def get_camera(self) -> Tensor:
        """Return the (B, K, 3) camera positions."""
        return self.direction / self.inverse_distance


class ViewEstimate(NamedTuple):
    poses: ViewPose
    pose_logits: Tensor  # (B, K)
    class_logits: Tensor  # (B, CLASS_COUNT)


def rotate_into(points: Tensor, axes: Tensor) -> Tensor:
    """Return the coordinates of (B, N, 3) `points` along the rows of (B, 3, 3) `axes`."""
    with torch.autocast("cpu" if points.is_cpu else "cuda", enabled=False):
        return points @ axes.mT


class ViewEstimator(nn.Module):
    """Maps a (B, N, 3) farthest-point sample in the unit ball to `hypothesis_count` poses.

    Its layers are sized like a ShapeFrameEstimator's, whose weights can thus initialize them.
    """

    def __init__(self, config: CompletionConfig, hypothesis_count: int) -> None:
        super().__init__()
        width = config.widths[-1]
        self.output_widths = [CLASS_COUNT, 2 * (4 + _CUE_VECTOR_COUNT) * hypothesis_count]
        self.encoder = ScaleEncoder(4, config.replace_fields({"attention_layers": 0}))
        self.embed_regions = nn.Linear(width + refiner.POSITION_WIDTH, width)
        self.embed_cues = build_perceptron(3 * _CUE_VECTOR_COUNT + _CUE_SCALAR_COUNT, width, width)
        layers = (refiner.TransformerLayer(width) for _ in range(config.view_layers))
        self.transformer = nn.Sequential(*layers, nn.LayerNorm(width))
        self.head = build_perceptron(2 * width, 2 * width, sum(self.output_widths))

    def forward(
        self, cloud: Tensor, cues: FrameCues, prior: ViewPose | None = None
    ) -> ViewEstimate:
        """Return corrections of `prior`, or without one, hypotheses from the input's frame."""
        identity = torch.eye(3, device=cloud.device).expand(len(cloud), 3, 3)
        axes = identity if prior is None else prior.compute_level_axes()
        local_cloud = rotate_into(cloud, axes)
        distance = cues.origin.norm(dim=2, keepdim=True)
        origin = rotate_into(cues.origin, axes) / distance.clamp(min=1)
        vectors = torch.cat([axes.mT, origin], dim=1)
        scalars = torch.cat([2 / (1 + distance), cues.has_viewpoint, cues.has_up], dim=2)
        context = self.embed_cues(torch.cat([vectors.flatten(1)[:, None], scalars], dim=2))

        regions = self.encoder(nn.functional.pad(local_cloud, (0, 1)))
        positions = refiner.encode_positions(local_cloud[:, : regions.shape[1]])
        regions = self.embed_regions(refiner.append_features(regions, positions))
        tokens = self.transformer(torch.cat([context, regions + context], dim=1))
        summary = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
        class_logits, outputs = self.head(summary).float().split(self.output_widths, dim=1)

        # Each direction is a free vector plus a weighted sum of the cue vectors.
        outputs = outputs.unflatten(1, (-1, 4 + _CUE_VECTOR_COUNT))
        free, extras, gains = outputs.split([3, 1, _CUE_VECTOR_COUNT], dim=2)
        directions = rotate_into(free + rotate_into(gains, vectors.mT), axes.mT)
        if prior is None:
            # Each hypothesis of the up axis starts at one of the input's axes.
            directions = directions + torch.cat(
                [identity, -identity, 0 * identity.repeat(1, 2, 1)], dim=1
            )
        else:
            directions = 0.2 * directions + torch.cat([prior.up, prior.direction], dim=1)
        up, direction = normalize(directions, dim=2).chunk(2, dim=1)
        pose_logits, distance_logits = extras.chunk(2, dim=1)
        poses = ViewPose(up, direction, 0.02 + 0.9 * distance_logits.sigmoid())
        return ViewEstimate(poses, pose_logits[..., 0], class_logits)
