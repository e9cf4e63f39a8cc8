"""A class that a fine-tuning has added reaches the topics of the completion and tracker nodes."""

import pytest
import torch
from exchange import exchange_scan, make_scan_message
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import MarkerArray

from usip_core.io.formats.pointcloud2 import decode_named_fields
from usip_core.labels import LABELS
from usip_core.objects.config import VehicleConfig
from usip_core.objects.network import VehicleNetwork
from usip_core.runtime.weights import parse_stored_config, read_weights, save_weights
from usip_core.training.object_classes import load_extended_network


def save_forklift_weights(path):
    """Write the default weights with a label head that calls every vehicle a forklift."""
    file = read_weights("default", "vehicles")
    config = VehicleConfig().replace_fields(parse_stored_config(file))
    network = VehicleNetwork(config.replace_fields({"vehicle": {"extra_labels": ["forklift"]}}))
    load_extended_network(network, file.tensors)
    with torch.no_grad():
        network.box_head.labels.bias[-1] = 100
    save_weights(path, "vehicles", network, network.config, {})


@pytest.mark.slow
def test_nodes_publish_an_added_class(graph, drive, tmp_path):
    save_forklift_weights(path := tmp_path / "weights.safetensors")
    for name in ("completion", "tracker"):
        graph.start_node(name, {"weights": str(path)})
    outputs = [graph.collect_messages(PointCloud2, f"usip/{n}") for n in ("objects", "tracks")]
    outputs += [
        graph.collect_messages(MarkerArray, f"usip/{n}_markers") for n in ("object", "track")
    ]
    objects, tracks, object_markers, track_markers = exchange_scan(
        graph, graph.create_scan_publisher(), make_scan_message(drive[0].points), *outputs
    )
    for table in (objects, tracks):
        assert (decode_named_fields(table, ("label",)) == len(LABELS)).sum() > 5
    assert any(marker.ns == "forklifts" and marker.points for marker in object_markers.markers)
    assert sum(marker.ns == "ids" for marker in track_markers.markers) == tracks.width
