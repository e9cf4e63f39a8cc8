import math

import pytest
import torch

from usip_core.keypoints import losses


def test_chamfer_losses_match_worked_example():
    a, b = torch.tensor([[0.0, 0, 0], [4, 0, 0]]), torch.tensor([[1.0, 0, 0]])
    sigma_a, sigma_b = torch.tensor([1.0, 3.0], requires_grad=True), torch.tensor([1.0])
    result = losses.compute_chamfer_losses(a, sigma_a, b, sigma_b)
    assert result.probabilistic.item() == pytest.approx((1 + math.log(2) + 1.5) / 2 + 1)
    assert result.plain.item() == pytest.approx(2 + 1)
    assert result.weighted.item() == pytest.approx((1 + 1.5) / 2 / 0.75 + 1)
    clamped = losses.compute_chamfer_losses(a, sigma_a, b, sigma_b, cap=2.0)
    assert clamped.plain.item() == pytest.approx(2.5)


def test_surface_losses_match_worked_example_with_finite_gradient_at_zero():
    keypoints = torch.tensor([[3.0, 0, 4], [20, 0, 0]], requires_grad=True)
    cloud, normals = torch.tensor([[0.0, 0, 0], [20, 0, 0]]), torch.tensor([[0.0, 0, 1]] * 2)
    point_loss = losses.compute_point_to_point_loss(keypoints, cloud)
    plane_loss = losses.compute_point_to_plane_loss(keypoints, cloud, normals)
    assert (point_loss.item(), plane_loss.item()) == pytest.approx((2.5, 0.32))
    assert torch.autograd.grad(point_loss, keypoints)[0].isfinite().all()


def test_soft_repeatability_rewards_equal_positions_and_ranks():
    torch.manual_seed(0)
    xyz, sigma = torch.randn(400, 3) * 20, torch.randn(400).exp().requires_grad_()

    def score_against(other_xyz, other_sigma):
        counts = 16, 64, 128
        return losses.compute_soft_repeatability(xyz, sigma, other_xyz, other_sigma, [0.45], counts)

    score = score_against(xyz, sigma.detach())
    assert score > 2 * score_against(xyz, sigma.flip(0))
    assert score_against(xyz + 1, sigma) < 0.02
    # Scaling all sigmas by one factor must not change the score.
    assert (torch.autograd.grad(score, sigma)[0] * sigma).sum().abs() < 1e-4
