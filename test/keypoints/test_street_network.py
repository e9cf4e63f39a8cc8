import numpy as np
import pytest
import torch

from usip_core.keypoints.config import DETECTOR_PRESETS
from usip_core.keypoints.grouping import concatenate_groups, group_points, pad_groups
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.views import View, compute_point_attributes, sample_view
from usip_core.networks.layers import fold_for_inference
from usip_core.preprocessing.preprocessed_scan import make_level_cloud


def make_view(points, config):
    cloud = make_level_cloud(torch.from_numpy(points))
    return sample_view(compute_point_attributes(cloud, config), config)


def test_paper_preset_has_published_size_and_starts_at_node_centers(drive):
    config = DETECTOR_PRESETS["paper"]
    network = DetectorNetwork(config)
    assert sum(parameter.numel() for parameter in network.parameters()) == 1_198_724
    view = make_view(drive[0].points, config)
    assert (view.attributes.shape, view.nodes.shape) == ((16384, 4), (512, 3))
    groups = group_points(view, config)
    xyz, sigma, _ = network(groups)
    torch.testing.assert_close(xyz, groups.centers, atol=0.05, rtol=0)
    assert sigma.mean().item() == pytest.approx(0.694, abs=0.01)


def test_view_padding_repeats_points_evenly():
    points = np.random.default_rng(0).uniform(-30, 30, (5000, 3)).astype(np.float32)
    view = make_view(points, DETECTOR_PRESETS["paper"])
    assert set(np.unique(view.points.numpy(), axis=0, return_counts=True)[1]) == {3, 4}


@pytest.mark.parametrize(
    ("origin", "expected_offsets"),
    [("node", [0, 9, 0, -9]), ("neighbours", [-4.5, 4.5, 4.5, -4.5])],
)
def test_grouping_moves_nodes_to_centroids_and_removes_empty_nodes(origin, expected_offsets):
    points = torch.tensor([[0.0, 0, 0], [2, 0, 0], [10, 0, 0]])
    view = View(points, torch.zeros(3, 4), torch.tensor([[0.0, 0, 0], [50, 50, 50], [9, 0, 0]]))
    config = DETECTOR_PRESETS["paper"].replace_fields({"neighbours": 2, "fusion_centre": origin})
    groups = group_points(view, config)
    assert (groups.centers[:, 0].tolist(), groups.node_indices.tolist()) == ([1, 10], [0, 0, 1])
    assert groups.point_inputs[:, 0].tolist() == [-1, 1, 0]
    assert groups.neighbor_offsets[:, 0].tolist() == expected_offsets


def test_folding_and_batching_preserve_proposals(drive):
    torch.manual_seed(0)
    config = DETECTOR_PRESETS["default"]
    batch = [group_points(make_view(scan.points, config), config) for scan in drive[:2]]
    network = DetectorNetwork(config)
    torch.nn.init.normal_(network.output.weight, std=0.1)
    network(batch[0])
    expected = network.eval()(concatenate_groups(batch))
    fold_for_inference(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm1d) for layer in network.modules())
    assert len(expected.xyz) > 0
    for batched, *separate in zip(expected, *map(network, batch), strict=True):
        torch.testing.assert_close(torch.cat(separate), batched, atol=2e-3, rtol=1e-3)


def test_group_padding_preserves_proposals(drive):
    config = DETECTOR_PRESETS["default"]
    network = DetectorNetwork(config).eval()
    groups = group_points(make_view(drive[0].points[::150], config), config)
    padded = pad_groups(groups)
    assert len(groups.centers) % 128
    assert (len(padded.node_indices) % 1024, len(padded.centers) % 128) == (0, 0)
    for actual, expected in zip(network(padded), network(groups), strict=True):
        torch.testing.assert_close(actual[: len(expected)], expected)
