"""Self-supervised training of shape completion, by removing parts of complete shapes."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from usip_core import ops
from usip_core.arrays import choose_random_item
from usip_core.completion import losses
from usip_core.completion.config import SHAPE_POINT_COUNT
from usip_core.completion.decoder import Pyramid
from usip_core.completion.frame_estimation import (
    ShapeFrame,
    ShapeFrameEstimate,
    compute_harmonics,
    rotate_y,
)
from usip_core.completion.network import ShapeNetwork
from usip_core.datasets.shapes import read_shapes
from usip_core.errors import InputError
from usip_core.training.completion import CompletionTask
from usip_core.training.loop import BatchFactory, Metrics, TrainingRun, run_training
from usip_core.training.recipes import ShapeRecipe
from usip_core.training.shape_batches import IndexSampler, make_index_samplers
from usip_core.training.shape_samples import ShapeSamples, make_samples

_NO_AUGMENTATION = dict.fromkeys(("warp", "random_holes", "other_shares", "rough_shapes"), 0.0)
_VIEW_WEIGHT = 0.4  # a depth view lacks more than a hole, and its errors would dominate the loss
_RIM_WIDTH = 0.08  # regions within about this distance of the missing part should win the vote
_FRAMED_WEIGHT = 6.0  # a false negative discards ShapeNet's frame, the only exact cue
_WHOLE_WEIGHT = 0.4  # a false positive returns no points for a partial shape


class ShapeBatch(NamedTuple):
    shape_indices: Tensor  # (B,) into the task's shapes
    generated_count: int
    seed: int  # used only in validation


class ShapeTask(CompletionTask):
    kind = "shapes"
    selection_metric = "fit"
    network: ShapeNetwork
    recipe: ShapeRecipe

    def __init__(self, shapes: Tensor, recipe: ShapeRecipe, run: TrainingRun) -> None:
        super().__init__(ShapeNetwork(recipe.model), recipe, run)
        # A buffer would be stored in each checkpoint and broadcast to each process.
        self.shapes = shapes

    def on_fit_start(self) -> None:
        self.shapes = self.shapes.to(self.device)

    def get_graph_key(self, batch: ShapeBatch) -> Hashable:
        return batch.generated_count, losses.get_pyramid_weight(self.progress), self._is_frame_phase

    @property
    def _is_frame_phase(self) -> bool:
        is_early = self.progress < self.recipe.framing_share
        return self.training and is_early and bool(self.recipe.model.framing_layers)

    def compute_metrics(self, batch: ShapeBatch) -> Metrics:
        """Return the losses, and in validation the mean squared distances times 1000."""
        count, default_count = batch.generated_count, self.recipe.model.generated[0]
        # A batch of larger holes has other statistics than inference has.
        updates_norms = self.training and count == default_count and not self.recipe.fixed_norms
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.train(updates_norms)
        samples = self._make_samples(batch)
        if self._is_frame_phase:
            cloud = self.network.sample_input(samples.partial)
            centroid = samples.partial.mean(dim=1, keepdim=True)
            estimate, canonical_logits = self.network.estimate_frame(cloud, centroid, count)
            terms = self._compute_frame_terms(estimate, canonical_logits, samples)
            return terms | {"loss": sum(terms.values())}
        predicted, framing = self.network(samples.partial, count, samples.is_declared_framed)

        # The losses are squared distances, so a factor on the points weights them by its square.
        weights = (1 - (1 - _VIEW_WEIGHT) * samples.is_view) * ~samples.is_whole
        factor = weights.sqrt()[:, None, None] / samples.frame.scale
        predicted = Pyramid(*(points * factor for points in predicted))
        target = samples.missing * factor
        # Larger holes have larger errors, which would otherwise dominate.
        loss = self.compute_surface_loss(predicted, target) * default_count / count
        metrics: Metrics = {"loss": loss}
        if framing:
            terms = self._compute_frame_terms(framing.estimate, framing.canonical_logits, samples)
            logits = framing.completeness_logits
            terms["whole"] = _compute_bce(logits, samples.is_whole, _WHOLE_WEIGHT)
            metrics = terms | {"loss": loss + sum(terms.values())}
        if self.training:
            return metrics
        forward = 1000 * losses.compute_squared_distances(predicted.fine, target).mean()
        backward = 1000 * losses.compute_squared_distances(target, predicted.fine).mean()
        metrics |= {"to_truth": forward, "from_truth": backward, "fit": -(forward + backward) / 2}
        return metrics | {"crowding": losses.compute_repulsion_loss(predicted.fine, target)}

    def _compute_frame_terms(
        self, estimate: ShapeFrameEstimate, canonical_logits: Tensor, samples: ShapeSamples
    ) -> Metrics:
        masks = ~samples.is_whole, torch.ones_like(samples.is_whole)
        completeness_logits = self.network.framer.score_completeness(estimate)
        return compute_frame_losses(estimate, samples.frame, samples.missing, *masks) | {
            "seems_whole": 2 * _compute_bce(completeness_logits, samples.is_whole, _WHOLE_WEIGHT),
            "framed": _compute_bce(canonical_logits, samples.is_framed, _FRAMED_WEIGHT) / 2,
        }

    def _make_samples(self, batch: ShapeBatch) -> ShapeSamples:
        shapes, recipe, generator = self.shapes[batch.shape_indices], self.recipe, None
        if not self.training:
            recipe = recipe.replace_fields(_NO_AUGMENTATION)
            generator = torch.Generator(shapes.device).manual_seed(batch.seed)
        with torch.autocast(shapes.device.type, enabled=False):
            return make_samples(shapes, batch.generated_count, recipe, generator)


def compute_frame_losses(
    estimate: ShapeFrameEstimate,
    target: ShapeFrame,
    missing: Tensor,
    has_hole: Tensor,
    has_heading: Tensor,
) -> Metrics:
    """Return the frame estimator's losses. The (B,) masks select the rows that have a target."""
    frames, centers = estimate.frames, estimate.centers

    def measure_distance(a: Tensor, b: Tensor) -> Tensor:
        return (((a - b) / target.scale).square().sum(dim=2) + 1e-6).sqrt()

    # The mirror planes are the same whichever of the four sides is the front.
    yaw_errors = [(2 * (frame.heading - target.heading)).sin().abs() / 2 for frame in frames[1:]]
    origin_errors = [measure_distance(frame.origin, target.origin) for frame in frames]
    hole = measure_distance(estimate.hole_centroid, missing.mean(dim=1, keepdim=True))
    # A target for each region teaches the hole's position much faster than one for each shape.
    nearest = ops.gather_rows(missing, ops.find_nearest(centers, missing))
    offsets = rotate_y(estimate.hole_offsets, estimate.principal_heading) * target.scale
    offset_errors = measure_distance(centers + offsets, nearest)
    rim_weights = (-measure_distance(centers, nearest) / _RIM_WIDTH).softmax(dim=1)
    rim = functional.cross_entropy(estimate.vote_logits[..., 0], rim_weights, reduction="none")
    harmonics = estimate.harmonics - compute_harmonics(target.heading - estimate.principal_heading)
    heading_errors = (harmonics.square().unflatten(2, (2, -1)).sum(2) + 1e-3).sqrt()
    return {
        "origin": 2 * torch.stack(origin_errors).mean(),
        # The square keeps rare estimates on the wrong side from vanishing among the small errors.
        "hole": ((hole + 2 * hole.square())[:, 0] * has_hole).mean(),
        "gaps": (offset_errors.mean(dim=1) * has_hole).mean(),
        "rim": 0.3 * (rim * has_hole).mean(),
        "unit": (frames[0].scale / target.scale).log().abs().mean() / 2,
        "heading": (heading_errors * has_heading[:, None, None]).mean() / 2,
        "alignment": (torch.stack(yaw_errors) * has_heading[:, None, None]).mean(),
    }


