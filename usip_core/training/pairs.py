"""Training pairs: two augmented views of one scene, and the transform between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor

from usip_core import ops
from usip_core.arrays import Floats, as_cloud, choose_random_item
from usip_core.datasets.splits import PlaceLoaders, read_places
from usip_core.errors import InputError
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.keypoints.config import DetectorConfig
from usip_core.keypoints.views import View, compute_point_attributes, sample_view
from usip_core.preprocessing.config import RangeOptions, ScanOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.progress import show_progress
from usip_core.registration.registrar import register
from usip_core.simulation.drives import DRIVE_LENGTH, simulate_random_drive
from usip_core.simulation.interiors import Room, Tunnel
from usip_core.simulation.rescan import PosedScan, render_view_pair
from usip_core.simulation.street import Street
from usip_core.training.config import KEYPOINT_THRESHOLDS as THRESHOLDS
from usip_core.training.recipes import FIRST_TRAINING_SEED, PairRecipe, PairSchedule

_MAX_ATTEMPTS = 20
_MAX_SCAN_GAP = 32  # scans between the two of a registered pair
_MAX_VALIDATION_DRIVES = 12
_INTERIORS: dict[int, type[Room] | type[Tunnel]] = {0: Room, 6: Tunnel}  # by seed modulo 12
_INDOOR_DRIVE_LENGTH = 8.0  # m
_NO_AUGMENTATION = {"mirror": False, "tilt": 0, "jitter": 0, "attribute_jitter": 0, "scale": 0}


class ViewPair(NamedTuple):
    source: View
    target: View
    target_from_source: Floats  # (4, 4)


def _simulate_drive(seed: int) -> list[PosedScan]:
    interior = _INTERIORS.get(seed % 12)
    length = _INDOOR_DRIVE_LENGTH if interior else DRIVE_LENGTH
    scans = list(simulate_random_drive((interior or Street)(seed, length), seed, length))
    for scan in scans:
        # Every third vehicle moves between scans, so that vehicles rank as poor landmarks.
        is_moving = scan.instances % 3 == 1
        scan.points[is_moving, 0] += 3 * np.sin(scan.instances[is_moving] + scan.pose[0, 3])
    return [(torch.from_numpy(scan.points), scan.pose) for scan in scans]


@dataclass
class PairSampler:
    """Draws two scans, real or simulated, and makes their `ViewPair` on `device`."""

    places: list[PlaceLoaders]
    drives: list[list[PosedScan]]
    recipe: PairSchedule
    config: DetectorConfig
    device: torch.device

    def __post_init__(self) -> None:
        if not self.places and not self.drives:
            raise InputError("no training data; give scans, or set --streets above 0")
        self._ranges = RangeOptions(max_range=min(self.config.radius + 10, 300.0))
        weights = np.array([len(place) for place in self.places]) ** (1 - self.recipe.place_balance)
        self._place_probabilities = weights / weights.sum()

    def __call__(self, rng: Generator) -> ViewPair:
        for _ in range(_MAX_ATTEMPTS):
            pair = _make_pair(self._sample_scans(rng), self.config, self.recipe.pairs, rng)
            point_count = min(len(pair.source.points), len(pair.target.points))
            if point_count >= THRESHOLDS.min_view_point_count:
                return pair
        raise InputError(f"a view has {point_count} non-ground points; scans must be z up, in m")

    def _sample_scans(self, rng: Generator) -> Sequence[PosedScan]:
        if self.drives and (not self.places or rng.random() < self.recipe.simulated_share):
            drive = self.drives[rng.integers(len(self.drives))]
            scans = [drive[index] for index in rng.choice(len(drive), 2, replace=False)]
            return _add_ego_points(scans, _sample_ego_points(rng).to(self.device))
        place = choose_random_item(rng, self.places, self._place_probabilities)
        share = self.recipe.registered_share
        if share and rng.random() < share and (scans := self._register_scans(place, rng)):
            return scans
        scan = self._load_scan(place, int(rng.integers(len(place))))
        if not (max_shift := self.recipe.pairs.viewpoint_shift):
            return 2 * [(scan, np.eye(4))]
        is_ego = scan[:, 0] ** 2 + scan[:, 1] ** 2 < THRESHOLDS.ego_radius**2
        views = render_view_pair(ops.filter_rows(scan, ~is_ego)[0], max_shift, rng)
        return _add_ego_points(views, ops.filter_rows(scan, is_ego)[0])

    def _load_scan(self, place: PlaceLoaders, index: int) -> Tensor:
        cloud = as_cloud(place[index]())
        points = estimate_sensor_frame(cloud, ScanOptions()).to_level_frame(cloud)
        points, _ = ops.crop_by_range(points, self._ranges.min_range, self._ranges.max_range)
        return torch.from_numpy(points).to(self.device)

    def _register_scans(self, place: PlaceLoaders, rng: Generator) -> list[PosedScan]:
        """Return two scans of `place` with their poses; none if their baseline is unfit."""
        gap = int(_MAX_SCAN_GAP ** rng.random())
        if gap >= len(place):
            return []
        index = int(rng.integers(len(place) - gap))
        source, target = self._load_scan(place, index), self._load_scan(place, index + gap)
        # These weights add no license terms to the result.
        result = register(
            source.cpu().numpy(), target.cpu().numpy(), weights="simulated", device="cpu"
        )
        baseline = np.linalg.norm(result.transform[:3, 3]) if result else 0.0
        if not THRESHOLDS.min_registered_baseline < baseline < THRESHOLDS.max_registered_baseline:
            return []
        return [(source, result.transform), (target, np.eye(4))]


def make_pair_samplers(
    sources: Sequence[Path],
    recipe: PairSchedule,
    config: DetectorConfig,
    device: torch.device,
    topic: str,
    layout: str,
) -> tuple[PairSampler, PairSampler]:
    """Return the training sampler, and the validation sampler, which does not augment."""
    training_places, validation_places = read_places(sources, topic, layout)
    count = recipe.streets
    seeds = range(count + min(count, _MAX_VALIDATION_DRIVES))
    drives = [
        _simulate_drive(FIRST_TRAINING_SEED + seed)
        for seed in show_progress(seeds, "simulating streets")
    ]
    device = torch.device("cpu") if recipe.workers else device  # workers cannot share the GPU
    validation_recipe = recipe.replace_fields({"pairs": _NO_AUGMENTATION})
    return (
        PairSampler(training_places, drives[:count], recipe, config, device),
        PairSampler(validation_places, drives[count:], validation_recipe, config, device),
    )


def _add_ego_points(scans: Sequence[PosedScan], ego_points: Tensor) -> list[PosedScan]:
    """Returns from the sensor's vehicle move with the sensor, and must not appear repeatable."""
    return [(torch.cat([points.to(ego_points.device), ego_points]), pose) for points, pose in scans]


