"""Simulated scans of chosen objects on open ground."""

import numpy as np

from usip_core.geometry import make_yaw_pose
from usip_core.simulation.cars import find_window_faces, measure_body_size, procedural_car
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.world import Label, Part, World


def simulate_staged_scan(vehicle_poses, extra_parts=(), slope=0.0, sensor="hdl64", mesh=None):
    """Return a scan with one car model at each (x, y, yaw), and that model's (3,) size."""
    rng = np.random.default_rng(1)
    mesh = mesh or procedural_car(rng)
    parts = [Part(block(160, 160, 1).placed((0, 0, -1)), Label.GROUND), *extra_parts]
    for instance, (x, y, yaw) in enumerate(vehicle_poses, 1):
        glass = 0.8 * find_window_faces(mesh)
        parts.append(Part(mesh.placed((x, y, 0), yaw), Label.VEHICLE, glass, instance=instance))
    for part in parts:
        part.mesh.vertices[:, 2] += slope * part.mesh.vertices[:, 0]
    scan = Scanner(World(parts)).scan(SENSORS[sensor], make_yaw_pose(0, (0, 0, 1.73)), rng)
    return scan, measure_body_size(mesh)
