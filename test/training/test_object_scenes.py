"""The scenes, labels and crops of object training."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from usip_core import ops, read_cloud
from usip_core.datasets.labeled_scans import find_labeled_scans
from usip_core.geometry import transform_boxes
from usip_core.objects.config import VEHICLE_PRESETS
from usip_core.objects.network import VehicleNetwork
from usip_core.objects.proposer import Proposer, build_sparse_bev
from usip_core.ops.boxes import NO_BOX
from usip_core.simulation.actors import NO_LABEL, make_mesh_actors
from usip_core.simulation.drives import DRIVE_LENGTH, simulate_drive
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.street import Street
from usip_core.training import object_scenes
from usip_core.training import object_sources as sources
from usip_core.training.object_batches import SceneBuffer, make_bev_samples
from usip_core.training.object_losses import compute_object_losses
from usip_core.training.object_samples import Proposals, augment_samples, label_proposals
from usip_core.training.object_scenes import UNKNOWN, SceneGenerator
from usip_core.training.pseudo_labels import label_place

MODEL = VEHICLE_PRESETS["default"].replace_fields({"points": 64, "generated": [128]})


@pytest.fixture(scope="module")
def generate_scene():
    return SceneGenerator(make_mesh_actors({}, 4, np.random.default_rng(0)), {}, MODEL)


def test_unlabeled_regions_of_real_scan_are_ignored_or_pseudo_labeled(
    lidar_data, generate_scene, object_detector, monkeypatch
):
    (scan,) = find_labeled_scans(lidar_data, "train")["object_training_000008"]
    points, labels, rng = read_cloud(scan.file), scan.read_boxes(), np.random.default_rng(1)
    monkeypatch.setattr(object_scenes, "_DISTANT_VIEW_PROBABILITY", 0)
    scene = generate_scene(
        sources.make_sector_source(sources.AnnotatedScan(points, labels, None)), rng
    )
    x, y = scene.voxels[:, :2].T
    assert (scene.box_indices[0, y.abs() > 1.25 * x] != NO_BOX).float().mean() > 0.9
    assert (scene.box_indices == UNKNOWN).any()
    assert 0 < scene.is_real.sum() <= len(labels.boxes)

    source = sources.make_surround_source(
        sources.AnnotatedScan(points, labels, *label_place([points], object_detector))
    )
    pseudo_boxes = np.array([item.box for item in source.annotations[len(labels.boxes) :]])
    assert len(pseudo_boxes)
    assert not labels.view.contains_points(pseudo_boxes[:, :3]).any()
    assert not sources.make_downscaled_source(points, rng).annotations


def test_pseudo_labels_propagate_to_distant_views_of_drive(object_detector):
    street, rng = Street(3, DRIVE_LENGTH, {}), np.random.default_rng(0)
    scans = list(simulate_drive(street, SENSORS["vlp16"], 3.0 * np.arange(12), rng))
    propagated = label_place([scan.points for scan in scans], object_detector)[0]
    (single,) = label_place([scans[0].points], object_detector)
    world_boxes = np.array([vehicle.box for vehicle in street.vehicles])
    expected = transform_boxes(np.linalg.inv(scans[0].pose), world_boxes)
    assert len(propagated.car_boxes) > len(single.car_boxes)
    assert ops.compute_nearest_distances(propagated.car_boxes[:, :3], expected[:, :3]).max() < 1
    assert propagated.may_be_vehicle.sum() < single.may_be_vehicle.sum()
    assert np.hypot(*propagated.car_boxes[propagated.is_exact, :2].T).max() < 25


@pytest.fixture(scope="module")
def street_scene(generate_scene):
    return generate_scene(next(sources.simulate_street_sources(0, {})), np.random.default_rng(0))


def sample_batch(scene, size, device="cpu"):
    torch.manual_seed(0)
    buffer = SceneBuffer(scene, 2, torch.device(device))
    buffer.add_scene(scene)
    return buffer.sample_batch(size)


def test_batched_views_get_the_votes_of_inference(generate_scene):
    scene = generate_scene(next(sources.simulate_floor_sources(0)), np.random.default_rng(0))
    scenes, proposer = sample_batch(scene, 2).scenes, Proposer(MODEL).eval()
    joint = make_bev_samples(scenes, MODEL)
    with torch.no_grad():
        separate = [proposer(build_sparse_bev(voxels, MODEL)[0]) for voxels in scenes.voxels]
    for group, votes in enumerate(proposer(joint.bev)):
        expected = torch.cat([view[group].logits for view in separate])
        expected, actual = expected[expected.isfinite()], votes.logits[votes.logits.isfinite()]
        assert len(expected)
        torch.testing.assert_close(actual[: len(expected)], expected, atol=1e-4, rtol=0)
        # Every subcell with a labeled voxel can vote.
        assert votes.logits[joint.box_indices[group] >= 0].isfinite().all()


def test_labels_stay_aligned_with_points_under_augmentation(street_scene):
    batch = sample_batch(street_scene, 4)
    view, boxes = make_bev_samples(batch.scenes, MODEL), batch.scenes.boxes.flatten(0, 1)
    assert set(batch.signs.tolist()) == {-1, 1}
    assert len(view.box_indices) == 2
    for group, box_indices in enumerate(view.box_indices):
        rows = (box_indices >= 0).nonzero()[:, 0]
        assert len(rows)
        targets, centers = boxes[box_indices[rows]], view.bev.centers[rows // 4**group]
        assert ((centers - targets[:, :2]).norm(dim=1) < targets[:, 3] / 2 + 1.4).all()

        indices = box_indices[rows].unique()
        proposals = Proposals(indices // len(street_scene.boxes), boxes[indices], indices >= 0)
        samples = augment_samples(label_proposals(batch, proposals, MODEL, group))
        assert samples.is_object.float().mean() > 0.85
        samples = samples.select_rows(samples.is_object)
        counts = [
            len(ops.find_points_in_box(points.numpy(), box.numpy(), 0.2))
            for points, box in zip(samples.crops.points, samples.boxes, strict=True)
        ]
        assert np.median(counts / samples.crops.proposal_point_counts.numpy()) > 0.8


def test_training_step_reads_no_value_on_the_host(street_scene):
    """Meta tensors have no values, so this holds only if no shape depends on the data."""
    network, batch = VehicleNetwork(MODEL).to("meta"), sample_batch(street_scene, 2, "meta")
    terms = compute_object_losses(network, batch, 8, lambda pyramid, _: pyramid.fine.mean())
    sum(terms.values()).backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_false_positives_of_teacher_become_negative_cutouts(lidar_data, object_detector):
    (scan,) = find_labeled_scans(lidar_data, "train")["object_training_000008"]
    points, labels, cutouts = read_cloud(scan.file), scan.read_boxes(), defaultdict(list)
    unlabeled = replace(labels, boxes=labels.boxes + (0, 0, 50, 0, 0, 0, 0))
    false_boxes = sources.find_false_boxes(points, unlabeled, object_detector)
    assert len(false_boxes) > len(sources.find_false_boxes(points, labels, object_detector))
    sources.extract_cutouts([sources.AnnotatedScan(points, unlabeled, None, false_boxes)], cutouts)
    assert list(cutouts) == [NO_LABEL]
