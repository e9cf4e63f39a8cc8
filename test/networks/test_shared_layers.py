import pytest
import torch

from usip_core.networks.attention import DualAttention
from usip_core.networks.do_conv import DoConv
from usip_core.networks.layers import Dense, fold_for_inference


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def test_forward_concatenated_equals_forward_on_concatenated_rows():
    layer, indices = Dense(7, 5), torch.tensor([1, 0, 1, 2])
    rows, shared = torch.randn(4, 3), torch.randn(3, 4)
    expected = layer(torch.cat([rows, shared[indices]], dim=1))
    actual = layer.forward_concatenated(rows, shared, indices)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_folded_forward_concatenated_supports_autocast():
    layer, indices = Dense(7, 16), torch.tensor([1, 0, 1, 2])
    rows, shared = torch.rand(4, 3), torch.rand(3, 4)
    fold_for_inference(layer)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer.forward_concatenated(rows, shared, indices)
    expected = layer.forward_concatenated(rows, shared, indices)
    torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0)


def test_do_conv_matches_formula_and_folds_into_plain_layer():
    layer, windows = DoConv(window=4, channels=3, outputs=5).eval(), torch.randn(6, 4, 3)
    torch.nn.init.normal_(layer.depthwise)
    kernel = layer.weight.view(5, 4, 3)
    depthwise = torch.einsum("csd,nsc->ndc", layer.depthwise + torch.eye(4), windows)
    expected = layer.norm(torch.einsum("odc,ndc->no", kernel, depthwise) + layer.bias).relu()
    torch.testing.assert_close(layer(windows.flatten(1)), expected)
    layer.fold_parameters()
    assert set(layer.state_dict()) == {"weight", "bias"}
    torch.testing.assert_close(layer(windows.flatten(1)), expected)


def test_attention_starts_as_identity_and_is_permutation_equivariant():
    layer, rows, order = DualAttention(16), torch.randn(2, 9, 16), torch.randperm(9)
    assert torch.equal(layer(rows), rows)
    for gain in (layer.spatial_gain, layer.channel_gain):
        previous_output = layer(rows)
        gain.data.fill_(0.5)
        assert not torch.allclose(layer(rows), previous_output)
        torch.testing.assert_close(layer(rows[:, order]), layer(rows)[:, order])
