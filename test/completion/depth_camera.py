"""A pinhole depth camera for meshes, independent of the renderer that training uses."""

import numpy as np

from usip_core.simulation import meshes


def make_mug(radius=0.045, height=0.12):
    body = meshes.revolve_profile([0, radius, radius], [0, 0, height], 32)
    return meshes.merge([body, meshes.block(0.04, 0.012, 0.07).placed((radius + 0.015, 0, 0.025))])


def make_table_scene():
    """Return a table top with a floor below it, and the objects that stand on it."""
    objects = [
        meshes.block(0.2, 0.12, 0.16).placed((0.05, 0.2, 0), 0.6),
        meshes.make_cylinder(0.05, 0.22, 32).placed((0.1, -0.22, 0)),
        make_mug().placed((-0.15, -0.02, 0), 1.5),
    ]
    top = meshes.block(0.9, 1.2, 0.02).placed((0, 0, -0.02))
    return meshes.merge([top, meshes.block(3, 3, 0.01).placed((1, 0, -0.75))]), objects


def compute_optical_pose(camera, target):
    """Return the 4x4 optical_from_world: x right, y down and z forward."""
    forward = np.subtract(target, camera) / np.linalg.norm(np.subtract(target, camera))
    right = np.cross(forward, (0, 0, 1)) / np.hypot(*forward[:2])
    rotation = np.array([right, np.cross(forward, right), forward])
    return np.r_[np.c_[rotation, -rotation @ camera], [(0, 0, 0, 1)]]


def render_view(mesh, pose, focal_length=260.0, noise=0.001):
    """Return the (N, 3) points of a 320x240 depth image, in the optical frame `pose`."""
    from embreex.mesh_construction import TriangleMesh
    from embreex.rtcore_scene import EmbreeScene

    scene = EmbreeScene()
    vertices = mesh.vertices @ pose[:3, :3].T + pose[:3, 3]
    TriangleMesh(scene, vertices.astype("f4"), mesh.faces.astype("i4"))
    pixels = np.mgrid[-160:160, -120:120].reshape(2, -1).T + 0.5
    rays = np.c_[pixels / focal_length, np.ones(len(pixels))]
    rays = (rays / np.linalg.norm(rays, axis=1, keepdims=True)).astype("f4")
    ranges = scene.run(np.zeros_like(rays), rays, query="DISTANCE")
    ranges = ranges + np.random.default_rng(0).normal(0, noise, len(ranges))
    return (rays * ranges[:, None])[ranges < 100].astype("f4")
