"""Classifies a cloud, and completes it if it is one camera's view of an object."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usip_core import ops
from usip_core.arrays import Floats, Mask, as_float32
from usip_core.completion.config import MAX_READ_POINT_COUNT, THRESHOLDS
from usip_core.completion.frame_estimation import sample_from_outermost_point
from usip_core.completion.view_estimation import FrameCues, ViewPose, rotate_into
from usip_core.completion.view_network import ViewNetwork, compare_with_rays
from usip_core.geometry import compute_bounding_sphere
from usip_core.networks.layers import get_constant
from usip_core.runtime.cuda_graphs import wrap_in_cuda_graph

_MIRROR_SIGNS = (((1.0, 1.0, 1.0),), ((-1.0, 1.0, 1.0),))
_MAX_RAY_COUNT = 16_384
_COMPARED_RAY_COUNT = 3
_SPACING_RAY_COUNT = 64


class ViewInputs(NamedTuple):
    cloud: Tensor  # (1, points, 3) in the unit ball
    cues: Tensor  # (1, 1, 5) the columns of FrameCues
    pose: Tensor  # (1, 1, 7) the columns of ViewPose; unused by `estimate_view`


class EstimateOutputs(NamedTuple):
    poses: Tensor  # (1, K, 7)
    pose_probabilities: Tensor  # (K,)
    class_logits: Tensor  # (CLASS_COUNT,)


class ViewOutputs(NamedTuple):
    generated: Tensor  # (2 * count, 3)
    confidences: Tensor  # (2 * count,)
    camera: Tensor  # (3,)
    axes: Tensor  # (3, 3) of the level frame
    frame: Tensor  # (4, 4) from the level frame to the network's


class ViewAnalysis(NamedTuple):
    """What the first estimator says about a cloud."""

    class_logits: Floats  # (CLASS_COUNT,)
    ups: Floats  # (K, 3) hypotheses, the likeliest first
    up_probabilities: Floats  # (K,)
    camera: Floats  # (3,) in the input's frame
    is_camera_exact: bool  # whether it was given, or is the origin
    center: Floats  # (3,)
    radius: float
    inputs: ViewInputs  # with the likeliest pose


def _split_cues(cues: Tensor) -> FrameCues:
    return FrameCues(*cues.split([3, 1, 1], dim=2))


def estimate_view(network: ViewNetwork, inputs: ViewInputs, _: None) -> EstimateOutputs:
    """Return the classes and pose hypotheses of one cloud."""
    poses, logits, class_logits = network.view_estimator(inputs.cloud, _split_cues(inputs.cues))
    return EstimateOutputs(torch.cat(poses, dim=2), logits[0].softmax(dim=0), class_logits[0])


def infer_view(
    network: ViewNetwork, inputs: ViewInputs, is_exact: tuple[bool, bool]
) -> ViewOutputs:
    """Return one view's completion. `is_exact` tells whether its up axis and its camera are."""
    pose = prior = ViewPose(*inputs.pose.split([3, 3, 1], dim=2))
    if not all(is_exact):
        pose = network.view_refiner(inputs.cloud, _split_cues(inputs.cues), prior).poses
        up, (_, *camera) = (prior if is_exact[0] else pose).up, prior if is_exact[1] else pose
        pose = ViewPose(up, *camera)
    # The mirror image is completed too. Where the network errs, it errs in another way there.
    signs = get_constant(_MIRROR_SIGNS, inputs.cloud.device)
    poses = ViewPose(pose.up * signs, pose.direction * signs, pose.inverse_distance.expand(2, 1, 1))
    axes, pyramid, logits, estimate = network.complete_view(inputs.cloud * signs, poses)
    generated = (rotate_into(pyramid.fine, axes.mT) * signs).flatten(0, 1)
    camera, frame = pose.get_camera()[0, 0], estimate.frames[-1].to_matrix()[0]
    return ViewOutputs(generated, logits.flatten().sigmoid(), camera, axes[0], frame)


