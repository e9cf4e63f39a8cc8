"""The completion network for depth camera views."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.completion import frame_estimation, symmetry
from usip_core.completion.config import CompletionConfig
from usip_core.completion.decoder import Pyramid
from usip_core.completion.frame_estimation import ShapeFrameEstimate
from usip_core.completion.network import ShapeNetwork
from usip_core.completion.view_estimation import ViewEstimator, ViewPose, rotate_into
from usip_core.networks.layers import build_perceptron

_HYPOTHESIS_COUNT = 6  # one for each direction of the input's axes
_CONFIDENCE_WIDTH = 48
_RAY_GAINS = (20.0, 4.0)  # 1 / radii; two gains resolve both the surface and the far side


class ViewCompletion(NamedTuple):
    """All coordinates are along `axes`."""

    axes: Tensor  # (B, 3, 3) rows of the level frame, in input coordinates
    pyramid: Pyramid
    confidence_logits: Tensor  # (B, count) high if a fine point lies on the true surface
    estimate: ShapeFrameEstimate


def compare_with_rays(points: Tensor, cloud: Tensor, camera: Tensor, k: int) -> Tensor:
    """Return (B, Q, k, 2) for the `k` rays from (B, 1, 3) `camera` to `cloud` nearest to `points`.

    The columns are the distance to the ray, and how far a point lies behind the ray's end.
    """
    offsets, rays = points - camera, cloud - camera
    depths, ray_depths = offsets.norm(dim=2, keepdim=True), rays.norm(dim=2, keepdim=True)
    directions, ray_directions = offsets / depths, rays / ray_depths
    indices = ops.find_k_nearest(directions, ray_directions, k)
    nearest = ops.gather_rows(torch.cat([ray_directions, ray_depths], dim=2), indices)
    distances = (nearest[..., :3] - directions[:, :, None]).norm(dim=3) * depths
    return torch.stack([distances, depths - nearest[..., 3]], dim=3)


class ConfidenceHead(nn.Module):
    """Scores fine points by their parents' features, the input's mirror images and its rays."""

    def __init__(self, parent_width: int) -> None:
        super().__init__()
        inputs = 6 + symmetry.FEATURE_WIDTH + 2 * len(_RAY_GAINS)
        self.embed_parents = build_perceptron(parent_width, parent_width, _CONFIDENCE_WIDTH)
        self.embed_points = nn.Linear(inputs, _CONFIDENCE_WIDTH)
        self.head = build_perceptron(_CONFIDENCE_WIDTH, _CONFIDENCE_WIDTH // 2, 1)

    def forward(self, pyramid: Pyramid, rows: Tensor, cloud: Tensor, camera: Tensor) -> Tensor:
        points, parents = pyramid.fine.detach(), pyramid.medium.detach()
        offsets = (points.unflatten(1, (parents.shape[1], -1)) - parents[:, :, None]).flatten(1, 2)
        rays = compare_with_rays(points, cloud, camera, 1)[:, :, 0]
        features = [points, 10 * offsets, symmetry.compute_symmetry_features(points, cloud)]
        features += [(gain * rays).tanh() for gain in _RAY_GAINS]
        hidden = self.embed_points(torch.cat(features, dim=2)).unflatten(1, (parents.shape[1], -1))
        return self.head((hidden + self.embed_parents(rows)[:, :, None]).relu()).flatten(1).float()


class ViewNetwork(ShapeNetwork):
    """A ShapeNetwork that levels its input first, knows the camera and scores each point."""

    def __init__(self, config: CompletionConfig) -> None:
        super().__init__(config)
        del self.wholeness, self.framer.wholeness, self.framer.judge
        self.view_estimator = ViewEstimator(config, _HYPOTHESIS_COUNT)
        self.view_refiner = ViewEstimator(config, 1)
        self.embed_camera = nn.Linear(4, config.widths[-1])
        self.confidence = ConfidenceHead(config.refining_widths[1])

    def complete_view(self, cloud: Tensor, pose: ViewPose) -> ViewCompletion:
        """Complete a (B, points, 3) farthest-point sample in the unit ball, seen from `pose`."""
        axes = pose.compute_level_axes()
        cloud, direction = rotate_into(cloud, axes), rotate_into(pose.direction, axes)
        cue = 2 * direction[..., 1:2]
        # The camera's azimuth, which is 0 here, replaces the principal axis.
        principal = frame_estimation.compute_principal_frame(cloud)
        estimate = self.framer(cloud, cue, principal._replace(heading=0 * cue))

        frame = estimate.frames[-1].detach_tensors()
        local_direction = frame_estimation.rotate_y(direction, -frame.heading)
        context = self.embed_camera(torch.cat([local_direction, pose.inverse_distance], dim=2))
        regions, summary = estimate.regions + context, estimate.summary + context[:, 0]
        cloud, hole = frame.to_local(cloud), frame.to_local(estimate.hole_centroid.detach())
        encoding = self.encode_cloud(cloud, hole, torch.ones_like(cue), cue)
        encoding = self.add_frame_features(encoding, summary, regions)
        pyramid, rows = self.decoder.decode_with_features(
            encoding, self.config.generated[0], cloud, hole
        )
        camera = frame.to_local(direction / pose.inverse_distance)
        logits = self.confidence(pyramid, rows, cloud, camera)
        return ViewCompletion(axes, Pyramid(*map(frame.to_input, pyramid)), logits, estimate)
