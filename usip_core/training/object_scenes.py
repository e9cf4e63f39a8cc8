"""Scenes for training the object networks, with the box that each voxel belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation
from torch import Tensor

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.geometry import make_yaw_pose, rotate_z, transform_boxes, transform_points
from usip_core.labels import LABELS
from usip_core.objects.config import VehicleConfig
from usip_core.objects.non_ground import remove_ground
from usip_core.ops.boxes import NO_BOX
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.simulation.actor_placement import ActorPlacer
from usip_core.simulation.actors import NO_LABEL, Actor, Cutout
from usip_core.simulation.meshes import Mesh
from usip_core.simulation.pasting import CompositeScan, compute_cell_indices
from usip_core.simulation.reflections import add_ground_reflections
from usip_core.simulation.rescan import render_distant_view, render_view
from usip_core.simulation.surfaces import sample_outer_surface
from usip_core.training.config import OBJECT_THRESHOLDS as THRESHOLDS
from usip_core.training.object_sources import AnnotatedObject, SourceScan

UNKNOWN = -2  # the box index of voxels that the losses ignore
PADDING_HEIGHT = -99.0  # m
_VOXEL_CAPACITY = 16_384  # per scene
_BOX_CAPACITY = 96
_SURFACE_CAPACITY = 6
_SENTINEL = AnnotatedObject(np.array([0, 0, -99, 1, 1, 1, 0.0]), LABELS[0])
# Sizes of the pasted cars relative to their meshes.
_REAL_CAR_SCALE = 0.89  # in a real scan with no car; European cars are small
_SIMULATED_CAR_SCALES = (0.84, 1.04)
_MESH_CAR_LENGTH = 4.45  # m, the mean
_NEAR_PROBABILITIES = (0.05, 0.4)  # per actor, for a sensor on a car and on a small robot
_NEAR_ACTOR_RATE = 4.0  # additional people and distractors near a small robot, per scene
_GRADE_PROBABILITY = 0.08  # that a scene is sheared to a steep grade
_MAX_GRADE = 0.25
_CUTOUT_PROBABILITIES = (0.15, 0.6)  # per actor, in a simulated and in a real scan
_GARAGE_PROBABILITY = 0.2  # that an indoor scene has vehicles
_DISTANT_VIEW_PROBABILITY = 0.35  # per dense real scene, since few real labels are distant
_LOW_VIEW_PROBABILITY = 0.2  # per rendered view of a real street


class TrainingScene(NamedTuple):
    """One scene, padded to fixed shapes. In a batch, every field has a leading scene axis."""

    voxels: Tensor  # (V, 4); padding has a height of PADDING_HEIGHT
    range_image: Tensor  # float16
    box_indices: Tensor  # (2, V) a box, NO_BOX or UNKNOWN, for vehicles and for people
    boxes: Tensor  # (B, 7)
    labels: Tensor  # (B,) indices into the config's labels
    is_exact: Tensor  # (B,) whether the box is accurate enough to be a regression target
    is_real: Tensor  # (B,) whether the object was recorded in this scan
    slopes: Tensor  # (B, 2) ground gradient along each box's x and y
    has_mesh: Tensor  # (B,) whether the slopes are known
    surface_indices: Tensor  # (B,) into `surfaces`, or -1
    surfaces: Tensor  # (S, M, 3) float16 points of a mesh's left half, in the unit box


@dataclass
class SceneGenerator:
    """Pastes actors into a source scan, and augments the viewpoint and the sensor."""

    meshes: Mapping[str, Sequence[Actor]]
    cutouts: Mapping[str, Sequence[Cutout]]
    config: VehicleConfig

    def __post_init__(self) -> None:
        # The cache references each mesh, so that no later mesh reuses its id.
        self._surfaces: dict[int, tuple[Mesh, Tensor]] = {}

    def __call__(self, source: SourceScan, rng: Generator) -> TrainingScene:
        points, objects = self.paste_actors(source, rng)
        boxes = np.array([item.box for item in objects])
        if rng.random() < 0.1:
            points = add_ground_reflections(points, boxes, rng.uniform(0.1, 0.3), rng)
        points, to_view = _augment_view(points, source, rng)
        scale = np.cbrt(np.linalg.det(to_view))
        boxes = as_float32(transform_boxes(to_view, boxes) * [1, 1, 1, scale, scale, scale, 1])
        cloud = make_level_cloud(torch.from_numpy(as_float32(points)), 1.0, self.config.input_range)
        slopes = np.array([item.slopes for item in objects], "f4")
        non_ground = remove_ground(cloud, self.config)
        voxels = _limit_voxel_count(non_ground.voxels.numpy(), rng)
        cells = compute_cell_indices(transform_points(np.linalg.inv(to_view), voxels[:, :3]))
        is_unlabeled = [np.isin(cells, unlabeled) for unlabeled in source.unlabeled_cells]
        labels = np.array([self.config.labels.index(item.label) for item in objects])
        is_person = ~np.isin([item.label for item in objects], self.config.class_groups[0].labels)
        box_indices = self._assign_voxels(voxels, boxes, is_person, is_unlabeled)
        if rng.random() < _GRADE_PROBABILITY:
            gradient = as_float32(
                rotate_z(np.array([rng.uniform(0, _MAX_GRADE), 0, 0]), np.array(rng.uniform(0, 7)))
            )
            for rows in (voxels, boxes, cloud.xyz.numpy()):
                rows[:, 2] += rows[:, :2] @ gradient[:2]
            slopes += rotate_z(np.tile(gradient, (len(boxes), 1)), -boxes[:, 6])[:, :2]
            non_ground = non_ground._replace(range_image=ops.render_range_image(cloud.xyz))
        rows, box_indices = _select_visible_boxes(box_indices)
        meshes = [objects[row].model for row in rows]
        surface_indices, surfaces = self._sample_surfaces(meshes, rng)
        return TrainingScene(
            _pad_rows(voxels, _VOXEL_CAPACITY, (1, 1, PADDING_HEIGHT, PADDING_HEIGHT)),
            non_ground.range_image.half(),
            _pad_rows(box_indices.T, _VOXEL_CAPACITY, NO_BOX).T.contiguous(),
            _pad_rows(boxes[rows], _BOX_CAPACITY, _SENTINEL.box),
            _pad_rows(labels[rows], _BOX_CAPACITY, 0),
            _pad_rows(np.array([item.is_exact for item in objects])[rows], _BOX_CAPACITY, 0),
            _pad_rows(rows < len(source.annotations) * source.is_real, _BOX_CAPACITY, 0),
            _pad_rows(slopes[rows], _BOX_CAPACITY, 0),
            _pad_rows(np.array([mesh is not None for mesh in meshes], bool), _BOX_CAPACITY, 0),
            surface_indices,
            surfaces,
        )

    def paste_actors(
        self, source: SourceScan, rng: Generator
    ) -> tuple[Floats, list[AnnotatedObject]]:
        """Return the (N, 3) points of `source` with random actors, and all of its objects."""
        scan = CompositeScan(source.background, rng, rng.uniform(0.008, 0.03))
        for annotation in source.annotations:
            scan.reserve_footprint(annotation.box)
        car_scale = _REAL_CAR_SCALE if source.is_real else rng.uniform(*_SIMULATED_CAR_SCALES)
        lengths = [item.box[3] for item in source.annotations if item.label == "car"]
        if source.is_real and lengths:
            # The pasted cars follow the region and the box convention of the real ones.
            car_scale = (sum(lengths) / _MESH_CAR_LENGTH + 2 * car_scale) / (len(lengths) + 2)
        group_rate = rng.uniform(0, 12) if source.is_indoors else 4 + 8 * source.half_angle
        settings = source.half_angle, car_scale, _CUTOUT_PROBABILITIES[source.is_real]
        if source.is_robot:
            # A low sensor sees only the legs of a person who is close, which is rare otherwise.
            placer = ActorPlacer(scan, self.meshes, self.cutouts, *settings, near_probability=1)
            for label in rng.choice(["pedestrian", NO_LABEL], rng.poisson(_NEAR_ACTOR_RATE)):
                placer.add_group(label)
        near_probability = _NEAR_PROBABILITIES[source.is_robot]
        ActorPlacer(scan, self.meshes, self.cutouts, *settings, near_probability).add_groups(
            rng.poisson(group_rate), not source.is_indoors or rng.random() < _GARAGE_PROBABILITY
        )
        pasted = [
            AnnotatedObject(box, actor.label, True, slopes, actor.model)
            for actor, box, slopes in scan.pasted_actors
            if actor.label
        ]
        return scan.compute_points(), [*source.annotations, *pasted, _SENTINEL]

    def _assign_voxels(
        self, voxels: Floats, boxes: Floats, is_person: Mask, is_unlabeled: list[Mask]
    ) -> Indices:
        """Return the (2, V) box indices of `TrainingScene`."""
        box_indices = np.empty((2, len(voxels)), np.int16)
        for group, object_class in enumerate((self.config.vehicle, self.config.person)):
            members = np.where((is_person == group)[:, None], boxes, np.nan)
            margin = THRESHOLDS.label_margins[group]
            indices, counts = ops.assign_points_to_boxes(voxels, members, margin)
            indices[(indices >= 0) & (counts[indices] < object_class.fewest_voxels)] = UNKNOWN
            indices[(indices == NO_BOX) & is_unlabeled[group]] = UNKNOWN
            box_indices[group] = indices
        vehicles, people = box_indices
        vehicles[people >= 0] = NO_BOX
        people[(vehicles >= 0) & (people == UNKNOWN)] = NO_BOX
        return box_indices

    def _sample_surfaces(self, meshes: list[Mesh | None], rng: Generator) -> tuple[Tensor, Tensor]:
        """Return the `surface_indices` and `surfaces` of a random subset of `meshes`."""
        count, indices = self.config.generated[0], torch.full((_BOX_CAPACITY,), -1)
        surfaces = torch.zeros(_SURFACE_CAPACITY, count, 3, dtype=torch.float16)
        shuffled = [(row, mesh) for row in rng.permutation(len(meshes)) if (mesh := meshes[row])]
        for index, (row, mesh) in enumerate(shuffled[:_SURFACE_CAPACITY]):
            if id(mesh) not in self._surfaces:
                points = sample_outer_surface(mesh, count, left_only=True)
                self._surfaces[id(mesh)] = mesh, torch.from_numpy(points)
            indices[row], surfaces[index] = index, self._surfaces[id(mesh)][1]
        return indices, surfaces


def _limit_voxel_count(voxels: Floats, rng: Generator) -> Floats:
    """Return the voxels of a random sector that has at most _VOXEL_CAPACITY, in their order."""
    if len(voxels) <= _VOXEL_CAPACITY:
        return voxels
    azimuths = (np.arctan2(voxels[:, 1], voxels[:, 0]) + rng.uniform(0, 2 * np.pi)) % (2 * np.pi)
    return voxels[azimuths < np.partition(azimuths, _VOXEL_CAPACITY)[_VOXEL_CAPACITY]]


def _select_visible_boxes(box_indices: Indices) -> tuple[Indices, Indices]:
    """Return up to _BOX_CAPACITY of the boxes in `box_indices`, and int8 indices into these."""
    is_object = box_indices >= 0
    rows, inverse = np.unique(box_indices[is_object], return_inverse=True)
    compact_indices = box_indices.astype(np.int8)
    compact_indices[is_object] = np.where(inverse < _BOX_CAPACITY, inverse, UNKNOWN)
    return rows[:_BOX_CAPACITY], compact_indices


def _pad_rows(rows: np.ndarray, count: int, value: ArrayLike) -> Tensor:
    padded = np.empty((count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, value
    return torch.from_numpy(padded)


def _augment_view(points: Floats, source: SourceScan, rng: Generator) -> tuple[Floats, Floats]:
    """Return the points in a new sensor frame, and the (4, 4) similarity transform into it."""
    is_surround, position = source.half_angle == np.pi, np.zeros(3)
    is_dense = (
        source.is_real and source.background.resolution[1] < THRESHOLDS.max_dense_beam_spacing
    )
    if is_dense and not source.is_indoors and rng.random() < _DISTANT_VIEW_PROBABILITY:
        heading = rng.uniform(-np.pi, np.pi) if is_surround else rng.normal(0, 0.1)
        position = -rng.uniform(8, 30) * np.array([np.cos(heading), np.sin(heading), 0])
        points = render_distant_view(as_float32(points), position, rng)
    elif is_dense and rng.random() < 0.35:
        position = rng.normal(0, (1.5, 0.4, 0.12)) * (0.2 if source.is_indoors else 1)
        if not source.is_indoors and rng.random() < _LOW_VIEW_PROBABILITY:
            position[2] = -rng.uniform(0.6, 1.3)
        view, _ = render_view(torch.from_numpy(points), position, rng)
        points = view.numpy() + as_float32(position)
    if not is_surround and rng.random() < 0.3:
        points = _drop_random_sectors(points, rng)
    elif is_surround and not position.any() and rng.random() < 0.1:
        points = _crop_to_sector(points, rng)
    to_view = _sample_mounting_error(source, rng) @ make_yaw_pose(0, -position)
    return transform_points(to_view, points), to_view


def _sample_mounting_error(source: SourceScan, rng: Generator) -> Floats:
    """Rays rarely start at the origin: sensors move in a sweep, or clouds use the base frame."""
    offset = rng.normal(0, (0.2, 0.05, 0.08)) * (0.3 if source.is_real else 1)
    offset += (rng.uniform(0, 1.5), 0, rng.uniform(1.2, 1.7)) if rng.random() < 0.04 else 0
    tilt = rng.normal(0, 0.02 if source.is_indoors else 0.006, 3) * (1, 1, 0)
    error = make_yaw_pose(0, offset)
    error[:3, :3] = Rotation.from_rotvec(tilt).as_matrix() * rng.normal(1, 0.025 * source.is_real)
    return error


def _crop_to_sector(points: Floats, rng: Generator) -> Floats:
    forward = rotate_z(points, rng.normal(0, 0.5, 1))[:, 0]
    return points[forward > rng.uniform(0.3, 0.85) * np.hypot(points[:, 0], points[:, 1])]


def _drop_random_sectors(points: Floats, rng: Generator) -> Floats:
    """Simulate occlusion, which also cuts long hedges and walls into car-sized segments."""
    tangents = np.sort(rng.uniform(-1.2, 1.2, 24))
    sectors = np.searchsorted(tangents, points[:, 1] / np.abs(points[:, 0]))
    return points[(rng.random(25) > 0.25)[sectors]]