class ViewCompleter:
    def __init__(self, network: ViewNetwork, device: torch.device) -> None:
        self._point_count, self._device = network.to(device).config.points, device
        self._estimate = wrap_in_cuda_graph(functools.partial(estimate_view, network), device)
        self._infer = wrap_in_cuda_graph(functools.partial(infer_view, network), device)

    def analyze_cloud(self, points: Floats, viewpoint: Floats | None, has_up: bool) -> ViewAnalysis:
        """Return the analysis of (N, 3) `points` in random order. With `has_up`, that is +y."""
        points = points[:MAX_READ_POINT_COUNT].astype(np.float64)
        (center,), ((radius,),) = compute_bounding_sphere(points)
        cloud = torch.from_numpy(as_float32((points - center) / radius))[None]
        origin = ((0 if viewpoint is None else viewpoint) - center) / radius
        cues = torch.tensor([[[*origin, viewpoint is not None, has_up]]], dtype=torch.float32)
        tensors = sample_from_outermost_point(cloud, self._point_count), cues, cues[..., :1]
        inputs = ViewInputs(*(tensor.to(self._device) for tensor in tensors))
        poses, probabilities, class_logits = (
            tensor.cpu().numpy() for tensor in self._estimate(inputs, None)
        )
        order = np.argsort(-probabilities)
        pose, distance = poses[0, order[0]].copy(), max(float(np.linalg.norm(origin)), 1e-6)
        # A camera has all of its points in front of it.
        is_at_origin = (points @ center).min() > 0
        is_at_origin &= pose[3:6] @ origin > THRESHOLDS.min_camera_cosine * distance
        if is_exact := bool(viewpoint is not None or is_at_origin):
            pose[3:] = *origin / distance, 1 / distance
        camera = center + radius * pose[3:6] / pose[6]
        inputs = inputs._replace(pose=torch.from_numpy(pose).to(self._device)[None, None])
        hypotheses = poses[0, order, :3], probabilities[order]
        return ViewAnalysis(class_logits, *hypotheses, camera, is_exact, center, radius, inputs)

    def complete_view(
        self, points: Floats, scene: Floats, analysis: ViewAnalysis, is_level: bool = False
    ) -> tuple[Floats, Floats]:
        """Return the (M, 3) hidden surface of `points`, and the (4, 4) transform to its frame.

        scene: (N, 3) all that the camera measured, in random order.
        is_level: whether +y is exactly up.
        """
        inputs, center, radius = analysis.inputs, analysis.center, analysis.radius
        if is_level:
            up = inputs.pose.new_tensor([[[0.0, 1.0, 0.0]]])
            inputs = inputs._replace(pose=torch.cat([up, inputs.pose[..., 3:]], dim=2))
        outputs = self._infer(inputs, (is_level, analysis.is_camera_exact))
        generated, confidences, camera, axes, frame = (tensor.cpu().numpy() for tensor in outputs)
        is_near = np.linalg.norm(generated, axis=1) < THRESHOLDS.max_view_growth
        generated = generated[is_near & (confidences > THRESHOLDS.min_confidence)]
        measured = as_float32((points[:MAX_READ_POINT_COUNT] - center) / radius)
        distances = ops.compute_nearest_distances(generated, measured)
        generated = generated[distances > THRESHOLDS.min_generated_distance]
        generated = generated[~find_free_points(generated, (scene - center) / radius, camera)]
        matrix = np.r_[np.c_[axes, -axes @ center] / radius, [(0, 0, 0, 1)]]
        return center + radius * generated.astype(np.float64), frame @ matrix


def find_free_points(points: Floats, scene: Floats, camera: Floats) -> Mask:
    """Return the (M,) mask of `points` that rays from `camera` to `scene` passed through.

    Lengths are in radii of the object, which is at the origin.
    """
    if not len(points):
        return np.zeros(0, bool)
    # Only the rays in and near the cone around `points` can pass them.
    axis = camera / np.linalg.norm(camera)
    point_versines, ray_versines = (
        1 - (camera - cloud) @ axis / np.linalg.norm(cloud - camera, axis=1).clip(1e-9)
        for cloud in (points, scene)
    )
    scene = scene[ray_versines <= max(1.5 * point_versines.max(), ray_versines.min())][
        :_MAX_RAY_COUNT
    ]
    queries, ends, origin = (
        torch.from_numpy(as_float32(cloud))[None] for cloud in (points, scene, camera[None])
    )
    distances, depths = compare_with_rays(queries, ends, origin, _COMPARED_RAY_COUNT)[0].numpy().T
    # A ray also passes what lies between it and its neighbors.
    neighbors = compare_with_rays(ends[:, :_SPACING_RAY_COUNT], ends, origin, _COMPARED_RAY_COUNT)
    max_distance = max(float(neighbors[0, :, -1, 0].median()), THRESHOLDS.max_ray_distance)
    is_passed = (depths < -THRESHOLDS.min_free_depth).all(axis=0)
    return np.asarray(is_passed & (distances[0] < max_distance))
