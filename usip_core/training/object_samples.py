"""The crops of one step of object training, and their targets. No shape depends on the data."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from usip_core import ops
from usip_core.geometry import rotate_z
from usip_core.networks.layers import get_constant
from usip_core.objects import crops as cropping
from usip_core.objects.config import ClassGroup, VehicleConfig
from usip_core.objects.crops import MAX_PROPOSAL_POINT_FRACTION, Crops
from usip_core.objects.proposer import Votes
from usip_core.ops.boxes import NO_BOX
from usip_core.training.config import OBJECT_THRESHOLDS as THRESHOLDS
from usip_core.training.object_batches import BevSamples, SceneBatch
from usip_core.training.object_scenes import UNKNOWN

_VOTES_PER_SCENE = 384  # that take part in the suppression
_LOGIT_SIGMA = 0.7  # of the noise that varies which votes become proposals
# Standard deviations of the noise on proposal boxes, for vehicles and for people. The proposer
# fits its training scans better than new ones, and the second stage must tolerate the difference.
_JITTERS = (0.12, 0.12, 0.0, 0.15, 0.04, 0.04, 0.03), (0.05, 0.05, 0.0, 0.0, 0.0, 0.0, 0.02)
_MIN_PERSON_LENGTH = 1.3  # m, lower bound of the box length that normalizes a distance
_MAX_STRETCH = 0.05  # fraction
_MAX_POINT_SIGMA = 0.015  # m
_VISIBILITY_DROPOUT = 0.15  # probability
_MAX_VIEW_SWEEP = 3.0  # rad between the first and the last view of a track
_ALIGNMENT_SIGMA = 0.025  # m between a track's views


class Proposals(NamedTuple):
    scene_indices: Tensor  # (P,)
    boxes: Tensor  # (P, 7)
    is_valid: Tensor  # (P,) false for padding


class CropSamples(NamedTuple):
    """Crops and their targets. Where `is_object` is false, the later fields are arbitrary."""

    crops: Crops
    is_scored: Tensor  # (P,) a clear positive or negative, from a single scan
    is_object: Tensor  # (P,)
    boxes: Tensor  # (P, 7) in each crop's frame
    slopes: Tensor  # (P, 2) in each crop's frame
    labels: Tensor  # (P,) indices into the class group's labels
    is_exact: Tensor  # (P,)
    is_real: Tensor  # (P,)
    has_mesh: Tensor  # (P,)
    surface_indices: Tensor  # (P,) into the batch's flattened surfaces, or -1

    def select_rows(self, rows: Tensor) -> "CropSamples":
        """Return the samples at the indices `rows`."""
        crops = Crops(*(field[rows] for field in self.crops))
        return CropSamples(crops, *(field[rows] for field in self[1:]))

    def append_rows(self, other: "CropSamples") -> "CropSamples":
        """Return these samples followed by `other`."""
        crops = Crops(*map(torch.cat, zip(self.crops, other.crops, strict=True)))
        return CropSamples(crops, *map(torch.cat, zip(self[1:], other[1:], strict=True)))


def sample_proposals(
    votes: Votes, view: BevSamples, group_index: int, group: ClassGroup, count: int
) -> Proposals:
    """Return the `count` strongest local maxima of the noisy `votes` of all scenes."""
    box_indices, device = view.box_indices[group_index], votes.logits.device
    # A missed object still gets a proposal, so that both stages learn a new class at once.
    logits = votes.logits.where(
        box_indices < 0, votes.logits.clamp(min=THRESHOLDS.min_object_logit)
    )
    logits = logits.where(votes.logits.isfinite() & (box_indices != UNKNOWN), -math.inf)
    logits = (logits + _LOGIT_SIGMA * torch.randn_like(logits)).view(len(view.bev.cells), -1)
    vote_rows = torch.arange(logits.numel(), device=device).view_as(logits)
    vote_rows = pad(vote_rows, (0, 0, 1, 0))[view.cell_rows].flatten(1)
    logits = pad(logits, (0, 0, 1, 0), value=-math.inf)[view.cell_rows].flatten(1)
    logits, order = logits.topk(min(_VOTES_PER_SCENE, logits.shape[1]), dim=1)
    vote_rows = vote_rows.gather(1, order)
    x, y = votes.centers[vote_rows].unbind(dim=2)
    distances = (x[:, None] - x[..., None]).hypot(y[:, None] - y[..., None])
    is_suppressed = (distances < group.object_class.spacing).tril(-1).any(dim=2)
    logits, indices = (
        logits.where(~is_suppressed, -math.inf).flatten().topk(min(count, order.numel()))
    )
    # The padding repeats valid proposals, so that it does not distort the batch statistics.
    slots, valid_count = torch.arange(count, device=device), logits.isfinite().sum()
    indices = indices[slots % valid_count.clamp(min=1)]
    boxes = votes.select_rows(vote_rows.flatten()[indices]).decode_boxes(group.object_class)
    boxes = boxes + torch.randn_like(boxes) * get_constant(_JITTERS[group_index], device)
    return Proposals(indices // order.shape[1], boxes, slots < valid_count)


def _sample_voxels(
    batch: SceneBatch, scene_indices: Tensor, inner: Tensor, outer: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the results of `ops.sample_boxes` in each box's own scene, with a random phase."""
    x, y, _, height = batch.scenes.voxels.permute(2, 0, 1).contiguous()
    dx, dy = x[scene_indices].sub_(inner[:, :1]), y[scene_indices].sub_(inner[:, 1:2])
    cos, sin = inner[:, 6:].cos(), inner[:, 6:].sin()
    u, v = (cos * dx).addcmul_(sin, dy).abs_(), (cos * dy).addcmul_(-sin, dx).abs_()
    w = height[scene_indices].sub_(inner[:, 2:3]).abs_()
    is_inner, is_outer = (
        (u <= box[:, 3:4] / 2) & (v <= box[:, 4:5] / 2) & (w <= box[:, 5:6] / 2)
        for box in (inner, outer)
    )
    inner_ranks = is_inner.cumsum(dim=1, dtype=torch.int32)
    shell_ranks = (is_outer & ~is_inner).cumsum(dim=1, dtype=torch.int32)
    inner_counts = inner_ranks[:, -1:].clamp(max=int(MAX_PROPOSAL_POINT_FRACTION * count))
    shell_counts = shell_ranks[:, -1:].minimum(count - inner_counts)
    slots = torch.arange(count, device=x.device) % (inner_counts + shell_counts).clamp(min=1)

    def select_evenly(ranks: Tensor, positions: Tensor, counts: Tensor) -> Tensor:
        phases = 0.01 + 0.98 * torch.rand_like(cos)
        targets = ((positions + phases) * ranks[:, -1:] / counts.clamp(min=1)).int()
        return torch.searchsorted(ranks, targets, right=True)

    inner_indices = select_evenly(inner_ranks, slots, inner_counts)
    shell_indices = select_evenly(shell_ranks, slots - inner_counts, shell_counts)
    indices = inner_indices.where(slots < inner_counts, shell_indices)
    return indices.where(indices < x.shape[1], 0), inner_counts[:, 0].long()


