"""Training of the completion of depth camera views, which are rendered from complete shapes."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from usip_core.arrays import Floats
from usip_core.completion.config import SHAPE_POINT_COUNT, THRESHOLDS, VIEW_CLASS
from usip_core.completion.frame_estimation import ShapeFrame, sample_from_outermost_point
from usip_core.completion.losses import compute_squared_distances
from usip_core.completion.refiner import TransformerLayer
from usip_core.completion.view_estimation import FrameCues, ViewPose, rotate_into
from usip_core.completion.view_network import ViewCompletion, ViewNetwork
from usip_core.datasets.shapes import read_shapes
from usip_core.errors import InputError
from usip_core.progress import show_progress
from usip_core.runtime.weights import get_inherited_terms, read_weights
from usip_core.simulation.household import make_object
from usip_core.simulation.meshes import read_mesh_library
from usip_core.training import dense_shapes
from usip_core.training.loop import Metrics, TrainingRun, TrainingTask, run_training
from usip_core.training.recipes import FIRST_TRAINING_SEED, ViewRecipe
from usip_core.training.shape_batches import make_index_samplers
from usip_core.training.shapes import compute_frame_losses
from usip_core.training.view_samples import ViewSamples, make_view_samples

_VIEW_FRACTION = 0.62  # of a batch; the other inputs train only the classifier and the up axis
_MAX_LEVEL_ERROR = 0.6  # chord between unit vectors, beyond which a hypothesis is another mode
_ROBUST_LENGTH = 0.1  # radii; the loss of a generated point grows logarithmically beyond it
_PROCEDURAL_CATEGORY_COUNT = 12  # the procedural shapes are sampled like so many categories
_ESTIMATOR_LAYER_NAMES = {
    "framer.encoder": "encoder",
    "framer.place": "embed_regions",
    "framer.exchange": "transformer",
}


class ViewBatch(NamedTuple):
    shape_indices: Tensor  # (B,) into the task's shapes
    seed: int  # used only in validation


class ViewTask(TrainingTask):
    kind = "views"
    selection_metric = "fit"
    network: ViewNetwork

    def __init__(self, dense: Tensor, sparse: Tensor, recipe: ViewRecipe, run: TrainingRun) -> None:
        network, shape_weights = ViewNetwork(recipe.model), recipe.shape_weights
        if recipe.start_from == "none" and shape_weights != "none":
            _copy_shape_layers(network, read_weights(shape_weights, "shapes").tensors)
        recipe = recipe.replace_fields({"shape_weights": Path(shape_weights).name})
        super().__init__(network, recipe.model, recipe, run)
        if recipe.start_from == "none" and shape_weights != "none":
            self._inherited_terms = get_inherited_terms(shape_weights, "shapes")
        self.recipe, self.dense, self.sparse = recipe, dense, sparse

    def get_graph_key(self, batch: ViewBatch) -> Hashable:
        return self._is_pose_phase

    @property
    def _is_pose_phase(self) -> bool:
        return self.training and self.progress < self.recipe.pose_fraction

    def compute_metrics(self, batch: ViewBatch) -> Metrics:
        """Return the losses, and in validation the measures of real objects."""
        samples, network = self._make_samples(batch), self.network
        views, truth = slice(len(samples.surface)), samples.pose
        clouds = sample_from_outermost_point(samples.clouds, network.config.points)
        poses, pose_logits, class_logits = network.view_estimator(clouds, samples.cues)
        errors = _measure_pose_errors(poses, truth, samples.classes >= VIEW_CLASS)
        min_errors, winners = errors.min(dim=1)
        terms: Metrics = {
            "class": functional.cross_entropy(class_logits, samples.classes),
            "poses": min_errors.mean() + 0.03 * errors.mean(),
            "choice": functional.cross_entropy(pose_logits, (-errors.detach() / 0.1).softmax(1))
            / 3,
        }
        # Half of the training rows continue with the best hypothesis, and the rest as in inference.
        uses_winner = torch.arange(len(clouds), device=clouds.device) % 2 < self.training
        prior = poses.select_hypotheses(winners.where(uses_winner, pose_logits.argmax(dim=1)))
        prior, truth = (ViewPose(*(tensor[views] for tensor in pose)) for pose in (prior, truth))
        cues = FrameCues(*(tensor[views] for tensor in samples.cues))
        pose = network.view_refiner(clouds[views], cues, prior).poses
        is_level = (prior.up - truth.up).norm(dim=2)[:, 0] < _MAX_LEVEL_ERROR
        terms["pose"] = 2 * (_measure_pose_errors(pose, truth, is_level)[:, 0] * is_level).mean()
        if self._is_pose_phase:
            return terms | {"loss": sum(terms.values())}

        pairs = zip(pose, truth, strict=True)
        up, *camera = (true.where(cues.has_viewpoint > 0, value.detach()) for value, true in pairs)
        completion = network.complete_view(clouds[views], ViewPose(pose.up.detach(), *camera))
        terms |= _compute_frame_terms(completion, samples, is_level)
        terms |= _compute_surface_terms(completion, samples)
        terms["loss"] = sum(terms.values())
        if self.training:
            return terms
        terms["accuracy"] = (class_logits.argmax(dim=1) == samples.classes).float().mean()
        terms["up_error"] = (pose.up - truth.up).norm(dim=2).median()
        terms["level"] = is_level.float().mean()
        terms |= _score_completion(completion, samples)
        # The loss ranks the early weights, which emit no point.
        return terms | {"fit": terms["precision"] - terms["ratio"] - terms["loss"] / 100}

    def _make_samples(self, batch: ViewBatch) -> ViewSamples:
        indices = batch.shape_indices
        view_count = round(_VIEW_FRACTION * len(indices))
        generator = None if self.training else torch.Generator(self.device).manual_seed(batch.seed)
        dense, sparse = self.dense[indices].float(), self.sparse[indices[view_count:]].float()
        with torch.autocast("cpu" if dense.is_cpu else "cuda", enabled=False):
            return make_view_samples(dense, sparse, view_count, generator)


def _copy_shape_layers(network: ViewNetwork, tensors: dict[str, Tensor]) -> None:
    """Load the layers that a ShapeNetwork shares. Added transformer layers start as identities."""
    for layer in network.modules():
        if isinstance(layer, TransformerLayer):
            layer.reset_to_identity()
    nn.init.zeros_(network.embed_camera.weight)
    for name, tensor in list(tensors.items()):
        for source, target in _ESTIMATOR_LAYER_NAMES.items():
            for estimator in ("view_estimator", "view_refiner") if name.startswith(source) else ():
                tensors[f"{estimator}.{target}{name.removeprefix(source)}"] = tensor
    state = network.state_dict()
    shared = {name: tensor for name, tensor in tensors.items() if name in state}
    network.load_state_dict(
        {name: tensor for name, tensor in shared.items() if tensor.shape == state[name].shape},
        strict=False,
    )


def _measure_pose_errors(poses: ViewPose, truth: ViewPose, is_view: Tensor) -> Tensor:
    """Return (B, K) sums of the errors of the up axis and, where `is_view`, of the camera."""
    up, direction, inverse_distance = (
        ((value - true).square().sum(dim=2) + 1e-5).sqrt()
        for value, true in zip(poses, truth, strict=True)
    )
    return up + is_view[:, None] * (direction + inverse_distance) / 2


def _compute_frame_terms(completion: ViewCompletion, samples: ViewSamples, mask: Tensor) -> Metrics:
    center, forward, hidden = (
        rotate_into(points, completion.axes)
        for points in (samples.center, samples.forward, samples.hidden)
    )
    frame = ShapeFrame(center, samples.scale, torch.atan2(forward[..., 2:], forward[..., :1]))
    return compute_frame_losses(completion.estimate, frame, hidden, torch.ones_like(mask), mask)


def _measure_distances(points: Tensor, reference: Tensor, scale: Tensor) -> Tensor:
    """Return (B, N) distances from `points` to the nearest of `reference`, in shape radii."""
    return (compute_squared_distances(points, reference) / scale[:, 0].square() + 1e-6).sqrt()


def _compute_surface_terms(completion: ViewCompletion, samples: ViewSamples) -> Metrics:
    """Distances are not squared, so that a point takes the likeliest surface and not the mean."""
    coarse, medium, fine = completion.pyramid
    surface = rotate_into(samples.surface, completion.axes)
    hidden, scale = rotate_into(samples.hidden, completion.axes), samples.scale
    errors = _measure_distances(fine, surface, scale)
    is_on_surface = errors.detach() < THRESHOLDS.surface_tolerance * samples.size
    pyramid_distances = [
        _measure_distances(source, target, scale).mean()
        for level in (coarse, medium)
        for source, target in ((level, hidden), (hidden[:, : 4 * level.shape[1]], level))
    ]
    return {
        "to_surface": 30 * _ROBUST_LENGTH * (errors / _ROBUST_LENGTH).log1p().mean(),
        "from_hidden": 25 * _measure_distances(hidden, fine, scale).mean(),
        "pyramid": 2 * torch.stack(pyramid_distances).sum(),
        "confidence": 2
        * functional.binary_cross_entropy_with_logits(
            completion.confidence_logits, is_on_surface.float()
        ),
    }


def _score_completion(completion: ViewCompletion, samples: ViewSamples) -> Metrics:
    """Return the means of `evaluation.real_objects`'s measures, without its free-space filter."""
    fine = rotate_into(completion.pyramid.fine, completion.axes.mT)
    is_emitted = completion.confidence_logits.sigmoid() > THRESHOLDS.min_confidence
    cloud, surface = samples.clouds[: len(fine)], samples.surface
    completed = torch.cat([cloud, fine.where(is_emitted[..., None], cloud[:, :1])], dim=1)
    tolerance = THRESHOLDS.surface_tolerance * samples.size
    before, after = (
        _measure_distances(surface, part, samples.scale) for part in (cloud, completed)
    )
    is_hidden = before > tolerance
    ratio = ((after * is_hidden).sum(1) / (before * is_hidden).sum(1).clamp(min=1e-6)).mean()
    is_correct = (_measure_distances(fine, surface, samples.scale) < tolerance) & is_emitted
    precision = (is_correct.sum(dim=1) / is_emitted.sum(dim=1).clamp(min=1)).mean()
    return {"ratio": ratio, "precision": precision}


