"""The local model's training views, which are prepared once. Lengths are in cells."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.data import DataLoader

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_cloud, choose_random_item
from usip_core.datasets.splits import PlaceLoaders
from usip_core.errors import InputError
from usip_core.geometry import transform_points
from usip_core.keypoints.config import LocalConfig
from usip_core.keypoints.local_graph import LocalGraph, build_local_graph
from usip_core.preprocessing.config import DEFAULT_MAX_RANGE, ScanOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.preprocessing.scaling import estimate_cell_size
from usip_core.progress import show_progress
from usip_core.simulation.rescan import render_view_pair
from usip_core.simulation.walks import SCENE_TYPES, walk
from usip_core.training.config import KEYPOINT_THRESHOLDS as THRESHOLDS
from usip_core.training.recipes import FIRST_TRAINING_SEED, LocalRecipe

_SCENE_TYPE_CYCLE = (*SCENE_TYPES, "depth camera", "street", "hall", "street")
_SCANS_PER_SCENE = 6
_MAX_VALIDATION_SCENES = 48
_CLOUD_POINTS_PER_NODE = 28
_MAX_HOLE_COUNT = 30
_HOLE_PROBABILITY = 0.35

type PosedClouds = Iterable[tuple[Floats, Floats]]
type SceneFactory = Callable[[np.random.Generator], PosedClouds]


class ViewSet(NamedTuple):
    """The fields of V `LocalGraph`s, padded to the model's sizes and stacked, and their poses."""

    points: Tensor
    nodes: Tensor
    members: Tensor
    neighbors: Tensor
    clouds: Tensor  # (V, N, 3) the refiner's points, padded with NaN
    node_counts: Tensor  # (V,) without padding
    to_scene: Tensor  # (V, 4, 4), including the scale from cells to m
    from_scene: Tensor


def prepare_views(
    training_places: list[PlaceLoaders], validation_places: list[PlaceLoaders], recipe: LocalRecipe
) -> tuple[ViewSet, Indices, Indices]:
    """Return all views, and (P, 2) indices of overlapping ones for training and for validation."""
    seeds = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 2 * recipe.scenes)
    training = _list_scenes(training_places, recipe.rescans, seeds[: recipe.scenes])
    validation_seeds = seeds[recipe.scenes :][:_MAX_VALIDATION_SCENES]
    rescan_count = min(recipe.rescans, _MAX_VALIDATION_SCENES)
    scenes = training + _list_scenes(validation_places, rescan_count, validation_seeds)
    loader: DataLoader[Any] = DataLoader(
        list(enumerate(scenes)),  # type: ignore[arg-type]
        None,
        num_workers=recipe.workers,
        collate_fn=lambda item: _prepare_scene(recipe.model, *item),
        multiprocessing_context="fork" if recipe.workers else None,
    )
    views: list[list[np.ndarray]] = []
    splits: tuple[list[Indices], list[Indices]] = [], []
    for index, (scene_views, pairs) in enumerate(show_progress(loader, "preparing views")):
        splits[index >= len(training)].extend(np.add(pair, len(views)) for pair in pairs)
        views += scene_views
    if not all(splits):
        raise InputError("no overlapping views; give scans in meters, or set --scenes above 0")
    stacked = ViewSet(*(torch.from_numpy(np.stack(field)) for field in zip(*views, strict=True)))
    return stacked, np.array(splits[0]), np.array(splits[1])


def _list_scenes(places: list[PlaceLoaders], rescan_count: int, seeds: range) -> list[SceneFactory]:
    real: list[SceneFactory] = [partial(_render_real_scene, places)] * rescan_count
    return (real if places else []) + [partial(_simulate_scene, seed) for seed in seeds]


def _simulate_scene(seed: int, _: np.random.Generator) -> PosedClouds:
    return walk(seed, _SCENE_TYPE_CYCLE[seed % len(_SCENE_TYPE_CYCLE)], _SCANS_PER_SCENE)


