"""Ray casting with Embree, and the model of LiDAR returns."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from usip_core.arrays import Floats, Indices
from usip_core.simulation.meshes import Mesh, merge
from usip_core.simulation.sensors import AnySensor
from usip_core.simulation.world import World

_MAX_TRANSPARENT_LAYERS = 4
_RESTART_OFFSET = 0.03  # m behind a transparent face, where its ray continues


@dataclass(frozen=True)
class SimulatedScan:
    points: Floats  # (N, 3), sensor frame
    labels: Indices  # (N,) values of `Label`
    instances: Indices  # (N,) 0, or 1 + an index into `World.vehicles`
    pose: Floats  # (4, 4) world_from_sensor


class RayCaster:
    """Intersects rays with the two-sided faces of one mesh."""

    def __init__(self, mesh: Mesh) -> None:
        from embreex.mesh_construction import TriangleMesh
        from embreex.rtcore_scene import EmbreeScene

        self._scene = EmbreeScene()
        TriangleMesh(self._scene, mesh.vertices.astype(np.float32), mesh.faces.astype(np.int32))

    def cast_rays(self, origins: Floats, directions: Floats) -> tuple[Floats, Indices]:
        """Return (N,) ranges and face indices for (N, 3) rays; a miss gives inf and face 0."""
        rays = (np.array(vectors, np.float32, order="C") for vectors in (origins, directions))
        hits = self._scene.run(*rays, output=True)
        is_hit = hits["primID"] >= 0
        return np.where(is_hit, hits["tfar"], np.float32(np.inf)), hits["primID"] * is_hit


class Scanner:
    """Simulates scans of one world, with transparency, dropout, penetration and range noise."""

    def __init__(self, world: World) -> None:
        self._caster = RayCaster(merge(part.mesh for part in world.parts))
        self._faces = {
            name: np.concatenate(
                [np.broadcast_to(getattr(part, name), len(part.mesh.faces)) for part in world.parts]
            )
            for name in ("label", "instance", "transparency", "darkness", "depth")
        }

    def scan(self, sensor: AnySensor, pose: Floats, rng: Generator) -> SimulatedScan:
        """Return the scan of `sensor` at (4, 4) world_from_sensor `pose`."""
        rays = sensor.directions()
        ranges, faces = self._trace_rays(pose[:3, 3], rays @ pose[:3, :3].T.astype("f4"), rng)
        is_reflected = rng.random(len(faces)) >= self._faces["darkness"][faces]
        returns = np.flatnonzero(is_reflected & (ranges < sensor.max_range))
        ranges, faces = ranges[returns], faces[returns]
        ranges += rng.normal(0, sensor.get_range_sigma(ranges), len(faces))
        ranges += rng.exponential(size=len(faces)) * self._faces["depth"][faces]
        labels, instances = self._faces["label"][faces], self._faces["instance"][faces]
        return SimulatedScan(rays[returns] * ranges[:, None], labels, instances, pose)

    def ranges(self, origins: Floats, directions: Floats, limits: Floats, rng: Generator) -> Floats:
        """Return (N,) ranges up to `limits` with no sensor noise: inf on a miss, NaN on dropout."""
        ranges, faces = self._trace_rays(origins, directions, rng)
        ranges[ranges > limits] = np.inf
        ranges += rng.exponential(size=len(faces)) * self._faces["depth"][faces]
        is_dropped = (rng.random(len(faces)) < self._faces["darkness"][faces]) & (ranges < np.inf)
        return np.where(is_dropped, np.float32(np.nan), ranges)

    def measure_clearance(self, origin: Floats, directions: Floats) -> Floats:
        """Return the (N,) distances from (3,) `origin` to the first surface along `directions`."""
        return self._caster.cast_rays(np.broadcast_to(origin, directions.shape), directions)[0]

    def _trace_rays(
        self, origin: Floats, directions: Floats, rng: Generator
    ) -> tuple[Floats, Indices]:
        origins, rays = np.broadcast_to(origin, directions.shape), np.arange(len(directions))
        ranges, faces = self._caster.cast_rays(origins, directions)
        for _ in range(_MAX_TRANSPARENT_LAYERS):
            is_transmitted = rng.random(len(rays)) < self._faces["transparency"][faces[rays]]
            rays = rays[is_transmitted & np.isfinite(ranges[rays])]
            if not len(rays):
                break
            ranges[rays] += _RESTART_OFFSET
            starts = origins[rays] + directions[rays] * ranges[rays, None]
            extra_ranges, faces[rays] = self._caster.cast_rays(starts, directions[rays])
            ranges[rays] += extra_ranges
        return ranges, faces
