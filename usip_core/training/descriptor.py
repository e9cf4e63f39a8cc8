"""Contrastive training of descriptors on a detector's keypoints, with no labels and no poses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy

from usip_core import ops
from usip_core.geometry import transform_points
from usip_core.keypoints.config import DetectorConfig
from usip_core.keypoints.descriptor import DescriptorNetwork, extract_polar_patches
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.selection import SelectionLimits, compute_cloud_distances, select_keypoints
from usip_core.runtime.device import has_fast_bfloat16
from usip_core.runtime.weights import load_for_inference
from usip_core.training.config import KEYPOINT_THRESHOLDS as THRESHOLDS
from usip_core.training.loop import Metrics, TrainingRun, TrainingTask, run_training
from usip_core.training.pairs import PairSampler, make_pair_samplers
from usip_core.training.recipes import DescriptorRecipe

_SELECTION = SelectionLimits(max_keypoints=384)
_TEMPERATURE = 0.08
_KEYPOINT_SIGMA = 0.15  # m, position noise of a keypoint that is detected again


class MatchBatch(NamedTuple):
    patches: Tensor  # (2, M, ...) source and target; equal rows correspond
    is_ignored: Tensor  # (M, M) pairs of different rows that are too close to be negatives


class DescriptorTask(TrainingTask):
    kind = "descriptor"
    selection_metric = "matched"

    def compute_metrics(self, batch: MatchBatch) -> Metrics:
        """Return the symmetric InfoNCE loss and the percentage of correct top-1 matches."""
        source, target = self.network(batch.patches.flatten(0, 1)).chunk(2)
        with torch.autocast(self.device.type, enabled=False):
            logits = (source @ target.T / _TEMPERATURE).masked_fill(batch.is_ignored, -1e4)
        expected = torch.arange(len(logits), device=logits.device)
        loss = (cross_entropy(logits, expected) + cross_entropy(logits.T, expected)) / 2
        return {"loss": loss, "matched": 100 * (logits.argmax(dim=1) == expected).float().mean()}


def train_descriptor(
    sources: Sequence[Path],
    recipe: DescriptorRecipe,
    run: TrainingRun,
    topic: str = "",
    layout: str = "",
) -> Path:
    """Train on simulation and the recordings in `sources`, and return the weights file."""
    torch.manual_seed(recipe.seed)
    weights = recipe.resolve_auxiliary_weights(recipe.detector, has_real_data=bool(sources))
    detector, config = load_for_inference(weights, "detector", DetectorConfig(), DetectorNetwork)
    config.require_height_attributes()
    recipe = recipe.replace_fields({"detector": Path(weights).name})
    samplers = make_pair_samplers(sources, recipe, config, run.accelerator, topic, layout)
    if has_fast_bfloat16(samplers[0].device):
        detector.lower_precision(torch.bfloat16)
    detector.to(samplers[0].device)
    task = DescriptorTask(DescriptorNetwork(recipe.model), recipe.model, recipe, run)
    factories = (partial(_make_batch, sampler, detector, recipe) for sampler in samplers)
    return run_training(task, *factories)


@torch.no_grad()
def _make_batch(
    sampler: PairSampler, network: DetectorNetwork, recipe: DescriptorRecipe, rng: Generator
) -> MatchBatch:
    patches, ignore_masks = [], []
    for _ in range(recipe.batch_size):
        pair = sampler(rng)
        views = pair.source, pair.target
        source, target = (select_keypoints(network, view, _SELECTION).xyz for view in views)
        # Where the target view has no keypoint, the jittered true position replaces one.
        expected = transform_points(pair.target_from_source, source)
        nearest = target[ops.find_nearest(expected, target)] if len(target) else expected
        is_repeated = (nearest - expected).norm(dim=1) < THRESHOLDS.max_positive_distance
        jittered = expected + expected.new_tensor(rng.normal(0, _KEYPOINT_SIGMA, expected.shape))
        distances = compute_cloud_distances(expected, pair.target.points)
        rows = (is_repeated | (distances < THRESHOLDS.max_positive_distance)).nonzero()[:, 0]
        # The count is fixed, since bfloat16 layers are recompiled for every size.
        rows = rows[rng.permutation(len(rows))].repeat(recipe.matches)[: recipe.matches]
        source, target = source[rows], nearest.where(is_repeated[:, None], jittered)[rows]
        source_patches = extract_polar_patches(pair.source, source, recipe.model)
        target_patches = extract_polar_patches(pair.target, target, recipe.model)
        patches.append(torch.stack([source_patches, target_patches]))
        distances = torch.cdist(source, source).fill_diagonal_(torch.inf)
        ignore_masks.append(distances < THRESHOLDS.min_negative_distance)
    return MatchBatch(torch.cat(patches, dim=1), torch.block_diag(*ignore_masks))
