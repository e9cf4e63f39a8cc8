"""Objects to paste into a scan: meshes, and cutouts of real scans. Actors face +x at the origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

from usip_core.arrays import Floats, choose_random_item
from usip_core.simulation import cars, figures, heavy_vehicles
from usip_core.simulation.config import THRESHOLDS
from usip_core.simulation.distractors import make_distractor
from usip_core.simulation.mesh_library import MeshLibrary
from usip_core.simulation.meshes import Mesh, merge
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.world import Label, Part, World

NO_LABEL = ""
MIN_PERSON_BOX_SIDE = 0.55  # m, the smallest length and width of a person's label
_ACTOR_SPACING = 60.0  # m between actors in their shared ray-casting scene


class _ActorModel(NamedTuple):
    label: str
    size: Floats  # (3,) of the labeled box
    parts: list[Part]
    mesh: Mesh | None = None  # the surface to learn; only vehicles have one


class MeshActor:
    """A model that `scanner` holds at `offset`. `extent` is the box size that covers all parts."""

    def __init__(self, model: _ActorModel, scanner: Scanner, offset: Floats) -> None:
        self.label, self.size, parts, self.model = model
        self._scanner, self._offset = scanner, offset
        vertices = np.concatenate([part.mesh.vertices for part in parts])
        self.extent = np.abs(vertices).max(axis=0) * (2, 2, 1)

    def cast_rays(self, origin: Floats, directions: Floats, rng: Generator) -> Floats:
        """Return (N,) ranges in multiples of (N, 3) `directions`: inf on a miss, NaN on dropout."""
        radius, norms = np.linalg.norm(self.extent / (2, 2, 1)), np.linalg.norm(directions, axis=1)
        skipped = np.float32(max(np.linalg.norm(origin) - radius, 0)) / norms
        starts = self._offset + origin + directions * skipped[:, None]
        return skipped + self._scanner.ranges(starts, directions, 2 * radius / norms, rng)


@dataclass(frozen=True)
class Cutout:
    """A real object's points. They cover one side, so it must be viewed from near `sensor`."""

    label: str
    size: Floats  # (3,)
    points: Floats  # (N, 3)
    sensor: Floats  # (3,) position of the sensor that recorded `points`
    resolution: Floats  # (2,) rad between that sensor's columns and between its beams
    model = None

    @property
    def extent(self) -> Floats:
        """The (3,) size of a box that covers all points."""
        return self.size + 0.2

    def cast_rays(self, origin: Floats, directions: Floats, rng: Generator) -> Floats:
        """Return (N,) ranges of the point nearest each ray in the image plane; inf on a miss."""
        forward = -origin[:2] / np.hypot(*origin[:2])
        spacing = np.hypot(*self.sensor[:2]) * self.resolution / np.hypot(*origin[:2])

        def project_rays(rays: Floats) -> tuple[Floats, Floats]:
            depths = rays[:, :2] @ forward
            lateral = rays[:, 1] * forward[0] - rays[:, 0] * forward[1]
            return np.c_[lateral, rays[:, 2]] / depths[:, None] / spacing, depths

        point_pixels, point_depths = project_rays(self.points - origin)
        ray_pixels, ray_depths = project_rays(directions)
        tree = cKDTree(point_pixels, balanced_tree=False)
        _, nearest = tree.query(ray_pixels, distance_upper_bound=THRESHOLDS.max_cutout_offset)
        return np.r_[point_depths, np.inf][nearest] / ray_depths


type Actor = MeshActor | Cutout


def _translate_to_origin(parts: list[Part], body: Mesh) -> list[Part]:
    center = (body.vertices.min(axis=0) + body.vertices.max(axis=0)) / 2 * (1, 1, 0)
    return [part.replace_mesh(part.mesh.placed(-center)) for part in parts]


def _make_vehicle(label: str, mesh: Mesh, rng: Generator) -> _ActorModel:
    part = Part(mesh, Label.VEHICLE, cars.find_window_faces(mesh, label) * rng.uniform(0.4, 0.97))
    return _ActorModel(label, cars.measure_body_size(mesh), [part], mesh)


