"""Training of the street keypoint detector, with no labels and no poses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from usip_core import ops
from usip_core.evaluation.repeatability import KEYPOINT_COUNTS, compute_repeatability
from usip_core.keypoints import losses
from usip_core.keypoints.consensus import Proposals
from usip_core.keypoints.grouping import NodeGroups, concatenate_groups, group_points
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.selection import SelectionLimits, suppress_proposals
from usip_core.training.grid_detector import GridDetectorTask, make_grid_batch
from usip_core.training.loop import Metrics, TrainingRun, TrainingTask, run_training
from usip_core.training.pairs import PairSampler, make_pair_samplers
from usip_core.training.recipes import DetectorRecipe

_SELECTION = SelectionLimits(max_keypoints=512)
_TOP_K = (16, 64, 128, 224)  # keypoint counts of the soft repeatability
_CALIBRATION_WEIGHT = 0.2
_DISTANCE_CAP = 1.0  # m, in the calibration loss


class PairBatch(NamedTuple):
    """Views alternate between source and target."""

    groups: NodeGroups
    node_counts: list[int]
    clouds: list[Tensor]
    normals: list[Tensor]  # empty unless the surface loss is point-to-plane
    target_from_source: Tensor  # (B, 4, 4)


class DetectorTask(TrainingTask):
    """A detector whose nodes are farthest-point samples, as in the paper. It has no refiner."""

    kind = "detector"
    selection_metric = "repeatability"
    network: DetectorNetwork

    def __init__(self, recipe: DetectorRecipe, run: TrainingRun) -> None:
        super().__init__(DetectorNetwork(recipe.model), recipe.model, recipe, run)
        self.recipe = recipe

    def compute_metrics(self, batch: PairBatch) -> Metrics:
        """Return the losses, averaged over pairs, and in validation the repeatability in %."""
        outputs = (output.split(batch.node_counts) for output in self.network(batch.groups))
        views = [Proposals(*fields) for fields in zip(*outputs, strict=True)]
        with torch.autocast(self.device.type, enabled=False):
            pairs = list(map(self._measure_pair, views[::2], views[1::2], batch.target_from_source))
            xyzs = [view.xyz for view in views]
            if batch.normals:
                surface = map(losses.compute_point_to_plane_loss, xyzs, batch.clouds, batch.normals)
            else:
                surface = map(losses.compute_point_to_point_loss, xyzs, batch.clouds)
            metrics: Metrics = {"surface": sum(surface) / len(pairs)}
        metrics |= {name: sum(pair[name] for pair in pairs) / len(pairs) for name in pairs[0]}
        metrics["loss"] = metrics["loss"] + self.recipe.surface_weight * metrics["surface"]
        return metrics

    def _measure_pair(self, source: Proposals, target: Proposals, pose: Tensor) -> Metrics:
        recipe = self.recipe
        source = source._replace(xyz=source.xyz @ pose[:3, :3].T + pose[:3, 3])
        chamfer = losses.compute_chamfer_losses(*source[:2], *target[:2], recipe.distance_cap)
        source = suppress_proposals(self.network.consensus(source), _SELECTION)
        target = suppress_proposals(self.network.consensus(target), _SELECTION)
        loss = chamfer.probabilistic
        if recipe.model.vote_bandwidth:
            # The ranking loss constrains only the order of the pooled sigmas; this one, their unit.
            calibration = losses.compute_chamfer_losses(
                source.xyz.detach(), source.sigma, target.xyz.detach(), target.sigma, _DISTANCE_CAP
            ).probabilistic
            repeatability = losses.compute_soft_repeatability(
                *source[:2], *target[:2], (recipe.match_radius,), _TOP_K
            )
            loss = loss + _CALIBRATION_WEIGHT * calibration - recipe.ranking_weight * repeatability
        metrics: Metrics = {"loss": loss, "chamfer": chamfer.plain}
        metrics["weighted_chamfer"] = chamfer.weighted
        if not self.training:
            xyzs = source.xyz.cpu().numpy(), target.xyz.cpu().numpy()
            scores = [compute_repeatability(*xyzs, count) for count in KEYPOINT_COUNTS[1:]]
            metrics["repeatability"] = float(np.mean(scores))
        return metrics


def train_detector(
    sources: Sequence[Path],
    recipe: DetectorRecipe,
    run: TrainingRun,
    topic: str = "",
    layout: str = "",
) -> Path:
    """Train on simulation and the recordings in `sources`, and return the weights file."""
    torch.manual_seed(recipe.seed)
    has_refiner = recipe.model.refiner.candidates > 0
    task = (GridDetectorTask if has_refiner else DetectorTask)(recipe, run)
    make_batch = make_grid_batch if has_refiner else _make_batch
    samplers = make_pair_samplers(sources, recipe, recipe.model, run.accelerator, topic, layout)
    return run_training(task, *(partial(make_batch, sampler, recipe) for sampler in samplers))


def _make_batch(sampler: PairSampler, recipe: DetectorRecipe, rng: Generator) -> PairBatch:
    pairs = [sampler(rng) for _ in range(recipe.batch_size)]
    views = [view for pair in pairs for view in (pair.source, pair.target)]
    groups = [group_points(view, recipe.model) for view in views]
    clouds, has_normals = [view.points for view in views], recipe.surface_loss == "plane"
    return PairBatch(
        concatenate_groups(groups),
        [len(group.centers) for group in groups],
        clouds,
        [ops.estimate_normals_and_curvature(cloud)[0] for cloud in clouds if has_normals],
        torch.from_numpy(np.stack([pair.target_from_source for pair in pairs])).float(),
    )
