"""The geometry, materials and labels of a simulated scene."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

from usip_core.arrays import Floats
from usip_core.simulation.meshes import Mesh


class Label(IntEnum):
    """SemanticKITTI's class ids."""

    VEHICLE = 10
    CYCLE = 11
    PERSON = 30
    GROUND = 40
    BUILDING = 50
    FENCE = 51
    VEGETATION = 70
    TRUNK = 71
    POLE = 80
    OTHER = 99


@dataclass(frozen=True)
class Part:
    """A mesh with its label and material."""

    mesh: Mesh
    label: Label
    transparency: float | Floats = 0.0  # fraction of rays that pass through; scalar or per face
    darkness: float = 0.0  # fraction of hits that give no return
    depth: float = 0.0  # m, mean penetration of a ray before it returns, as in foliage
    instance: int = 0

    def replace_mesh(self, mesh: Mesh) -> Self:
        """Return a part with the same label and material and with `mesh`."""
        return replace(self, mesh=mesh)


@dataclass(frozen=True)
class WorldVehicle:
    box: Floats  # (7,) world frame
    model: Mesh  # before scaling and placement
    slopes: Floats  # (2,) ground gradient along the vehicle's x and y
    label: str = "car"


@dataclass
class World:
    parts: list[Part] = field(default_factory=list)
    vehicles: list[WorldVehicle] = field(default_factory=list)  # [i] has the instance id i + 1
