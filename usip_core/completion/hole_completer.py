"""Completes a shape that is known from all sides, except for one hole."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usip_core.arrays import Floats, as_float32
from usip_core.completion.config import SHAPE_POINT_COUNT, THRESHOLDS
from usip_core.completion.network import ShapeNetwork
from usip_core.errors import InputError
from usip_core.geometry import compute_bounding_sphere, parse_axis
from usip_core.runtime.cuda_graphs import wrap_in_cuda_graph

_MAX_POINT_COUNT = 50_000  # larger clouds are subsampled; the network reads far fewer


class HoleInputs(NamedTuple):
    cloud: Tensor  # (1, points, 3)
    centroid: Tensor  # (1, 1, 3) of the whole input
    is_canonical: Tensor  # (1,)


class HoleOutputs(NamedTuple):
    missing: Tensor  # (count, 3)
    frame: Tensor  # (4, 4)
    completeness_logit: Tensor  # ()
    canonical_logit: Tensor  # ()
    uses_input_frame: Tensor  # ()


class HoleCompletion(NamedTuple):
    missing: Floats  # (count, 3) in the input's frame
    frame: Floats  # (4, 4) from the input's frame to the network's
    completeness_logit: float  # high if nothing is missing
    canonical_logit: float  # high if the input has ShapeNet's frame and the stated hole size
    uses_input_frame: bool  # whether that frame was accepted


def infer_hole(network: ShapeNetwork, inputs: HoleInputs, count: int) -> HoleOutputs:
    """Return the `count` missing points of one shape. All sizes are fixed, for a CUDA graph."""
    pyramid, prediction = network.complete_sample(*inputs, count)
    if prediction is None:
        identity = torch.eye(4, device=inputs.cloud.device)
        logit = identity[0, 0] - torch.inf
        return HoleOutputs(pyramid.fine[0], identity, logit, logit, inputs.is_canonical[0])
    logits = prediction.completeness_logits[0], prediction.canonical_logits[0]
    flags = *logits, prediction.uses_input_frame[0]
    return HoleOutputs(pyramid.fine[0], prediction.frame.to_matrix()[0], *flags)


class HoleCompleter:
    def __init__(self, network: ShapeNetwork, device: torch.device) -> None:
        self._network, self._device = network.to(device), device
        self._infer = wrap_in_cuda_graph(functools.partial(infer_hole, network), device)
        counts = network.config.generated
        self.point_counts = {round(100 * count / SHAPE_POINT_COUNT): count for count in counts}

    def __call__(self, points: Floats, missing: int, up: str, fit: bool) -> HoleCompletion:
        """Complete (N, 3) `points` in random order. The other arguments are ShapeOptions."""
        rotation, points = make_y_up_rotation(up), points[:_MAX_POINT_COUNT]
        points = points.take(np.lexsort(points.T), axis=0) @ rotation.T  # sampling starts at row 0
        is_canonical = self.is_plausibly_canonical(points, missing, fit)
        center, radius = np.zeros(3), np.ones(1)
        if not is_canonical:
            center, radius = compute_bounding_sphere(points)
        batch = torch.from_numpy(as_float32((points - center) / radius))[None]
        inputs = self._network.sample_input(batch), batch.mean(dim=1, keepdim=True)
        inputs_on_device = (
            tensor.to(self._device) for tensor in (*inputs, torch.tensor([is_canonical]))
        )
        outputs = self._infer(HoleInputs(*inputs_on_device), self.point_counts[missing])
        generated, frame, *flags = (tensor.cpu().numpy() for tensor in outputs)
        matrix = np.r_[np.c_[rotation, -center.ravel()] / radius, [(0, 0, 0, 1)]]
        generated = (generated * radius + center) @ rotation
        return HoleCompletion(generated, frame @ matrix, *(flag.item() for flag in flags))

    def is_plausibly_canonical(self, points: Floats, missing: int, fit: bool) -> bool:
        """Return whether size and position fit ShapeNet's frame. A frame estimator can overrule."""
        radius = np.sqrt(np.einsum("nc,nc->n", points, points).max())
        asymmetry = np.linalg.norm(np.einsum("nc->c", points)) / (len(points) * radius)
        is_plausible = asymmetry > THRESHOLDS.min_asymmetry and radius <= THRESHOLDS.max_radius
        has_cues = self._network.config.cues
        if fit or not is_plausible:
            if has_cues:
                return False
            raise InputError("these weights need the complete shape centered in the unit ball")
        expected_asymmetry = THRESHOLDS.asymmetry_slope * missing / 100
        is_asymmetric = asymmetry > THRESHOLDS.asymmetry_offset + expected_asymmetry
        min_radius = THRESHOLDS.min_asymmetric_radius if is_asymmetric else THRESHOLDS.min_radius
        return not has_cues or bool(radius >= min_radius)


@functools.cache
def make_y_up_rotation(up: str) -> Floats:
    """Return the (3, 3) rotation of `up` to y. The forward axis is x, or y if x is up."""
    upward, forward = parse_axis(up), np.eye(3)[int(up[-1] == "x")]
    return np.array([forward, upward, np.cross(forward, upward)])