def label_proposals(
    batch: SceneBatch, proposals: Proposals, config: VehicleConfig, group_index: int
) -> CropSamples:
    """Return the crops of `proposals` with their targets."""
    group, scenes, (scene_indices, boxes, is_valid) = (
        config.class_groups[group_index],
        batch.scenes,
        proposals,
    )
    inner, outer = cropping.compute_crop_regions(boxes, group.object_class)
    indices, counts = _sample_voxels(batch, scene_indices, inner, outer, group.point_count)
    # An empty crop has arbitrary points, which would distort the batch statistics.
    placeholders = pad(boxes[:, None, :2], (0, 2))
    voxels = scenes.voxels[scene_indices[:, None], indices].where(
        counts[:, None, None] > 0, placeholders
    )
    crops, frames = cropping.assemble_crops(
        voxels,
        indices,
        counts,
        boxes,
        inner[:, 6],
        lambda grid: batch.compute_overshoot(scene_indices, grid),
    )
    is_inside = torch.arange(group.point_count, device=boxes.device) < counts[:, None]
    is_inside &= voxels[..., 3] > config.ground_clearance
    # The fraction of each proposal's points by box index; column 0 is UNKNOWN.
    fractions = boxes.new_zeros(len(boxes), scenes.boxes.shape[1] - UNKNOWN)
    columns = scenes.box_indices[:, group_index][scene_indices[:, None], indices].long() - UNKNOWN
    fractions.scatter_add_(1, columns, is_inside / is_inside.sum(dim=1, keepdim=True).clamp(min=1))
    if group_index == 0:
        box_indices, is_object, is_clutter = _match_vehicles(fractions)
    else:
        box_indices, is_object, is_clutter = _match_people(
            fractions, boxes, scenes.boxes[scene_indices]
        )
    is_valid = is_valid & (counts >= group.object_class.fewest_voxels)
    is_valid &= boxes[:, :2].norm(dim=1) < config.radius + 1
    is_object, rows = is_object & is_valid, (scene_indices, box_indices)

    targets = frames.to_crop_boxes(scenes.boxes[rows].where(is_object[:, None], boxes))
    slopes = rotate_z(pad(scenes.slopes[rows], (0, 1)), targets[:, 6])[:, :2]
    labels = tuple(
        group.labels.index(name) if name in group.labels else 0 for name in config.labels
    )
    flags = scenes.is_exact, scenes.is_real, scenes.has_mesh
    is_exact, is_real, has_mesh = (flag[rows] & is_object for flag in flags)
    surface_indices = scenes.surface_indices[rows]
    has_surface = is_object & (surface_indices >= 0)
    surface_indices = surface_indices + scene_indices * scenes.surfaces.shape[1]
    return CropSamples(
        crops,
        is_object | (is_clutter & is_valid),
        is_object,
        targets,
        slopes,
        get_constant(labels, boxes.device)[scenes.labels[rows]],
        is_exact,
        is_real,
        has_mesh,
        surface_indices.where(has_surface, -1),
    )


