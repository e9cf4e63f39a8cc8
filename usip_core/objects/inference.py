"""Object inference on one device, from a level cloud to tensors in the level frame.

A rejected object keeps its row and gets a score of -1, so that tensor shapes stay fixed on a GPU.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from usip_core import ops
from usip_core.labels import LABELS, VEHICLE_LABELS
from usip_core.networks.layers import get_constant
from usip_core.objects.config import THRESHOLDS, ObjectClass, VehicleConfig
from usip_core.objects.crops import extract_crops, make_crop_frames
from usip_core.objects.network import CropNetwork, VehicleNetwork
from usip_core.objects.non_ground import NonGround, remove_ground
from usip_core.objects.proposer import Votes, build_sparse_bev
from usip_core.objects.surfaces import generate_surfaces
from usip_core.ops.boxes import NO_BOX
from usip_core.preprocessing.preprocessed_scan import LevelCloud

MAX_PROPOSAL_COUNT = 96
_UNBOUNDED_HEIGHT = 1e3  # m


class DetectionQuery(NamedTuple):
    min_score: float
    weak_score: float  # objects down to this are included, and do not affect those above min_score
    includes_people: bool = True  # if false, only people who may take points from a vehicle


class DetectionTensors(NamedTuple):
    """The V vehicles, then the people. Rows with a negative score are rejected."""

    scores: Tensor  # (B,)
    boxes: Tensor  # (B, 7)
    labels: Tensor  # (B,) indices into the config's labels
    surfaces: Tensor  # (V, M, 3)
    is_unobserved: Tensor  # (V, M)
    box_indices: Tensor  # (S,) the object of each point near a box, or NO_BOX
    indices: Tensor  # (S,) of those points in the input


class _Candidates(NamedTuple):
    """The objects of one class group, by descending score."""

    scores: Tensor  # (B,)
    boxes: Tensor  # (B, 7)
    labels: Tensor  # (B,)
    codes: Tensor  # (B, code_width)
    slopes: Tensor  # (B, 2) ground gradient along x and y

    def select_rows(self, rows: Tensor) -> "_Candidates":
        return _Candidates(*(tensor[rows] for tensor in self))


def infer_objects(
    network: VehicleNetwork, cloud: LevelCloud, query: DetectionQuery
) -> DetectionTensors:
    """Return the objects of `cloud` and the assignment of points to them, in its level frame."""
    config, margin = network.config, THRESHOLDS.vehicle_margin
    non_ground = remove_ground(cloud, config)
    vehicles, *person_groups = _find_candidates(network, non_ground, query)
    # Few points lie in any box, and all later steps read only those.
    all_boxes = torch.cat([group.boxes for group in (vehicles, *person_groups)])
    rows = ops.find_true_rows(_assign_points(non_ground.points, all_boxes, margin) != NO_BOX)
    points, indices = ops.take_rows(non_ground.points, rows), non_ground.indices.take(rows)

    scores, point_counts = _reject_duplicates(vehicles, points, margin, config.vehicle)
    # The height limit and the surface decoder hold only for the built-in classes.
    is_wall = _is_wall(_mask_rejected(vehicles.boxes, scores), points)
    is_wall &= vehicles.labels < len(LABELS)
    scores = scores.where(~is_wall & ~_is_ego_vehicle(vehicles.boxes, point_counts), -1)
    vehicles = vehicles._replace(scores=scores).select_rows(ops.find_true_rows(scores >= 0))
    scores, boxes, labels, codes, slopes = vehicles
    surfaces, is_unobserved = generate_surfaces(network, codes, boxes, slopes, non_ground)
    scores = scores.where(is_unobserved.any(dim=1) | (labels >= len(LABELS)), -1)
    box_indices = _assign_points(points, _mask_rejected(boxes, scores), margin)

    for people in person_groups:
        strong_boxes = _mask_rejected(boxes, scores.where(scores >= query.min_score, -1))
        occupied = _assign_points(people.boxes[:, :3], strong_boxes, THRESHOLDS.occupant_margin)
        people = people._replace(scores=people.scores.where(occupied == NO_BOX, -1))
        margin = THRESHOLDS.person_margin
        person_scores, _ = _reject_duplicates(people, points, margin, config.person)
        # People have priority, so that a vehicle's wider margin takes none of their points.
        person_indices = _assign_points(points, _mask_rejected(people.boxes, person_scores), margin)
        is_strong = pad(person_scores, (0, 1))[person_indices] >= query.min_score
        is_person = (person_indices != NO_BOX) & (is_strong | (box_indices == NO_BOX))
        box_indices = box_indices.where(~is_person, person_indices + len(scores))
        scores, boxes = torch.cat([scores, person_scores]), torch.cat([boxes, people.boxes])
        labels = torch.cat([labels, people.labels])
    return DetectionTensors(scores, boxes, labels, surfaces, is_unobserved, box_indices, indices)


def _find_candidates(
    network: VehicleNetwork, non_ground: NonGround, query: DetectionQuery
) -> list[_Candidates]:
    config = network.config
    bev, _ = build_sparse_bev(non_ground.voxels, config)
    groups: list[_Candidates] = []
    for classifier, votes in zip(network.crop_networks, network.proposer(bev), strict=True):
        if groups and not query.includes_people:
            votes = _mask_distant_votes(votes, _mask_rejected(groups[0].boxes, groups[0].scores))
        groups.append(_score_votes(classifier, votes, non_ground, config, query.weak_score))
    return groups


def _score_votes(
    network: CropNetwork,
    votes: Votes,
    non_ground: NonGround,
    config: VehicleConfig,
    min_score: float,
) -> _Candidates:
    group, priors = network.group, network.group.object_class
    vote_logits, proposals = votes.select_proposals(priors.least_logit, MAX_PROPOSAL_COUNT, priors)
    if not len(proposals):
        empty = vote_logits
        return _Candidates(empty, proposals, empty.long(), empty[:, None], proposals[:, :2])
    crops, frames = extract_crops(non_ground.voxels, non_ground.range_image, proposals, group)
    prediction, codes = network(crops)
    boxes = frames.to_scan_boxes(prediction.decode_boxes(priors))
    is_long = boxes[:, 3] > priors.truck_length
    # The box head and the proposer make different errors, so the score combines both logits.
    logits = (priors.head_weight * prediction.score_logit).add(
        vote_logits, alpha=priors.proposal_weight
    )
    scores = (logits.add(is_long, alpha=priors.truck_bias) + priors.bias).sigmoid()
    labels = is_long * VEHICLE_LABELS.index("truck")
    if priors.has_labels:
        label_indices = get_constant(tuple(map(config.labels.index, group.labels)), boxes.device)
        labels = label_indices[prediction.label_logits.argmax(dim=1)]
        scores = scores * (1 - priors.iou_penalty * (-prediction.iou_logit).sigmoid())
    has_points = crops.proposal_point_counts >= priors.fewest_voxels
    is_valid = (vote_logits > -math.inf) & has_points & (boxes[:, :2].norm(dim=1) <= config.radius)
    scores = scores.where(is_valid & (scores >= min_score), -1)
    sorted_scores, order = scores.sort(descending=True, stable=True)
    slopes = frames.to_scan_slopes(prediction.slopes)
    rows = order[ops.find_true_rows(sorted_scores >= 0)]
    return _Candidates(scores, boxes, labels, codes, slopes).select_rows(rows)


def _mask_distant_votes(votes: Votes, boxes: Tensor) -> Votes:
    heights = torch.full_like(boxes[:, 5], _UNBOUNDED_HEIGHT)
    boxes = torch.column_stack([boxes[:, :5], heights, boxes[:, 6]])
    box_indices = _assign_points(pad(votes.centers, (0, 1)), boxes, THRESHOLDS.max_person_distance)
    return votes._replace(logits=votes.logits.where(box_indices != NO_BOX, -math.inf))


def _mask_rejected(boxes: Tensor, scores: Tensor) -> Tensor:
    return boxes.where(scores[:, None] >= 0, math.nan)


def _assign_points(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    return ops.assign_points_to_boxes(points, boxes, margin)[0]


def _count_points(box_indices: Tensor, boxes: Tensor) -> Tensor:
    return ops.count_per_segment(box_indices - NO_BOX, len(boxes) + 1)[1:]


def _reject_duplicates(
    candidates: _Candidates, points: Tensor, margin: float, object_class: ObjectClass
) -> tuple[Tensor, Tensor]:
    """Return the scores with duplicate and nearly empty boxes at -1, and points per box."""
    scores, boxes = candidates.scores, candidates.boxes
    box_indices, totals = ops.assign_points_to_boxes(points, _mask_rejected(boxes, scores), margin)
    min_counts = (1 - THRESHOLDS.max_shared_fraction) * totals
    min_counts = min_counts.clamp(min=object_class.fewest_voxels - 0.5)
    is_unique = _count_points(box_indices, boxes) > min_counts
    # Second pass: a duplicate that straddles two objects must not suppress the second one.
    unique_boxes = _mask_rejected(boxes, scores.where(is_unique, -1))
    is_free = _assign_points(points, unique_boxes, margin) == NO_BOX
    free_points = points.where(is_free[:, None], math.nan)
    _, free_counts = ops.assign_points_to_boxes(free_points, boxes, margin)
    scores = scores.where(is_unique | (free_counts > min_counts), -1)
    counts = _count_points(_assign_points(points, _mask_rejected(boxes, scores), margin), boxes)
    return scores.where(counts > min_counts, -1), counts


def _is_ego_vehicle(boxes: Tensor, point_counts: Tensor) -> Tensor:
    sensor_xy = make_crop_frames(boxes[:, :3], boxes[:, 6]).compute_sensor_positions()[:, :2]
    distances = (sensor_xy.abs() - boxes[:, 3:5] / 2).clamp(min=0).norm(dim=1)
    is_sparse = point_counts < THRESHOLDS.max_ego_point_count
    return (distances == 0) | ((distances < THRESHOLDS.max_ego_distance) & is_sparse)


def _is_wall(boxes: Tensor, points: Tensor) -> Tensor:
    box_indices = _assign_points(points, boxes, THRESHOLDS.vehicle_margin)
    is_overheight = points[:, 3] > THRESHOLDS.max_vehicle_height
    counts = _count_points(box_indices.where(is_overheight, NO_BOX), boxes)
    return counts > THRESHOLDS.max_overheight_fraction * _count_points(box_indices, boxes)
