import pytest
import torch

from usip_core.completion import losses
from usip_core.completion.config import SHAPE_PRESETS
from usip_core.completion.decoder import Pyramid
from usip_core.completion.discriminator import Discriminator
from usip_core.completion.encoder import build_encoder
from usip_core.completion.network import ShapeNetwork
from usip_core.completion.symmetry import gather_mirror_windows
from usip_core.networks.attention import DualAttention
from usip_core.networks.do_conv import DoConv
from usip_core.networks.layers import fold_for_inference
from usip_core.training.recipes import SHAPE_RECIPES


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def test_paper_preset_has_published_sizes():
    network = ShapeNetwork(SHAPE_PRESETS["paper"]).eval()
    parameter_count = sum(parameter.numel() for parameter in network.decoder.parameters())
    assert parameter_count == pytest.approx(73.5e6, rel=0.002)
    assert network.encoder.fusion.weight.shape == (1024, 3072)
    assert [len(scale.attention) for scale in network.encoder.scales] == [2, 2, 2]
    with torch.no_grad():
        pyramid, _ = network(torch.randn(1, 1536, 3), 512, torch.tensor([True]))
    assert [cloud.shape[1] for cloud in pyramid] == [64, 128, 512]
    discriminator = Discriminator(SHAPE_RECIPES["paper"].discriminator_width)
    assert [layer.weight.shape[1] for layer in discriminator.judge] == [512, 256, 128, 16]
    assert discriminator(torch.randn(2, 512, 3)).shape == (2,)


def test_pfnet_preset_has_no_convolutions_or_attention():
    with torch.device("meta"):
        network = ShapeNetwork(SHAPE_PRESETS["pfnet"])
    assert not any(isinstance(module, DoConv | DualAttention) for module in network.modules())
    assert network.encoder.fusion.weight.shape == (1, 3)
    assert network.decoder.to_fine[0].in_features == 1920
    assert 4 * sum(parameter.numel() for parameter in network.parameters()) > 290e6


def test_pointwise_encoder_supports_do_conv_and_attention():
    sizes = {"points": 64, "widths": [8, 8, 8, 8, 16, 32], "code_width": 64}
    additions = {"do_conv": True, "attention_layers": 2}
    encoder = build_encoder(3, SHAPE_PRESETS["pfnet"].replace_fields(sizes | additions))
    encoder(torch.randn(4, 64, 3)).code.square().sum().backward()
    assert len(encoder.scales) == 3
    for layers, attention in zip(encoder.scales, encoder.attention, strict=True):
        assert layers[0].depthwise.shape == (1, 3, 3)
        assert layers[0].depthwise.grad.any()
        assert [bool(layer.spatial_gain.grad) for layer in attention] == [True, True]


def test_discriminator_without_attention_skips_first_layer():
    discriminator = Discriminator(512, has_attention=False)
    assert [layer.weight.shape[1] for layer in discriminator.judge] == [448, 256, 128, 16]
    assert discriminator(torch.randn(2, 64, 3)).shape == (2,)


def test_folding_preserves_output():
    network = ShapeNetwork(SHAPE_PRESETS["default"])
    inputs = torch.randn(4, 600, 3) / 3, 512, torch.ones(4, dtype=bool)
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    network(*inputs)
    expected = network.eval()(*inputs)[0].coarse
    fold_for_inference(network)
    assert not any("depthwise" in name or "running" in name for name in network.state_dict())
    torch.testing.assert_close(network(*inputs)[0].coarse, expected, atol=1e-3, rtol=1e-3)


def test_mirror_window_holds_offset_to_nearest_point_per_image():
    cloud = torch.tensor([[[1.0, 0, 2], [5, 5, 5]]])
    windows = gather_mirror_windows(torch.tensor([[[1.0, 1, -1.5]]]), cloud, 1)
    assert windows[0, 0, :, 0].tolist() == [[0, -1, 3.5], [0, -1, -0.5], [-2, -1, 3.5]]


def test_repulsion_loss_penalizes_clustered_points():
    truth, uniform = torch.rand(2, 1, 512, 3)
    clustered = uniform[:, :64].repeat(1, 8, 1) + 1e-3 * torch.randn(1, 512, 3)
    clustered_loss = losses.compute_repulsion_loss(clustered, truth)
    assert clustered_loss > 10 * losses.compute_repulsion_loss(uniform, truth)


def test_chamfer_and_pyramid_losses_match_worked_example():
    a, b = torch.tensor([[[0.0, 0, 0], [3, 0, 0]]]), torch.tensor([[[1.0, 0, 0]]])
    assert losses.compute_chamfer_loss(a, b).item() == pytest.approx(100 * (2.5 + 1) / 2)
    pyramid = Pyramid(coarse=b + torch.tensor([1.0, 0, 0]), medium=a, fine=b)
    loss = losses.compute_pyramid_loss(pyramid, b, 0.1)
    assert loss.item() == pytest.approx(0.1 * 175 + 0.2 * 100)
    weights = [losses.get_pyramid_weight(epoch / 200) for epoch in (29, 30, 79, 80)]
    assert weights == [0.01, 0.05, 0.05, 0.1]
