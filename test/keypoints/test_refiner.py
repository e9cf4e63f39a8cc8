import pytest
import torch
from posed_scans import ARBITRARY_ROTATION

from usip_core import InputError
from usip_core.keypoints.config import DETECTOR_PRESETS, RefinerConfig
from usip_core.keypoints.consensus import Proposals
from usip_core.keypoints.refiner import Refiner, compute_candidate_costs, extract_patches


def test_refiner_rotates_with_cloud_and_axes():
    torch.manual_seed(0)
    config, rotation = RefinerConfig(candidates=9), torch.tensor(ARBITRARY_ROTATION[:3, :3]).float()
    refiner, cloud, axes = (
        Refiner(config, 8, 5, 0).eval(),
        torch.randn(900, 3),
        torch.randn(9, 3, 5),
    )
    torch.nn.init.normal_(refiner.output.weight, std=0.1)
    candidates, results = Proposals(cloud[:9] + 0.1, torch.rand(9) + 0.1, torch.randn(9, 8)), []
    for matrix in (torch.eye(3), rotation):
        rotated = candidates._replace(xyz=candidates.xyz @ matrix.T)
        patches = extract_patches(rotated.xyz[None], (cloud @ matrix.T)[None], config)
        results.append(refiner(patches, rotated, matrix @ axes))
    assert (results[0].xyz - candidates.xyz).norm(dim=1).min() > 0.01
    torch.testing.assert_close(results[1].xyz, results[0].xyz @ rotation.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(results[1].sigma, results[0].sigma, atol=0, rtol=1e-3)


def test_candidate_near_better_neighbor_ranks_last():
    xyz = torch.tensor([[0.0, 0, 0], [0.3, 0, 0], [2, 0, 0]])
    pooled, neighbors = (
        Proposals(xyz, torch.tensor([0.2, 0.1, 0.9]), xyz),
        torch.arange(3).repeat(3, 1),
    )
    assert compute_candidate_costs(pooled, neighbors, 0.5).argsort().tolist() == [1, 2, 0]
    assert compute_candidate_costs(pooled, neighbors, 0.2).argsort().tolist() == [1, 0, 2]


def test_patch_distance_is_capped_at_radius():
    centers, cloud = torch.tensor([[[0.0, 0, 0], [9, 0, 0]]]), torch.tensor([[[0.5, 0, 0]]])
    patches = extract_patches(centers, cloud, RefinerConfig(radius=2.0))
    assert patches.compute_distances(torch.zeros(2, 3)).tolist() == [0.25, 1.0]


@pytest.mark.parametrize("fields", [{"node_voxel_size": 0}, {"attributes": "normals"}])
def test_refiner_requires_grid_nodes_and_heights(fields):
    with pytest.raises(InputError, match="refiner"):
        DETECTOR_PRESETS["default"].replace_fields(fields)
