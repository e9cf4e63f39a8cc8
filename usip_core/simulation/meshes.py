"""Triangle meshes and primitives. A primitive stands on z = 0 and is centered in x and y."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import Floats, Indices
from usip_core.errors import InputError
from usip_core.geometry import make_yaw_pose, transform_points


@dataclass(frozen=True)
class Mesh:
    vertices: Floats  # (V, 3)
    faces: Indices  # (F, 3)

    @property
    def size(self) -> Floats:
        """The (3,) side lengths of the axis-aligned bounding box."""
        return np.ptp(self.vertices, axis=0)

    def placed(self, position: ArrayLike, yaw: float = 0.0) -> "Mesh":
        """Return a copy that is rotated by `yaw` rad and then translated by (3,) `position`."""
        return Mesh(transform_points(make_yaw_pose(yaw, position), self.vertices), self.faces)

    def scaled(self, factors: ArrayLike) -> "Mesh":
        """Return a copy scaled about the origin by one factor or by (3,). A negative mirrors."""
        return Mesh(self.vertices * np.asarray(factors), self.faces)


def merge(meshes: Iterable[Mesh]) -> Mesh:
    """Return one mesh with the faces of all `meshes`, in order."""
    meshes = list(meshes)
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(faces))


def sheet(grid: Floats) -> Mesh:
    """Return the triangulation of a (rows, columns, 3) grid of vertices."""
    rows, columns = grid.shape[:2]
    corner = (np.arange(rows - 1)[:, None] * columns + np.arange(columns - 1)).reshape(-1, 1)
    triangles = [corner + [0, 1, columns], corner + [1, columns + 1, columns]]
    return Mesh(grid.reshape(-1, 3), np.concatenate(triangles))


def revolve_profile(radii: ArrayLike, heights: ArrayLike, sides: int = 8) -> Mesh:
    """Return the surface of revolution about z of the polyline (`radii`, `heights`)."""
    angles = (np.arange(sides + 1) + 0.5) * 2 * np.pi / sides
    radius, height = np.asarray(radii)[:, None], np.asarray(heights)[:, None]
    xyz = np.broadcast_arrays(radius * np.cos(angles), radius * np.sin(angles), height)
    return sheet(np.stack(xyz, axis=-1))


def make_cylinder(radius: float, height: float, sides: int = 8) -> Mesh:
    """Return a closed cylinder about z."""
    return revolve_profile([0, radius, radius, 0], [0, 0, height, height], sides)


def make_wheel(radius: float, width: float) -> Mesh:
    """Return a closed cylinder about the y axis, from y = 0 to `width`."""
    cylinder = make_cylinder(radius, width, sides=12)
    return Mesh(cylinder.vertices[:, [0, 2, 1]], cylinder.faces)


_UNIT_BLOCK = make_cylinder(0.5**0.5, 1.0, sides=4)


def block(length: float, width: float, height: float) -> Mesh:
    """Return an axis-aligned cuboid."""
    return _UNIT_BLOCK.scaled((length, width, height))


def make_blocks(bases: Floats, sizes: ArrayLike) -> Mesh:
    """Return cuboids with (N, 3) bottom centers `bases` and with (3,) or (N, 3) `sizes`."""
    vertices = bases[:, None] + np.reshape(sizes, (-1, 1, 3)) * _UNIT_BLOCK.vertices
    offsets = np.arange(len(bases))[:, None, None] * len(_UNIT_BLOCK.vertices)
    return Mesh(vertices.reshape(-1, 3), (_UNIT_BLOCK.faces + offsets).reshape(-1, 3))


def make_ellipsoid(rng: np.random.Generator, size: ArrayLike, roughness: float) -> Mesh:
    """Return an ellipsoid with Gaussian vertex noise of `roughness` times its (3,) `size`."""
    latitudes = np.linspace(0, np.pi, 7)
    sphere = revolve_profile(np.sin(latitudes) / 2, (1 - np.cos(latitudes)) / 2, sides=10)
    noise = rng.normal(0, roughness, sphere.vertices.shape)
    return Mesh(sphere.vertices + noise, sphere.faces).scaled(size)


def read_mesh_library(directory: Path) -> dict[str, list[Mesh]]:
    """Return the meshes of all .npz files in `directory`, by class (format: docs/training.md)."""
    library: dict[str, list[Mesh]] = {}
    for path in sorted(directory.glob("*.npz")):
        try:
            with np.load(path) as archive:
                vertices = np.split(archive["vertices_mm"] / 1000, archive["vertex_start"])[1:]
                faces = np.split(archive["faces"].astype(np.int64), archive["face_start"])[1:]
                for index, name in enumerate(archive["classes"]):
                    library.setdefault(str(name), []).append(Mesh(vertices[index], faces[index]))
        except (LookupError, ValueError) as error:
            raise InputError(f"{path} is not a packed mesh file: {error}") from error
    if not library:
        raise InputError(f"{directory} contains no packed meshes (*.npz)")
    return library


def sample_surface(mesh: Mesh, count: int, rng: np.random.Generator) -> Floats:
    """Return (count, 3) points that are uniform on the faces of `mesh`, in random order."""
    first, second, third = mesh.vertices[mesh.faces.T]
    areas = np.linalg.norm(np.cross(second - first, third - first), axis=1)
    faces = rng.choice(len(areas), count, p=areas / areas.sum())
    root, fraction = np.sqrt(rng.random((count, 1))), rng.random((count, 1))
    edge_points = second[faces] + fraction * (third[faces] - second[faces])
    return first[faces] + root * (edge_points - first[faces])