def _sample_mesh_groups(mesh_directory: Path | None, recipe: ViewRecipe) -> list[Floats]:
    rng = np.random.default_rng([FIRST_TRAINING_SEED, recipe.seed])
    indices = show_progress(range(recipe.procedural_shapes), "generating shapes")
    procedural = dense_shapes.sample_meshes((make_object(rng) for _ in indices), rng)
    library = read_mesh_library(mesh_directory) if mesh_directory else {}
    groups = [dense_shapes.sample_meshes(meshes, rng) for meshes in library.values()]
    return [*groups, *np.array_split(procedural, _PROCEDURAL_CATEGORY_COUNT)]


def train_views(
    sources: Sequence[Path], mesh_directory: Path | None, recipe: ViewRecipe, run: TrainingRun
) -> Path:
    """Train on procedural shapes and those of the directories, and return the weights file."""
    if not recipe.model.view_layers:
        raise InputError("model.view_layers must be at least 1")
    torch.manual_seed(recipe.seed)
    collections = [read_shapes(source, "train", SHAPE_POINT_COUNT) for source in sources]
    groups = [shapes for collection in collections for shapes in collection.values()]
    groups = [group for group in groups + _sample_mesh_groups(mesh_directory, recipe) if len(group)]
    if not groups:
        raise InputError("no shapes to train on; pass a source or raise --procedural-shapes")
    device = run.accelerator
    progress = show_progress(groups, "densifying")
    dense = torch.cat([dense_shapes.build_dense_shapes(group, device) for group in progress])
    sparse = np.concatenate([group[:, :SHAPE_POINT_COUNT] for group in groups])
    task = ViewTask(dense, torch.from_numpy(sparse).to(device), recipe, run)
    training, validation = make_index_samplers(groups, recipe.batch_size, recipe.category_balance)
    return run_training(
        task,
        lambda rng: ViewBatch(training(rng), 0),
        lambda rng: ViewBatch(validation(rng), int(rng.integers(2**31))),
    )
