"""The operations of the grid-sampled keypoint models, against direct implementations."""

import importlib

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import cuda_ext
from usip_core import ops
from usip_core.ops.dispatch import emulate_gpu

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["cpu", "plain", "triton_kernels"])
def device(request):
    """Selects an implementation. Without a GPU, the last two are emulated."""
    if request.param == "cpu":
        yield "cpu"
        return
    if request.param == "triton_kernels":
        request.getfixturevalue("triton_kernels")
    backend = importlib.import_module(f"cuda_ext.{request.param}")
    with emulate_gpu(), cuda_ext.select_backend(backend), np.errstate(all="ignore"):
        yield "cuda" if torch.cuda.is_available() else "cpu"


def test_patches_hold_nearest_points_within_radius(device):
    rng, radius, count = np.random.default_rng(0), 0.8, 12
    points = rng.normal(0, 1.5, (2, 900, 4)).astype(np.float32)
    points[:, ::50] = np.nan
    centers = rng.normal(0, 2.5, (2, 40, 3)).astype(np.float32)
    tensors = (torch.tensor(array, device=device) for array in (centers, points))
    patches = ops.gather_patches(*tensors, radius, count).cpu().numpy()
    sizes = patches[:, 4].sum(axis=1)
    assert (patches.shape, sizes.min(), sizes.max()) == ((80, 5, count), 0, count)
    for index, patch in enumerate(patches):
        cloud, center = points[index // 40], centers[index // 40, index % 40]
        distances = cdist(center[None], cloud[:, :3])[0]
        rows = np.argsort(distances)[:count]
        expected = cloud[rows[distances[rows] < radius]]
        actual = patch.T[patch[4] == 1, :4] * (radius, radius, radius, 1) + (*center, 0)
        np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=1e-5)
        assert not patch.T[patch[4] == 0].any()


def test_voxel_groups_keep_voxels_nearest_to_origin(device):
    points = torch.tensor([[9.2, 0, 0], [0.2, 0, 0], [-2.5, 0, 0], [0.6, 0, 0], [9.4, 0, 0]])
    means, indices = ops.group_by_voxel(points.to(device), 1.0, 2)
    assert (len(means), (indices < 0).tolist()) == (2, [True, False, False, False, True])
    assert means[indices[1:4], 0].tolist() == pytest.approx([0.4, -2.5, 0.4])


def test_edge_kernels_match_differentiable_implementation(device):
    torch.manual_seed(0)
    shapes = (21, 3), (21, 3, 6), (21, 64), (21, 5, 6), (21, 5, 2)
    nodes, vectors, ends, geometry, logits = (3 * torch.randn(s, device=device) for s in shapes)
    neighbors = torch.randint(21, (21, 2, 5), device=device)[:, 1]

    def run_layer():
        directions, invariants, sums = ops.describe_edges(nodes, vectors, ends, neighbors)
        pooled, messages = ops.pool_edges(sums, directions, 6)
        updated = ops.update_vectors(vectors, messages, vectors.flip(0))
        corners = ops.solve_corners(geometry / 6, logits.softmax(dim=1))
        return directions, invariants, sums, pooled, messages, *updated, *corners

    actual = run_layer()
    ends.requires_grad_()
    logits.requires_grad_()
    expected = run_layer()
    assert all(expected[index].requires_grad for index in (2, 4, 6, 7))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_member_features_match_torch_form(device):
    torch.manual_seed(0)
    inputs = torch.randn(40, 9), torch.randn(21, 3), torch.randint(40, (21, 5))
    actual = ops.describe_members(*(tensor.to(device) for tensor in inputs))
    expected = cuda_ext.TORCH_FUNCTIONS["member_features"](*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)
