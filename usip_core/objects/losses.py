"""The regression losses on votes and boxes."""

import torch
from torch import Tensor
from torch.nn import functional

from usip_core.geometry import rotate_z
from usip_core.networks.layers import get_constant
from usip_core.objects.box_head import BoxPrediction, encode_boxes, encode_size
from usip_core.objects.config import ObjectClass
from usip_core.objects.proposer import Votes, encode_yaw

# These scale the errors of x, y, bottom z, the three log sizes and the yaw to roughly meters.
_BOX_WEIGHTS = (1.0, 2.0, 1.5, 3.0, 2.5, 2.5, 3.0)


def compute_box_loss(prediction: BoxPrediction, boxes: Tensor, object_class: ObjectClass) -> Tensor:
    """Return the (B,) smooth L1 loss plus heading cross-entropy against (B, 7) crop-frame boxes."""
    quadrant, target = encode_boxes(boxes, object_class)
    encoding = prediction.box_encodings[torch.arange(len(boxes), device=boxes.device), quadrant % 2]
    error = functional.smooth_l1_loss(encoding, target, reduction="none", beta=0.03)
    heading_loss = functional.cross_entropy(prediction.quadrant_logits, quadrant, reduction="none")
    return (error * get_constant(_BOX_WEIGHTS, boxes.device)).sum(dim=1) + heading_loss


def compute_shape_vote_loss(votes: Votes, boxes: Tensor, object_class: ObjectClass) -> Tensor:
    """Return the (C,) L1 loss of each cell's size and yaw vote against its row of (C, 7) boxes."""
    size_errors = 2 * (votes.log_sizes - encode_size(boxes[:, 3:6], object_class))
    yaw_errors = 0.5 * (votes.yaw_encoding - encode_yaw(boxes[:, 6]))
    return torch.cat([size_errors, yaw_errors], dim=1).abs().sum(dim=1)


def estimate_iou(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the (B,) IoU of (B, 7) boxes as if aligned, with a penalty on their yaw difference."""
    offsets = rotate_z(boxes[:, :3] - targets[:, :3], -targets[:, 6]).abs()
    sizes, target_sizes = boxes[:, 3:6], targets[:, 3:6]
    sides = ((sizes + target_sizes) / 2 - offsets).minimum(sizes.minimum(target_sizes)).clamp(min=0)
    intersection = _compute_volumes(sides) * (1 - 0.6 * (boxes[:, 6] - targets[:, 6]).sin().abs())
    return intersection / (_compute_volumes(sizes) + _compute_volumes(target_sizes) - intersection)


def _compute_volumes(sizes: Tensor) -> Tensor:
    """The backward pass of `prod` counts zeros on the host, which a CUDA graph cannot capture."""
    length, width, height = sizes.unbind(dim=1)
    return length * width * height
