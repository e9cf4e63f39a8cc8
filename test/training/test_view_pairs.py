import numpy as np
import pytest
import torch

from usip_core import ops
from usip_core.geometry import transform_points
from usip_core.keypoints.config import DETECTOR_PRESETS
from usip_core.training.pairs import PairSampler
from usip_core.training.recipes import DETECTOR_RECIPES


def make_sampler(drive, preset, is_simulated=False):
    scans = [(torch.from_numpy(scan.points), scan.pose) for scan in drive]
    places, drives = ([], [scans]) if is_simulated else ([[lambda: drive[0].points]], [])
    recipe, config = DETECTOR_RECIPES[preset], DETECTOR_PRESETS[preset]
    return PairSampler(places, drives, recipe, config, torch.device("cpu"))


@pytest.mark.parametrize("preset", DETECTOR_PRESETS)
@pytest.mark.parametrize("is_simulated", [False, True])
def test_pair_transform_aligns_views(drive, preset, is_simulated):
    sampler = make_sampler(drive, preset, is_simulated)
    for seed in range(3):
        pair = sampler(np.random.default_rng(seed))
        aligned = transform_points(pair.target_from_source, pair.source.points.numpy())
        distances = ops.compute_nearest_distances(aligned, pair.target.points.numpy())
        assert 0 < np.median(distances) < 0.3


def test_paper_preset_rotates_normals_with_points(drive):
    source, target, pose = make_sampler(drive, "paper")(np.random.default_rng(0))
    nearest = ops.find_nearest(transform_points(pose, source.points), target.points)
    normals = source.attributes[:, :3].numpy() @ pose[:3, :3].T
    cosines = (normals * target.attributes[nearest, :3].numpy()).sum(axis=1)
    assert np.median(cosines[np.abs(normals[:, 2]) < 0.3]) > 0.9


def test_registered_pair_has_baseline_of_two_recorded_scans(drive):
    recipe = DETECTOR_RECIPES["default"].replace_fields({"registered_share": 1.0})
    place = [drive[0].points.copy, drive[3].points.copy]
    sampler = PairSampler([place], [], recipe, recipe.model, torch.device("cpu"))
    scans = sampler._register_scans(place, np.random.default_rng(3))
    expected = np.linalg.inv(drive[3].pose) @ drive[0].pose
    np.testing.assert_allclose(scans[0][1], expected, atol=0.05)
    assert sampler._register_scans(place[:1] * 2, np.random.default_rng(3)) == []
