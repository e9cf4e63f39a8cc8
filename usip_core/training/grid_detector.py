"""Training of a street detector with grid nodes and a refiner, on batches of fixed shapes."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from usip_core.keypoints.config import DetectorConfig
from usip_core.keypoints.grouping import NodeGroups, group_points
from usip_core.keypoints.losses import compute_match_distances
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.views import View
from usip_core.training import keypoint_losses as losses
from usip_core.training.config import KEYPOINT_THRESHOLDS as THRESHOLDS
from usip_core.training.loop import Metrics, TrainingRun, TrainingTask
from usip_core.training.pairs import PairSampler
from usip_core.training.recipes import DetectorRecipe

_TOP_K = (16, 64, 64, 128, 224)  # keypoint counts of the soft repeatability


class GridBatch(NamedTuple):
    """The `NodeGroups` of B source and then B target views, padded to the model's sizes."""

    point_inputs: Tensor
    node_indices: Tensor
    centers: Tensor
    bearings: Tensor
    neighbors: Tensor
    neighbor_offsets: Tensor
    clouds: Tensor  # (2 B, N, 4) the refiner's points, padded with NaN
    is_node: Tensor  # (2 B, M) false for padding
    poses: Tensor  # (2 B, 4, 4) from each view to its pair's target


class GridDetectorTask(TrainingTask):
    kind = "detector"
    selection_metric = "repeatability"
    network: DetectorNetwork

    def __init__(self, recipe: DetectorRecipe, run: TrainingRun) -> None:
        super().__init__(DetectorNetwork(recipe.model), recipe.model, recipe, run)
        self._settings = losses.LossSettings(
            distance_cap=recipe.distance_cap,
            suppression_radius=THRESHOLDS.street_suppression_radius,
            pooled_radius=recipe.match_radius,
            refined_radii=(recipe.match_radius, THRESHOLDS.street_refined_radius),
            counts=_TOP_K,
            ranking_weight=recipe.ranking_weight,
            surface_weight=recipe.refined_surface_weight,
        )

    def get_graph_key(self, batch: GridBatch) -> Hashable:
        return len(batch.poses)

    def compute_metrics(self, batch: GridBatch) -> Metrics:
        """Return the loss, and each stage's soft repeatability in %."""
        groups = NodeGroups(*(field.flatten(0, 1) for field in batch[: len(NodeGroups._fields)]))
        outputs = self.network.pool_votes(self.network(groups), groups)
        frames = losses.PairFrames(batch.poses, batch.is_node)
        with torch.autocast(self.device.type, enabled=False):
            nodes = frames.transform_points(batch.centers, batch.is_node)
            distances = compute_match_distances(nodes, losses.swap_views(nodes))
        is_shared = distances < self.network.config.node_voxel_size
        return losses.compute_keypoint_metrics(
            self.network.refiner, outputs, batch.clouds, frames, is_shared, self._settings
        )


def make_grid_batch(sampler: PairSampler, recipe: DetectorRecipe, rng: Generator) -> GridBatch:
    """Return `recipe.batch_size` pairs of views."""
    pairs = [sampler(rng) for _ in range(recipe.batch_size)]
    views = [pair.source for pair in pairs] + [pair.target for pair in pairs]
    padded = [_pad_view(view, index, recipe.model) for index, view in enumerate(views)]
    poses = np.array([pair.target_from_source for pair in pairs] + [np.eye(4)] * len(pairs))
    fields = map(torch.stack, zip(*padded, strict=True))
    return GridBatch._make([*fields, torch.from_numpy(poses).float()])


def _pad_view(view: View, index: int, config: DetectorConfig) -> list[Tensor]:
    """Repeated rows change no maximum, and keep the statistics of the batch norms."""
    groups, start, device = group_points(view, config), index * config.nodes, view.points.device
    groups = groups._replace(
        node_indices=groups.node_indices + start, neighbors=groups.neighbors + start
    )
    sizes = np.repeat(
        [config.network_point_count, config.nodes, config.nodes * config.neighbours], 2
    )
    fields = [
        rows[torch.arange(size, device=device) % len(rows)]
        for rows, size in zip(groups, sizes, strict=True)
    ]
    padding = 0, 0, 0, config.points - len(view.points)
    cloud = torch.nn.functional.pad(view.refiner_points, padding, value=math.nan)
    return [*fields, cloud, torch.arange(config.nodes, device=device) < len(groups.centers)]
