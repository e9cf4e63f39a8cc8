"""Joint training of the local model's keypoints and descriptors, with no labels and no poses.

All shapes are fixed, so that a GPU can replay a step as one CUDA graph. Lengths are in cells.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from usip_core import ops
from usip_core.datasets.splits import read_places
from usip_core.keypoints import losses
from usip_core.keypoints.config import LOCAL_PRESET
from usip_core.keypoints.local_graph import LocalGraph
from usip_core.keypoints.local_network import LocalNetwork
from usip_core.runtime.weights import TensorFile
from usip_core.training.config import KEYPOINT_THRESHOLDS as THRESHOLDS
from usip_core.training.keypoint_losses import (
    PADDING,
    LossSettings,
    PairFrames,
    average_where,
    compute_keypoint_metrics,
    swap_views,
)
from usip_core.training.local_views import ViewSet, prepare_views
from usip_core.training.loop import Metrics, TrainingRun, TrainingTask, run_training
from usip_core.training.recipes import LocalRecipe

_LOSS = LossSettings(
    distance_cap=0.8,
    suppression_radius=THRESHOLDS.local_suppression_radius,
    pooled_radius=THRESHOLDS.local_match_radius,
    refined_radii=THRESHOLDS.local_refined_radii,
    counts=(16, 64, 64, 128),
    ranking_weight=12.0,
    surface_weight=1.0,
)
_DESCRIPTOR_WEIGHT = 1.5
_ANCHOR_COUNT = 320  # nodes per view in the contrastive loss
_TEMPERATURE = 0.07


class LocalBatch(NamedTuple):
    view_indices: Tensor  # (2, B) into the task's views


class LocalTask(TrainingTask):
    kind = "local"
    selection_metric = "score"
    network: LocalNetwork

    def __init__(self, views: ViewSet, recipe: LocalRecipe, run: TrainingRun) -> None:
        super().__init__(LocalNetwork(recipe.model), recipe.model, recipe, run)
        # Buffers would be stored in each checkpoint and broadcast to each process.
        self.views = views

    def load_initial_weights(self, network: nn.Module, file: TensorFile) -> None:
        """A file without a refiner leaves it at its random initialization."""
        refiner = network.get_submodule("refiner").state_dict(prefix="refiner.")
        network.load_state_dict(refiner | file.tensors)

    def on_fit_start(self) -> None:
        self.views = ViewSet(*(field.to(self.device) for field in self.views))

    def get_graph_key(self, batch: LocalBatch) -> Hashable:
        return len(batch.view_indices[0])

    def compute_metrics(self, batch: LocalBatch) -> Metrics:
        """Return the loss, and the matching accuracy and soft repeatabilities in %."""
        views = ViewSet(*(field[batch.view_indices.flatten()] for field in self.views))
        graph, shape = _concatenate_graphs(views), views.nodes.shape[:2]
        outputs, descriptors = self.network(graph)
        with torch.autocast(self.device.type, enabled=False):
            is_node = torch.arange(shape[1], device=self.device) < views.node_counts[:, None]
            poses = views.from_scene.chunk(2)[1].repeat(2, 1, 1) @ views.to_scene
            frames = PairFrames(poses.float(), is_node)
            nodes = frames.transform_points(graph.nodes, is_node)
            distances = losses.compute_match_distances(nodes, swap_views(nodes))
            is_shared = distances < THRESHOLDS.max_local_positive_distance
            info_nce, accuracy = _compute_info_nce(descriptors.view(*shape, -1), nodes, is_shared)
            offsets = graph.points[:, :3][graph.members] - outputs.pooled.xyz[:, None]
            surface = average_where(offsets.norm(dim=2).amin(1).view(shape), is_node)
        metrics = compute_keypoint_metrics(
            self.network.refiner, outputs, views.clouds, frames, is_shared, _LOSS
        )
        return metrics | {
            "loss": metrics["loss"] + _DESCRIPTOR_WEIGHT * info_nce + surface,
            "matched": 100 * accuracy,
            "score": 100 * accuracy + metrics["repeatability"],
        }


def _concatenate_graphs(views: ViewSet) -> LocalGraph:
    indices = torch.arange(len(views.nodes), device=views.nodes.device)[:, None, None]
    members = views.members + indices * views.points.shape[1]
    neighbors = views.neighbors + indices[..., None] * views.nodes.shape[1]
    fields = views.points, views.nodes, members, neighbors
    return LocalGraph(*(field.flatten(0, 1) for field in fields))


def _compute_info_nce(features: Tensor, nodes: Tensor, is_shared: Tensor) -> tuple[Tensor, Tensor]:
    """Return the InfoNCE loss, and the fraction of anchors whose best match lies close to them."""
    # A golden-ratio sequence spreads the anchors evenly.
    priorities = torch.arange(nodes.shape[1], device=nodes.device) * 0.618034 % 1 + is_shared
    rows = priorities.topk(min(_ANCHOR_COUNT, nodes.shape[1])).indices
    anchors, xyz = (values.take_along_dim(rows[..., None], dim=1) for values in (features, nodes))
    candidates, is_valid = swap_views(nodes), is_shared.gather(1, rows)
    logits = anchors / _TEMPERATURE @ swap_views(features).mT
    positives = ops.find_nearest(xyz, candidates)
    is_near = torch.cdist(xyz, candidates) < THRESHOLDS.min_local_negative_distance
    is_correct = is_near.gather(2, logits.argmax(dim=2, keepdim=True))[..., 0]
    is_ignored = is_near.scatter(2, positives[..., None], False)
    logits = logits.masked_fill(is_ignored | (candidates[:, None, :, 0] >= PADDING), -1e4)
    loss = cross_entropy(logits.flatten(0, 1), positives.flatten(), reduction="none").view_as(rows)
    return average_where(loss, is_valid), average_where(is_correct.float(), is_valid)


def train_local(
    sources: Sequence[Path],
    recipe: LocalRecipe,
    run: TrainingRun,
    topic: str = "",
    layout: str = "",
) -> Path:
    """Train on simulation and the recordings in `sources`, and return the weights file."""
    torch.manual_seed(recipe.seed)
    if not recipe.model.refiner.candidates:
        recipe = recipe.replace_fields({"model": {"refiner": LOCAL_PRESET.refiner.to_dict()}})
    views, *splits = prepare_views(*read_places(sources, topic, layout), recipe)
    factories = (partial(_make_batch, pairs, recipe.batch_size) for pairs in splits)
    return run_training(LocalTask(views, recipe, run), *factories)


def _make_batch(pairs: np.ndarray, batch_size: int, rng: np.random.Generator) -> LocalBatch:
    return LocalBatch(torch.from_numpy(pairs[rng.integers(len(pairs), size=batch_size)].T))
