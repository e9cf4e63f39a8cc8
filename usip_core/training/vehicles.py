"""Joint training of the proposer and of the networks that classify and complete its proposals."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from usip_core.arrays import as_float32, drop_invalid_returns
from usip_core.completion.decoder import Pyramid
from usip_core.io.formats.clouds import read_cloud
from usip_core.objects.detector import ObjectDetector
from usip_core.objects.network import VehicleNetwork
from usip_core.progress import show_progress
from usip_core.runtime.weights import TensorFile
from usip_core.simulation.actors import make_mesh_actors
from usip_core.simulation.mesh_library import MeshLibrary, split_mesh_library
from usip_core.training import object_pools, object_validation
from usip_core.training.completion import CompletionTask
from usip_core.training.config import PSEUDO_LABEL_THRESHOLDS
from usip_core.training.loop import Metrics, TrainingRun, run_training
from usip_core.training.object_batches import SceneBuffer
from usip_core.training.object_classes import add_new_classes, load_extended_network
from usip_core.training.object_losses import compute_object_losses
from usip_core.training.object_pools import ObjectDataPaths, SourcePools
from usip_core.training.object_scenes import SceneGenerator, TrainingScene
from usip_core.training.object_validation import ValidationScan
from usip_core.training.recipes import FIRST_TRAINING_SEED, VehicleRecipe

_INITIAL_SCENE_COUNT = 100
_VALIDATION_DIVISOR = 10  # training worlds and meshes per one for validation


class VehicleTask(CompletionTask):
    kind = "vehicles"
    selection_metric = "AP"
    network: VehicleNetwork
    recipe: VehicleRecipe
    initial_scenes: list[TrainingScene]
    buffer: SceneBuffer
    validation_scans: list[ValidationScan]

    def load_initial_weights(self, network: Any, file: TensorFile) -> None:
        """Also accept a file that has fewer classes or parts than `network`."""
        load_extended_network(network, file.tensors)

    def on_train_start(self) -> None:
        self.buffer = SceneBuffer(self.initial_scenes[0], self.recipe.collages, self.device)
        while self.initial_scenes:
            self.buffer.add_scene(self.initial_scenes.pop())

    def training_step(self, batch: list[TrainingScene]) -> None:
        """Add the new scenes in `batch` to the buffer, and train on a sample of the buffer."""
        for scene in batch:
            self.buffer.add_scene(scene)
        super().training_step(())

    def validation_step(self, batch: Any) -> None:
        """Log the AP of all validation scans, which is no mean over batches."""
        scans, detect = self.validation_scans, object_validation.detect_boxes
        samples = [(detect(self.network, points), truth) for points, truth in scans]
        for name, value in object_validation.compute_validation_scores(samples).items():
            self.log(f"val/{name}", value, prog_bar=name == self.selection_metric, batch_size=1)

    def compute_metrics(self, batch: Any) -> Metrics:
        """Return the losses on a sample of the buffer, and their sum."""
        scenes, crop_count = self.buffer.sample_batch(self.recipe.scenes), self.recipe.batch_size
        terms = compute_object_losses(self.network, scenes, crop_count, self._weigh_surface_loss)
        return {"loss": sum(terms.values()), **terms}

    def _weigh_surface_loss(self, predicted: Pyramid, target: Tensor) -> Tensor:
        return self.recipe.surface_weight * self.compute_surface_loss(predicted, target)


def train_vehicles(paths: ObjectDataPaths, recipe: VehicleRecipe, run: TrainingRun) -> Path:
    """Train on simulation and on the data in `paths`, and return the weights file."""
    torch.manual_seed(recipe.seed)
    teacher = recipe.resolve_auxiliary_weights(recipe.teacher, has_real_data=bool(paths.scans))
    places, validation_places = object_pools.split_places(paths)
    labels = [scan.read_boxes() for place in places for scan in place if scan.read_boxes]
    overrides = {"model": add_new_classes(recipe.model, labels).to_dict()}
    recipe = recipe.replace_fields(overrides | {"teacher": Path(teacher).name})
    task, pools = VehicleTask(VehicleNetwork(recipe.model), recipe, run), SourcePools()
    if places:
        detector = ObjectDetector(
            weights=teacher, min_score=PSEUDO_LABEL_THRESHOLDS.min_teacher_score
        )
        for index, place in enumerate(show_progress(places, "labeling real scans")):
            pools.add_place(object_pools.annotate_place(place, detector), recipe.seed + index)
    pools.add_negatives(object_pools.read_negatives(paths.deserted), recipe.seed)
    meshes, validation_meshes = split_mesh_library(paths.meshes, paths.cars)
    task.validation_scans = [
        (as_float32(drop_invalid_returns(read_cloud(scan.file))), scan.read_boxes())
        for place in validation_places
        for scan in place
        if scan.read_boxes
    ] or _simulate_validation_scans(validation_meshes, recipe)
    first_seed = FIRST_TRAINING_SEED * (1 + recipe.seed)
    pools.add_simulated_worlds(range(first_seed, first_seed + recipe.streets), meshes)
    return train_on_pools(task, pools, meshes)


def train_on_pools(task: VehicleTask, pools: SourcePools, meshes: MeshLibrary) -> Path:
    """Train `task` on scenes from `pools` with `meshes` as actors, and return the weights file."""
    recipe, rng = task.recipe, np.random.default_rng(task.recipe.seed)
    generate = SceneGenerator(
        make_mesh_actors(meshes, recipe.actors, rng), pools.cutouts, recipe.model
    )

    def generate_scenes(rng: np.random.Generator) -> list[TrainingScene]:
        count = int(recipe.new_scenes + rng.random())
        return [generate(pools.sample_source(rng), rng) for _ in range(count)]

    indices = show_progress(range(min(_INITIAL_SCENE_COUNT, recipe.collages)), "generating scenes")
    task.initial_scenes = [generate(pools.sample_source(rng), rng) for _ in indices]
    task.schedule = task.schedule.replace_fields({"validation_batches": 1})
    return run_training(task, generate_scenes, lambda _: 0)


def _simulate_validation_scans(meshes: MeshLibrary, recipe: VehicleRecipe) -> list[ValidationScan]:
    pools, first_seed = SourcePools(), FIRST_TRAINING_SEED * (2 + recipe.seed)
    world_count, actor_count = (
        n // _VALIDATION_DIVISOR + 2 for n in (recipe.streets, recipe.actors)
    )
    pools.add_simulated_worlds(range(first_seed, first_seed + world_count), meshes)
    actors = make_mesh_actors(meshes, actor_count, np.random.default_rng(first_seed))
    generator = SceneGenerator(actors, {}, recipe.model)
    return [
        *object_validation.simulate_validation_scans(pools, generator, recipe.validation_batches)
    ]
