"""The head that predicts a crop's score, label and box, all in the crop frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core.networks.layers import Mlp, get_constant
from usip_core.objects.config import ClassGroup, ObjectClass

_RIGHT_ANGLE = math.pi / 2


def encode_size(sizes: Tensor, object_class: ObjectClass) -> Tensor:
    """Return the (B, 3) logarithms of `sizes` relative to the class's anchor size."""
    return (sizes / get_constant(object_class.typical_size, sizes.device)).log()


def decode_size(log_sizes: Tensor, object_class: ObjectClass) -> Tensor:
    """Return (B, 3) sizes in meters: the inverse of `encode_size`, clamped to the class limits."""
    anchor_size = get_constant(object_class.typical_size, log_sizes.device)
    return anchor_size * log_sizes.clamp(*object_class.log_size_limits).exp()


class BoxPrediction(NamedTuple):
    """The crop frame is aligned with the proposal, so the heading is near a multiple of 90°.

    A rear view fits a car along either axis. Each axis has its own box: their mean fits neither.
    """

    score_logit: Tensor  # (B,)
    quadrant_logits: Tensor  # (B, 4) heading 0, 90, 180 or 270 degrees
    box_encodings: Tensor  # (B, 2, 7) one box per axis, as `encode_boxes` returns it
    slopes: Tensor  # (B, 2) ground gradient along x and y
    label_logits: Tensor  # (B, L) for the labels of the class group
    iou_logit: Tensor  # (B,) predicted IoU with the ground-truth box

    def decode_boxes(self, object_class: ObjectClass) -> Tensor:
        """Return (B, 7) boxes in the crop frame, for the most probable axis and heading."""
        probabilities = self.quadrant_logits.softmax(dim=1).unflatten(1, (2, 2))
        rows = torch.arange(len(probabilities), device=probabilities.device)
        axis = probabilities.sum(dim=1).argmax(dim=1)
        quadrant = axis + 2 * probabilities[rows, :, axis].argmax(dim=1)
        encoding = self.box_encodings[rows, axis]
        size = decode_size(encoding[:, 3:6], object_class)
        center_z, yaw = encoding[:, 2] + size[:, 2] / 2, encoding[:, 6] + quadrant * _RIGHT_ANGLE
        return torch.column_stack([encoding[:, :2], center_z, size, yaw])


def encode_boxes(boxes: Tensor, object_class: ObjectClass) -> tuple[Tensor, Tensor]:
    """Return (B,) heading quadrants, and (B, 7) rows of x, y, bottom z, log size, yaw residual."""
    quadrant = torch.round(boxes[:, 6] / _RIGHT_ANGLE)
    bottom_z, yaw_residual = boxes[:, 2] - boxes[:, 5] / 2, boxes[:, 6] - quadrant * _RIGHT_ANGLE
    log_sizes = encode_size(boxes[:, 3:6], object_class)
    encoding = torch.column_stack([boxes[:, :2], bottom_z, log_sizes, yaw_residual])
    return quadrant.long() % 4, encoding


class BoxHead(nn.Module):
    def __init__(self, width: int, group: ClassGroup) -> None:
        super().__init__()
        self.layers = Mlp(width, (width, 1 + 4 + 2 * 7 + 2), linear_output=True)
        nn.init.normal_(self.layers.get_layers()[-1].weight, std=1e-3)
        self.logit_count = 1 + len(group.labels)  # the IoU, then the labels
        self.labels = nn.Linear(width, self.logit_count) if group.object_class.has_labels else None

    def forward(self, code: Tensor) -> BoxPrediction:
        hidden, outputs = self.layers.collect_layer_outputs(code)
        score, quadrants, encodings, slopes = outputs.float().split([1, 4, 14, 2], dim=1)
        extra = self.labels(hidden) if self.labels else score.new_zeros(len(code), self.logit_count)
        label_logits, iou_logit = extra[:, 1:].float(), extra[:, 0].float()
        # The regression targets are small, so unscaled optimizer steps would make them noisy.
        encodings, slopes = 0.25 * encodings.unflatten(1, (2, 7)), 0.05 * slopes
        return BoxPrediction(score[:, 0], quadrants, encodings, slopes, label_logits, iou_logit)
