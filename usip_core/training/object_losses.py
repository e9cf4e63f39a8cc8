"""The losses of one step of object training: on the proposer's votes, and on its crops."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as compute_bce
from torch.nn.functional import cross_entropy

from usip_core.completion.decoder import Pyramid
from usip_core.objects import losses
from usip_core.objects.box_head import BoxPrediction
from usip_core.objects.config import ObjectClass
from usip_core.objects.network import VehicleNetwork
from usip_core.objects.proposer import Votes
from usip_core.training import object_samples
from usip_core.training.object_batches import SceneBatch, make_bev_samples
from usip_core.training.object_samples import CropSamples
from usip_core.training.object_scenes import UNKNOWN

_SCORE_WEIGHT = 6.0
_CELL_WEIGHTS = (10.0, 30.0)  # vehicles, people; people occupy very few cells
_BOX_WEIGHTS = (1.6, 0.6)  # vehicles, people; a person's heading is barely observable
_IOU_WEIGHT = 2.0  # within the box loss
_SLOPE_WEIGHT = 3.0
_REAL_WEIGHT = 2.0  # of a recorded object; pasted ones are plentiful
_FULL_WEIGHT_POINT_COUNT = 50  # the boxes of sparser objects are downweighted
_FULL_WEIGHT_CELL_COUNT = 6  # the cells of smaller vehicles are upweighted
_CROPS_PER_SURFACE = 16
_SURFACE_LENGTH = 4.2  # m; the surfaces of longer vehicles are scaled to this

type Losses = dict[str, Tensor]
type SurfaceLoss = Callable[[Pyramid, Tensor], Tensor]


def compute_object_losses(
    network: VehicleNetwork, batch: SceneBatch, crop_count: int, compute_surface_loss: SurfaceLoss
) -> Losses:
    """Return the weighted scalar losses by name, with `crop_count` crops per class group."""
    config = network.config
    terms: Losses = {}
    view, boxes = make_bev_samples(batch.scenes, config), batch.scenes.boxes.flatten(0, 1)
    for index, votes in enumerate(network.proposer(view.bev)):
        crop_network = network.crop_networks[index]
        group, prefix = crop_network.group, "people " * index
        group_terms = _compute_vote_losses(
            votes, view.box_indices[index], boxes, group.object_class, index
        )
        with torch.no_grad(), torch.autocast("cpu" if boxes.is_cpu else "cuda", enabled=False):
            proposals = object_samples.sample_proposals(votes, view, index, group, crop_count)
            samples = object_samples.label_proposals(batch, proposals, config, index)
            samples = object_samples.augment_samples(samples)
        if crop_network is network:
            surfaces = batch.scenes.surfaces.flatten(0, 1)
            group_terms |= _compute_vehicle_losses(network, samples, surfaces, compute_surface_loss)
        else:
            prediction, _ = crop_network(samples.crops)
            group_terms |= _compute_crop_losses(prediction, samples, group.object_class)
        group_terms["box"] = _BOX_WEIGHTS[index] * group_terms["box"]
        terms |= {prefix + name: value for name, value in group_terms.items()}
    return terms


def _compute_vote_losses(
    votes: Votes, box_indices: Tensor, boxes: Tensor, prior: ObjectClass, group_index: int
) -> Losses:
    is_occupied, rows = votes.logits.isfinite(), box_indices.clamp(min=0)
    is_positive, targets = is_occupied & (box_indices >= 0), boxes[rows]
    bce = compute_bce(votes.logits.where(is_occupied, 0), is_positive.float(), reduction="none")
    errors, weights = (votes.centers - targets[:, :2]).abs().sum(dim=1), is_positive.float()
    if group_index == 0:
        errors = errors + losses.compute_shape_vote_loss(votes, targets, prior)
        cell_counts = weights.new_zeros(len(boxes)).index_add_(0, rows, weights)[rows]
        weights = weights * (_FULL_WEIGHT_CELL_COUNT / cell_counts.clamp(min=1)).sqrt()
    else:
        errors = 2 * errors
    cell_weights = weights + (is_occupied & ~is_positive & (box_indices != UNKNOWN))
    return {
        "cells": _CELL_WEIGHTS[group_index] * _average_weighted(bce, cell_weights),
        "votes": _average_weighted(errors, weights),
    }


def _compute_vehicle_losses(
    network: VehicleNetwork,
    samples: CropSamples,
    surfaces: Tensor,
    compute_surface_loss: SurfaceLoss,
) -> Losses:
    """Append accumulated views, and supervise the surfaces of these and of as many single scans."""
    has_surface, crop_count = samples.surface_indices >= 0, len(samples.boxes)
    count = crop_count // (2 * _CROPS_PER_SURFACE) + 1
    rows = (has_surface + torch.rand_like(samples.boxes[:, 0])).argsort(descending=True)
    rows = rows[torch.arange(2 * count, device=rows.device) % has_surface.sum().clamp(min=1)]
    surfaces = surfaces[samples.surface_indices[rows].clamp(min=0)].float()
    accumulated = samples.select_rows(rows[count:])
    accumulated = object_samples.simulate_accumulated_views(accumulated, surfaces[count:])
    is_valid = has_surface.any()
    accumulated = accumulated._replace(
        is_object=accumulated.is_object & is_valid, is_exact=accumulated.is_exact & is_valid
    )
    sizes, samples = samples.boxes[rows, None, 3:6], samples.append_rows(accumulated)
    prediction, codes = network(samples.crops)
    terms = _compute_crop_losses(prediction, samples, network.group.object_class)

    # Distances are in m, since the unit box would underweight errors in length.
    sizes = sizes * (_SURFACE_LENGTH / sizes[..., :1]).clamp(max=1)
    pyramid = network.decode_left_surfaces(torch.cat([codes[rows[:count]], codes[crop_count:]]))
    pyramid = Pyramid(*(points * sizes for points in pyramid))
    terms["surface"] = is_valid * compute_surface_loss(pyramid, surfaces * sizes)
    slope_errors = (prediction.slopes - samples.slopes).abs().sum(dim=1)
    return terms | {"slope": _SLOPE_WEIGHT * _average_weighted(slope_errors, samples.has_mesh)}


def _compute_crop_losses(
    prediction: BoxPrediction, samples: CropSamples, prior: ObjectClass
) -> Losses:
    weights = 1 + (_REAL_WEIGHT - 1) * samples.is_real
    bce = compute_bce(prediction.score_logit, samples.is_object.float(), reduction="none")
    score = _average_weighted(bce, weights * samples.is_scored)
    density = (samples.crops.proposal_point_counts / _FULL_WEIGHT_POINT_COUNT).clamp(max=1)
    weights = weights * density.sqrt()
    iou = losses.estimate_iou(prediction.decode_boxes(prior), samples.boxes)
    box = losses.compute_box_loss(prediction, samples.boxes, prior) + _IOU_WEIGHT * (1 - iou)
    terms = {
        "score": _SCORE_WEIGHT * score,
        "box": _average_weighted(box, weights * samples.is_exact),
    }
    if prior.has_labels:
        quality = (2 * iou.detach() - 0.8).clamp(0, 1)
        iou_loss = compute_bce(prediction.iou_logit, quality, reduction="none")
        label_loss = cross_entropy(prediction.label_logits, samples.labels, reduction="none")
        terms["overlap"] = 2 * _average_weighted(iou_loss, samples.is_exact)
        terms["label"] = 2 * _average_weighted(label_loss, weights * samples.is_object)
    return terms


def _average_weighted(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