def _sample_ego_points(rng: Generator) -> Tensor:
    centers = rng.uniform((-2, -1.3, -1), (2, 1.3, -0.2), (rng.integers(0, 8), 1, 3))
    points = rng.normal(centers, rng.uniform(0.01, 0.2, centers.shape), (len(centers), 20, 3))
    return torch.from_numpy(points.reshape(-1, 3)).float()


def _make_pair(
    scans: Sequence[PosedScan], config: DetectorConfig, recipe: PairRecipe, rng: Generator
) -> ViewPair:
    """Yaw, mirror and scale both scans alike, move the target, then sample and jitter each."""
    scale = 1 + rng.uniform(-recipe.scale, recipe.scale)
    mirror_sign = rng.choice([-1, 1]) if recipe.mirror else 1
    common = make_yaw_pose(rng.uniform(0, 2 * np.pi))
    common = common @ np.diag([scale, mirror_sign * scale, scale, 1])
    motion = make_yaw_pose(rng.uniform(0, 2 * np.pi), rng.uniform(-recipe.shift, recipe.shift, 3))
    # Two samples of one scan share its voxels and normals, as in the published method.
    source, is_one_scan = scans[0][0], scans[0][0] is scans[1][0]
    cached = compute_point_attributes(make_level_cloud(source), config) if is_one_scan else None
    generator = torch.Generator(source.device).manual_seed(int(rng.integers(2**63)))
    views, view_poses = [], []
    for (points, pose), transform in zip(scans, (common, motion @ common), strict=True):
        tilt, angles = np.eye(4), recipe.tilt * rng.standard_normal(2).clip(-3, 3)
        tilt[:3, :3] = Rotation.from_rotvec([*angles, 0]).as_matrix()
        to_view = tilt @ transform
        if cached is None:
            cloud = make_level_cloud(transform_points(to_view, points))
            rows = compute_point_attributes(cloud, config)
        else:
            rows = _transform_attributes(cached, to_view, config)
        order = torch.randperm(len(rows), generator=generator, device=rows.device)
        view = sample_view(ops.take_rows(rows, order), config)
        views.append(_add_jitter(view, recipe, generator))
        view_poses.append(pose @ np.linalg.inv(to_view))
    return ViewPair(views[0], views[1], np.linalg.inv(view_poses[1]) @ view_poses[0])


def _transform_attributes(rows: Tensor, transform: Floats, config: DetectorConfig) -> Tensor:
    rows = rows.clone()
    rows[:, :3] = transform_points(transform, rows[:, :3])
    if config.attributes == "normals":
        rotation = transform[:3, :3].T / np.linalg.norm(transform[:3, 0])
        rows[:, 3:6] = rows[:, 3:6] @ rows.new_tensor(rotation)
    return rows


def _add_jitter(view: View, recipe: PairRecipe, generator: torch.Generator) -> View:
    def add_noise(values: Tensor, sigma: float, max_sigmas: int) -> Tensor:
        noise = torch.randn(values.shape, generator=generator, device=values.device)
        return values + sigma * noise.clamp(-max_sigmas, max_sigmas)

    points = add_noise(view.points, recipe.jitter, 3)
    attributes = add_noise(view.attributes, recipe.attribute_jitter, 5)
    return View(points, attributes, add_noise(view.nodes, recipe.jitter, 3))