def _make_person(label: str, body: Mesh, props: Sequence[Mesh] = ()) -> _ActorModel:
    parts = [Part(body, Label.PERSON, depth=0.01), *(Part(prop, Label.OTHER) for prop in props)]
    size = body.size.clip(MIN_PERSON_BOX_SIDE)
    return _ActorModel(label, size, _translate_to_origin(parts, body))


def _make_pedestrian(library: MeshLibrary, rng: Generator) -> _ActorModel:
    props: list[Mesh] = []
    variant = rng.random()
    if variant < 0.07:
        body, *props = figures.make_seated_person(rng)
    elif variant < 0.13:
        body, props = figures.walker(rng), [figures.make_stroller(rng).placed((0.9, 0, 0))]
    elif variant < 0.3 and "person" in library:
        body = choose_random_item(rng, library["person"]).scaled(rng.normal(1, 0.05))
    elif variant > 0.95:
        body = figures.walker(rng)
        props = [figures.make_umbrella(rng).placed((*rng.normal(0, 0.1, 2), body.size[2]))]
    else:
        body = figures.walker(rng)
    return _make_person("pedestrian", body, props)


def _make_cyclist(library: MeshLibrary, rng: Generator) -> _ActorModel:
    has_pedals = rng.random() < 0.55
    meshes = library.get("bicycle" if has_pedals else "motorcycle")
    if meshes is not None and rng.random() < 0.3:
        cycle = choose_random_item(rng, meshes)
    else:
        cycle = figures.make_bicycle(rng) if has_pedals else figures.make_scooter(rng)
    return _make_person("cyclist", merge([cycle, figures.make_rider(rng, has_pedals)]))


def _make_distractor_model(rng: Generator) -> _ActorModel:
    parts = make_distractor(rng)
    body = parts[0].mesh
    return _ActorModel(NO_LABEL, body.size.clip(0.1), _translate_to_origin(parts, body))


def _make_models(library: MeshLibrary, count: int, rng: Generator) -> dict[str, list[_ActorModel]]:
    vehicles = {
        "car": [cars.procedural_car(rng) for _ in range(count // 2)]
        + [heavy_vehicles.make_pickup(rng) for _ in range(count // 12 + 1)]
        + library.get("van", []),
        "truck": [heavy_vehicles.make_truck(rng) for _ in range(count // 5 + 1)],
        "bus": [heavy_vehicles.make_bus(rng) for _ in range(count // 12 + 1)],
    }
    models = {}
    for label, meshes in vehicles.items():
        # Library meshes have more detail, so they are repeated until they are the majority.
        detailed = library.get(label, [])
        repeat_count = 1 + len(meshes) // max(len(detailed), 1)
        unique = {id(mesh): _make_vehicle(label, mesh, rng) for mesh in meshes + detailed}
        models[label] = [unique[id(mesh)] for mesh in meshes + detailed * repeat_count]
    return models | {
        "pedestrian": [_make_pedestrian(library, rng) for _ in range(2 * count)],
        "cyclist": [_make_cyclist(library, rng) for _ in range(count)],
        NO_LABEL: [_make_distractor_model(rng) for _ in range(4 * count)],
    }


def make_mesh_actors(
    library: MeshLibrary, count: int, rng: Generator
) -> dict[str, list[MeshActor]]:
    """Return actors by label: `library`'s meshes, and procedural ones in proportion to `count`."""
    models = _make_models(library, count, rng)
    # Thousands of actors share one ray-casting scene, in which they lie on a 3D grid.
    unique = {id(model): model for group in models.values() for model in group}
    grid = _ACTOR_SPACING * np.indices((int(len(unique) ** (1 / 3)) + 1,) * 3).reshape(3, -1).T
    offsets, world = dict(zip(unique, grid, strict=False)), World()
    for key, model in unique.items():
        world.parts += [part.replace_mesh(part.mesh.placed(offsets[key])) for part in model.parts]
    scanner = Scanner(world)
    actors = {key: MeshActor(model, scanner, offsets[key]) for key, model in unique.items()}
    return {label: [actors[id(model)] for model in group] for label, group in models.items()}
