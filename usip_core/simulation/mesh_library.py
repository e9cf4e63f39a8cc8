"""The user's meshes for simulated streets, split into training and held-out sets."""

from pathlib import Path

import numpy as np

from usip_core.datasets.shapes import read_packed
from usip_core.simulation.cars import fit_car_mesh
from usip_core.simulation.meshes import Mesh, read_mesh_library

MeshLibrary = dict[str, list[Mesh]]
_HOLDOUT_STRIDE = 8


def split_mesh_library(
    mesh_directory: Path | None, shapenet_cars: Path | None = None
) -> tuple[MeshLibrary, MeshLibrary]:
    """Return (training, held out) meshes by class. Hulls of `shapenet_cars` join the former."""
    training, held_out = {}, {}
    for name, meshes in (read_mesh_library(mesh_directory) if mesh_directory else {}).items():
        held_out[name] = meshes[_HOLDOUT_STRIDE - 1 :: _HOLDOUT_STRIDE]
        training[name] = [mesh for index, mesh in enumerate(meshes, 1) if index % _HOLDOUT_STRIDE]
    if shapenet_cars:
        rng = np.random.default_rng(0)
        hulls = [mesh for cloud in read_packed(shapenet_cars) if (mesh := fit_car_mesh(cloud, rng))]
        # Library meshes have more detail, so they are repeated until they are drawn twice as often.
        detailed = training.get("car", [])
        training["car"] = detailed * (1 + 2 * len(hulls) // max(len(detailed), 1)) + hulls
    return training, held_out