def _compute_bce(logits: Tensor, is_positive: Tensor, positive_weight: float) -> Tensor:
    weights = 1 + (positive_weight - 1) * is_positive
    return functional.binary_cross_entropy_with_logits(logits, is_positive.float(), weights)


def train_shapes(sources: Sequence[Path], recipe: ShapeRecipe, run: TrainingRun) -> Path:
    """Train on the shapes in the directories `sources`, and return the weights file."""
    if (count := max(recipe.model.generated)) >= SHAPE_POINT_COUNT:
        raise InputError(f"model.generated must be below {SHAPE_POINT_COUNT}, got {count}")
    torch.manual_seed(recipe.seed)
    collections = [read_shapes(source, "train", SHAPE_POINT_COUNT) for source in sources]
    groups = [shapes for collection in collections for shapes in collection.values()]
    task = ShapeTask(torch.from_numpy(np.concatenate(groups)), recipe, run)
    training, validation = make_index_samplers(groups, recipe.batch_size, recipe.category_balance)
    return run_training(
        task,
        _make_batch_factory(training, recipe.model.generated, recipe.larger_holes),
        _make_batch_factory(validation, recipe.model.generated, 0.0),
    )


def _make_batch_factory(
    sample_indices: IndexSampler, counts: Sequence[int], larger_rate: float
) -> BatchFactory:
    default_count, *larger_counts = counts

    def make_batch(rng: np.random.Generator) -> ShapeBatch:
        indices = sample_indices(rng)
        is_larger = larger_counts and rng.random() < larger_rate
        count = choose_random_item(rng, larger_counts) if is_larger else default_count
        return ShapeBatch(indices, count, int(rng.integers(2**31)))

    return make_batch