def _render_real_scene(places: list[PlaceLoaders], rng: np.random.Generator) -> PosedClouds:
    cloud = as_cloud(choose_random_item(rng, choose_random_item(rng, places))())
    frame = estimate_sensor_frame(cloud, ScanOptions())
    points, _ = ops.crop_by_range(frame.to_level_frame(cloud) * frame.close_range_scale, 0, np.inf)
    views = render_view_pair(torch.from_numpy(points), 2 * estimate_cell_size(points), rng)
    return [(view.numpy(), pose) for view, pose in views]


def _prepare_scene(
    config: LocalConfig, seed: int, make_scene: SceneFactory
) -> tuple[list[list[np.ndarray]], list[tuple[int, int]]]:
    """Return views and overlapping pairs. Scales vary a little, as separate estimates do."""
    rng, ranges = np.random.default_rng(seed), (0.5, DEFAULT_MAX_RANGE)
    scans = [(ops.crop_by_range(points, *ranges)[0], pose) for points, pose in make_scene(rng)]
    scans = [scan for scan in scans if len(scan[0]) >= THRESHOLDS.min_local_point_count]
    estimates = [estimate_cell_size(points) for points, _ in scans[:3]]
    cell_size, views, nodes = np.exp(rng.uniform(-0.8, 0.3)) * np.median(estimates or 1), [], []
    for points, pose in scans:
        to_view = np.eye(4)
        to_view[:3, :3] = Rotation.random(rng=rng).as_matrix() / cell_size / rng.lognormal(0, 0.04)
        cloud = ops.downsample_voxels(transform_points(to_view, points), config.patch_voxel_size)
        cloud = _cut_holes(cloud, rng)
        graph = build_local_graph(torch.from_numpy(cloud), config)
        if len(graph.nodes) >= config.nodes // 4:
            to_scene = pose @ np.linalg.inv(to_view)
            views.append([*_pad_graph(graph, cloud, config), to_scene, np.linalg.inv(to_scene)])
            nodes.append(transform_points(to_scene, graph.nodes.numpy()))
    radius, pairs = THRESHOLDS.max_local_positive_distance * cell_size, []
    for first, second in itertools.combinations(range(len(views)), 2):
        distances = ops.compute_nearest_distances(nodes[first][::4], nodes[second])
        if np.mean(distances < radius) > THRESHOLDS.min_local_overlap:
            pairs.append((first, second))
    return views, pairs


def _cut_holes(cloud: Floats, rng: np.random.Generator) -> Floats:
    """Dark and shiny surfaces leave holes, whose rims do not repeat in other views."""
    count = rng.integers(1, _MAX_HOLE_COUNT) * (rng.random() < _HOLE_PROBABILITY)
    distances = ops.compute_nearest_distances(cloud, cloud[rng.integers(len(cloud), size=count)])
    return cloud[distances > rng.uniform(0.3, 1.2)] if len(cloud) > 100 * count else cloud


def _pad_graph(graph: LocalGraph, cloud: Floats, config: LocalConfig) -> list[np.ndarray]:
    sizes = config.points, config.nodes, config.nodes, config.nodes
    dtypes = np.float32, np.float32, np.int16, np.int16  # int16 saves a third of the memory
    fields = [field.numpy().astype(dtype) for field, dtype in zip(graph, dtypes, strict=True)]
    padded = [np.resize(a, (size, *a.shape[1:])) for a, size in zip(fields, sizes, strict=True)]
    padded_cloud = np.full((_CLOUD_POINTS_PER_NODE * config.nodes, 3), np.nan, np.float32)
    nearest = np.argsort(np.einsum("nc,nc->n", cloud, cloud))[: len(padded_cloud)]
    padded_cloud[: len(nearest)] = cloud[nearest]
    return [*padded, padded_cloud, np.array(len(graph.nodes))]
