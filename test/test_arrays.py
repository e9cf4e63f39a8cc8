"""Conversion and validation of clouds in other libraries' container types."""

import numpy as np
import open3d
import pytest
import torch
from table_shape import make_partial_table

from usip_core import InputError, Localizer, ShapeCompleter, build_map, register
from usip_core.arrays import as_cloud

POINTS = np.random.default_rng(0).integers(1, 99, (120, 3)).astype(np.float32)
CONVERTERS = {
    "Open3D": lambda p: open3d.geometry.PointCloud(open3d.utility.Vector3dVector(p.astype(float))),
    "Open3D, tensor API": open3d.t.geometry.PointCloud,
    "Open3D tensor": open3d.core.Tensor,
    "gradients": lambda p: torch.tensor(p, requires_grad=True),
    "bfloat16": lambda p: torch.tensor(p).bfloat16(),
    "structured": lambda p: np.rec.fromarrays([p[:, 0], *p.T[::-1]], names="t,Z,Y,X"),
    "organized": lambda p: np.c_[p, p].reshape(10, -1, 6),
    "both": lambda p: np.rec.fromarrays(p.T, names="x,y,z").reshape(10, -1),
    "a batch of one": lambda p: torch.tensor(p)[None],
}


@pytest.mark.parametrize("container", CONVERTERS)
def test_every_container_type_gives_same_points(container):
    assert np.array_equal(as_cloud(CONVERTERS[container](POINTS)), POINTS)


def test_empty_open3d_clouds_are_empty():
    for cloud in (open3d.geometry.PointCloud(), open3d.t.geometry.PointCloud()):
        assert as_cloud(cloud).shape == (0, 3)


@pytest.mark.parametrize("shape", [(3, 120), (4, 90), (6, 60), (1, 3, 120), (3, 10, 12)])
def test_transposed_coordinates_are_rejected(shape):
    with pytest.raises(InputError, match="transpose"):
        as_cloud(POINTS.reshape(shape))


def test_generated_points_become_nan_and_preserve_indices():
    flags = np.arange(len(POINTS)) % 2
    tensor_cloud = open3d.t.geometry.PointCloud(POINTS)
    tensor_cloud.point["generated"] = flags[:, None]
    for cloud in (np.rec.fromarrays([*POINTS.T, flags], names="x,y,z,generated"), tensor_cloud):
        assert np.array_equal(as_cloud(cloud)[::2], POINTS[::2])
        assert np.isnan(as_cloud(cloud)[1::2]).all()


def test_every_entry_point_accepts_foreign_containers(drive, detector, completer):
    points = drive[0].points[::3][:30_000]
    cloud = CONVERTERS["both"](points)
    assert np.array_equal(detector(cloud).xyz, detector(points).xyz)
    assert np.array_equal(completer(cloud)[0].indices, completer(points)[0].indices)
    assert register(cloud, CONVERTERS["gradients"](points), refine=False).success
    assert Localizer(build_map([(CONVERTERS["Open3D"](points), np.eye(4))]))(cloud).success
    part = make_partial_table()[0]
    expected = ShapeCompleter()(part)
    assert len(expected) == 512
    assert np.array_equal(ShapeCompleter()(CONVERTERS["gradients"](part)), expected)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros(3), r"\(N, 3\)"),
        (np.zeros((5, 2)), r"\(N, 3\)"),
        (np.array([["a", "b", "c"]]), r"\(N, 3\)"),
        ([[1, 2, 3], [4, 5]], "mixed length"),
        (np.broadcast_to(np.ones(3), (20_000_001, 3)), "limit is 20,000,000"),
    ],
)
def test_invalid_clouds_are_rejected(points, message):
    with pytest.raises(InputError, match=message):
        as_cloud(points)
