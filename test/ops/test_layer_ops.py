"""The CPU kernels of network layers, against torch."""

import pytest
import torch

from usip_core import ops


@pytest.mark.parametrize(("count", "group"), [(0, 1), (1, 1), (23, 1), (21, 3), (32, 16), (30, 10)])
@pytest.mark.parametrize("relu", [False, True])
def test_apply_linear(count, group, relu):
    torch.manual_seed(0)
    rows, weight, biases = torch.randn(count, 5), torch.randn(48, 7), torch.randn(4, 48)
    panels, index = ops.pack_weight_panels(weight), torch.randint(4, (count,))
    for bias, bias_index in ((biases, index), (biases[0], None)):
        expected = rows @ weight[:, :5].T + (bias if bias_index is None else bias[index])
        expected = (expected.relu() if relu else expected).view(-1, group, 48).amax(dim=1)
        actual = ops.apply_linear(rows, panels, bias, bias_index, relu, group)
        torch.testing.assert_close(actual, expected)


def test_apply_linear_rejects_out_of_bounds_input():
    rows, panels = torch.zeros(2, 7), ops.pack_weight_panels(torch.zeros(16, 7))
    with pytest.raises(IndexError):
        ops.apply_linear(rows, panels, torch.zeros(3, 16), torch.tensor([0, 3]), True)
    with pytest.raises(ValueError, match="do not fit"):
        ops.apply_linear(torch.zeros(2, 8), panels, torch.zeros(16), None, True)
    assert ops.pack_weight_panels(torch.zeros(15, 7)) is None


@pytest.mark.parametrize("scale", [0.1, 3, 30])
def test_apply_channel_attention(scale):
    rows = scale * torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0))
    expected = ops.apply_channel_attention(rows.double()).float()
    actual = ops.apply_channel_attention(rows)
    torch.testing.assert_close(actual, expected, atol=2e-4 * scale, rtol=0)


def test_gather_neighborhoods():
    xyz, features = torch.randn(2, 9, 3), torch.randn(2, 9, 32)
    neighbors = torch.randint(9, (2, 4, 3))
    actual = ops.gather_neighborhoods(xyz, features, neighbors)
    assert torch.equal(
        actual, ops.gather_neighborhoods(xyz, features.clone().requires_grad_(), neighbors)
    )
    last = neighbors[1, 3, 2]
    assert torch.equal(actual[-1, -35:], torch.cat([xyz[1, last] - xyz[1, 3], features[1, last]]))
