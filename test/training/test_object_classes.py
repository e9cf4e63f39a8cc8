"""Fine-tuning of the object model on a user's labels."""

import numpy as np
import pytest
import torch
from staged_scans import simulate_staged_scan

from usip_core import Completer, ObjectDetector
from usip_core.cli import main
from usip_core.datasets.boxes import LabeledBoxes, SectorView
from usip_core.objects.config import VehicleConfig
from usip_core.objects.network import VehicleNetwork
from usip_core.objects.table import OBJECT_FIELDS, build_object_table
from usip_core.runtime.example_scan import make_example_scan
from usip_core.runtime.weights import parse_stored_config, read_weights, save_weights
from usip_core.simulation.meshes import block, merge
from usip_core.simulation.world import Label, Part
from usip_core.training.object_classes import add_new_classes, load_extended_network
from usip_core.training.object_validation import detect_boxes

FORKLIFT = merge([block(2.6, 1.2, 1.1), block(0.2, 1.0, 2.4).placed((1.2, 0, 0))])


@pytest.fixture
def networks():
    """The `simulated` network, and its extension by two classes."""
    file = read_weights("simulated", "vehicles")
    config = VehicleConfig().replace_fields(parse_stored_config(file))
    labels = np.array(["cone", "forklift", "van", "other"])
    boxes = np.zeros((4, 7))
    boxes[:, 3:6] = (0.3, 0.3, 0.5), (2.6, 1.2, 2.4), (5, 2, 2), (1, 1, 1)
    extended = add_new_classes(
        config, [LabeledBoxes(labels, labels, boxes, boxes[:, 0] == 0, SectorView())]
    )
    extended = extended.replace_fields({"person_subdivision": 2})
    pair = VehicleNetwork(config).eval(), VehicleNetwork(extended).eval()
    for network in pair:
        load_extended_network(network, file.tensors)
    return pair


def test_new_classes_join_the_group_of_their_size_and_change_no_detection(networks):
    config = networks[1].config
    assert (config.vehicle.extra_labels, config.person.extra_labels) == (("forklift",), ("cone",))
    assert config.person.log_size_limits[0] < np.log(0.5 / 1.7)
    expected, actual = (detect_boxes(network, make_example_scan()) for network in networks)
    assert len(expected.labels)
    assert actual.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def test_new_class_is_reported_without_generated_points(networks, tmp_path):
    network, path = networks[1], tmp_path / "weights.safetensors"
    with torch.no_grad():
        network.box_head.labels.bias[-1] = 100
    save_weights(path, "vehicles", network, network.config, {})
    detector = ObjectDetector(weights=path)
    forklifts = [item for item in detector(make_example_scan()) if item.label == "forklift"]
    assert forklifts
    assert all(len(item.indices) and not len(item.generated) for item in forklifts)
    assert build_object_table(forklifts, detector.labels)[0, OBJECT_FIELDS.index("label")] == 5
    assert not Completer(weights=path)(make_example_scan())


def write_forklift_scans(directory, scan_count):
    """Write scans of four forklifts each, with their table, and return the last scan."""
    rng, rows = np.random.default_rng(0), ["scan,label,x,y,z,length,width,height,yaw"]
    for index in range(scan_count):
        positions = rng.uniform(6, 16, 4) * np.exp(1j * (np.arange(4) * 1.5 + rng.random(4)))
        poses = list(zip(positions.real, positions.imag, rng.uniform(0, 6, 4), strict=True))
        parts = [Part(FORKLIFT.placed((x, y, 0), yaw), Label.OTHER) for x, y, yaw in poses]
        np.save(directory / f"{index}.npy", points := simulate_staged_scan([], parts)[0].points)
        rows += [f"{index}.npy,forklift,{x},{y},-0.53,2.6,1.2,2.4,{yaw}" for x, y, yaw in poses]
    (directory / "boxes.tsv").write_text("\n".join(rows))
    (directory / "labels.yaml").write_text("field_of_view: 360")
    return points


def run_fine_tuning(directory, *flags):
    command = ["train", "vehicles", "--preset", "finetune", "--scans", str(directory)]
    command += ["--streets", "1", "--actors", "4", "--output", str(directory / "run")]
    assert main([*command, "--device", "cpu", *flags]) == 0
    return ObjectDetector(weights=directory / "run/weights.safetensors")


def test_fine_tuning_reports_that_it_kept_the_initial_weights(tmp_path, capsys):
    write_forklift_scans(tmp_path, 2)
    flags = ["--steps", "1", "--learning-rate", "0", "--collages", "2", "--batch-size", "8"]
    assert run_fine_tuning(tmp_path, *flags).labels[-1] == "forklift"
    assert "holds the initial weights" in capsys.readouterr().err


@pytest.mark.slow
def test_fine_tuning_learns_new_class(tmp_path):
    held_out_scan = write_forklift_scans(tmp_path, 8)
    flags = "--steps 100 --learning-rate 0.001 --collages 40 --batch-size 32 --new-scenes 0.2"
    detector = run_fine_tuning(tmp_path, *flags.split())
    assert sum(item.label == "forklift" for item in detector(held_out_scan)) >= 3