def _match_vehicles(fractions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (P,) best boxes, and the masks of the positives and of the negatives."""
    fraction, box_indices = fractions[:, -UNKNOWN:].max(dim=1)
    is_clutter = fractions[:, NO_BOX - UNKNOWN] > 1 - THRESHOLDS.max_negative_fraction
    return box_indices, fraction >= THRESHOLDS.min_positive_fraction, is_clutter


def _match_people(
    fractions: Tensor, proposals: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `_match_vehicles`, but by the distance to (P, B, 7) `boxes`: people stand too close."""
    distances = (proposals[:, None, :2] - boxes[..., :2]).norm(dim=2)
    distances = distances / boxes[..., 3].clamp(min=_MIN_PERSON_LENGTH)
    distance, box_indices = distances.where(fractions[:, -UNKNOWN:] > 0, math.inf).min(dim=1)
    is_clutter = distance > THRESHOLDS.min_negative_distance
    is_clutter &= fractions[:, 0] < THRESHOLDS.max_unlabeled_fraction
    return box_indices, distance < THRESHOLDS.max_positive_distance, is_clutter


def augment_samples(samples: CropSamples) -> CropSamples:
    """Return randomly stretched and noisy crops: negatives too, or the label would leak."""
    crops, boxes = samples.crops, samples.boxes
    scale = 1 + _MAX_STRETCH * (2 * torch.rand_like(crops.sizes) - 1)
    points = crops.points * torch.cat([scale, scale[:, 2:]], dim=1)[:, None]
    sigmas = _MAX_POINT_SIGMA * (2 * torch.rand_like(points[:, :1, :1]) - 1).relu()
    points = points + sigmas * torch.randn_like(points)
    # Visibility is wrong for deskewed scans and for those in another frame, so it is dropped out.
    is_visible = torch.rand_like(boxes[:, 0]) > _VISIBILITY_DROPOUT
    grids = crops.visibility * is_visible.view(-1, 1, 1, 1)
    is_transverse = boxes[:, 6:].sin().abs() > 0.7
    swapped_scale = torch.stack([scale[:, 1], scale[:, 0], scale[:, 2]], dim=1)
    sizes = boxes[:, 3:6] * scale.where(~is_transverse, swapped_scale)
    yaws = torch.atan2(boxes[:, 6].sin() * scale[:, 1], boxes[:, 6].cos() * scale[:, 0])
    sensor_positions = crops.sensor_positions * scale
    return samples._replace(
        crops=crops._replace(
            points=points,
            sensor_positions=sensor_positions,
            sizes=crops.sizes * scale,
            visibility=grids,
        ),
        boxes=torch.column_stack([boxes[:, :3] * scale, sizes, yaws]),
    )


def simulate_accumulated_views(samples: CropSamples, surfaces: Tensor) -> CropSamples:
    """Return `samples` with the points that a track accumulates while the sensor passes.

    `surfaces` are (P, M, 3) points of each vehicle's left half, in the unit box.
    """
    crops, boxes, device = samples.crops, samples.boxes, surfaces.device
    unit = torch.cat([surfaces, surfaces * get_constant((1.0, -1.0, 1.0), device)], dim=1)
    points = rotate_z(unit * boxes[:, None, 3:6], boxes[:, 6:])
    points[..., 2] += (points[..., :2] * samples.slopes[:, None]).sum(dim=2)
    # A point is visible if its side of the vehicle faces the sensor in one of three views.
    sensor = rotate_z(crops.sensor_positions - boxes[:, :3], -boxes[:, 6])
    sweep = _MAX_VIEW_SWEEP * (2 * torch.rand_like(boxes[:, :1]) - 1)
    azimuths = sensor[:, 1:2].atan2(sensor[:, :1]) + sweep * get_constant((0.0, 0.5, 1.0), device)
    normals = unit[..., :2] ** 3
    cosines = (normals[..., 1].atan2(normals[..., 0])[..., None] - azimuths[:, None]).cos()
    is_roof = (unit[..., 2] > 0.4) & (torch.rand_like(boxes[:, :1]) < 0.5)
    is_visible = (cosines.amax(dim=2) > 0.1) | is_roof
    is_visible &= points[..., 2] + boxes[:, 5:6] / 2 > 0.22
    is_window = (unit[..., 2] > 0.18) & (unit[..., 2] < 0.42)
    count = int(MAX_PROPOSAL_POINT_FRACTION * crops.points.shape[1])
    weights = (1 - 0.65 * is_window) * is_visible + 1e-6
    # Weighted sampling without replacement, by the Gumbel top-k method.
    indices = (weights / torch.empty_like(weights).exponential_()).topk(count, dim=1).indices
    indices = indices[:, torch.arange(crops.points.shape[1], device=device) % count]
    points = points + boxes[:, None, :3] + torch.randn_like(points) * _ALIGNMENT_SIGMA
    ground = (boxes[:, 2] - boxes[:, 5] / 2)[:, None, None].expand(-1, indices.shape[1], 1)
    crops = crops._replace(
        points=torch.cat([ops.gather_rows(points, indices), ground], dim=2),
        proposal_point_counts=torch.full_like(crops.proposal_point_counts, count),
        visibility=torch.zeros_like(crops.visibility),
        point_counts=torch.full_like(crops.point_counts, count),
    )
    return samples._replace(crops=crops, is_scored=torch.zeros_like(samples.is_scored))
