"""The similarity frames and the camera model of shape completion."""

import math

import numpy as np
import pytest
import torch

from usip_core.completion.frame_estimation import (
    ShapeFrame,
    compute_principal_frame,
    rotate_y,
    sample_from_outermost_point,
)
from usip_core.completion.partial_shapes import compute_visibility_mask, sample_viewpoints


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def sample_frames(count):
    origins = torch.randn(count, 1, 3)
    return ShapeFrame(origins, 0.5 + torch.rand(count, 1, 1), 7 * torch.rand(count, 1, 1))


def test_frames_invert_compose_and_match_their_matrices():
    outer, inner, points = sample_frames(4), sample_frames(4), torch.randn(4, 9, 3)
    rotated = rotate_y(torch.tensor([[[1.0, 2, 0]]]), torch.full((1, 1, 1), math.pi / 2))
    torch.testing.assert_close(rotated, torch.tensor([[[0.0, 2, 1]]]))
    torch.testing.assert_close(outer.to_local(outer.to_input(points)), points)
    composed = outer.compose_with(inner).to_input(points)
    torch.testing.assert_close(composed, outer.to_input(inner.to_input(points)))
    matrix = outer.to_matrix()
    transformed = points @ matrix[:, :3, :3].mT + matrix[:, None, :3, 3]
    torch.testing.assert_close(transformed, outer.to_local(points))


def test_cloud_in_principal_frame_is_invariant_to_pose():
    cloud = (torch.rand(1, 300, 3) ** 2 * torch.tensor([2.0, 1, 1])).expand(8, -1, -1)
    samples = sample_from_outermost_point(sample_frames(8).to_input(cloud), 64)
    local = compute_principal_frame(samples).to_local(samples)
    torch.testing.assert_close(local, local[:1].expand_as(local), atol=1e-4, rtol=0)


def test_duplicate_points_do_not_change_sampling():
    cloud = torch.rand(1, 20, 3)
    expected = sample_from_outermost_point(cloud, 64)
    assert torch.equal(sample_from_outermost_point(cloud.repeat(1, 9, 1), 64), expected)


def test_camera_sees_near_side_of_sphere():
    sphere = torch.from_numpy(sample_viewpoints(2048, np.random.default_rng(0)))
    cameras = torch.tensor([[3.0, 0, 0], [0, 2.4, -3.2]])
    masks = compute_visibility_mask(sphere.expand(2, -1, -1), cameras)
    for camera, is_visible in zip(cameras, masks, strict=True):
        cosines = sphere @ camera / camera.norm()
        assert is_visible[cosines > 0.7].float().mean() > 0.97
        assert is_visible[cosines < 0].float().mean() < 0.03
