"""Third-party and trivial methods that the models are compared with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import cKDTree

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.completion.config import SHAPE_PRESETS
from usip_core.completion.network import ShapeNetwork
from usip_core.networks.layers import fold_for_inference

_ISS_VOXEL_SIZE = 0.2  # m
_ISS_RADIUS = 1.0  # m


def sample_random_keypoints(scan: Floats, scale: float = 1.0) -> tuple[Floats, Floats]:
    """Return the (K, 3) voxel-downsampled points of `scan`, and (K,) random costs."""
    points = ops.downsample_voxels(scan, _ISS_VOXEL_SIZE * scale)
    return points, np.random.default_rng(len(scan)).random(len(points))


def detect_iss_keypoints(scan: Floats) -> tuple[Floats, Floats]:
    """Return Open3D's unranked (K, 3) ISS keypoints, and their (N, 3) downsampled input."""
    import open3d

    cloud = _make_open3d_cloud(scan, _ISS_VOXEL_SIZE)
    keypoints = open3d.geometry.keypoint.compute_iss_keypoints(cloud, _ISS_RADIUS, _ISS_RADIUS)
    return np.array(keypoints.points), np.array(cloud.points)


def rank_iss_keypoints(scan: Floats, scale: float = 1.0) -> tuple[Floats, Floats]:
    """Return (K, 3) ISS keypoints and (K,) costs: minus the response, which Open3D withholds."""
    keypoints, cloud = detect_iss_keypoints(scan / scale)
    patches = cKDTree(cloud).query_ball_point(keypoints, _ISS_RADIUS)
    response = [np.linalg.eigvalsh(np.cov(cloud[patch].T, bias=True))[0] for patch in patches]
    return keypoints * scale, -np.array(response)


def register_with_kiss_matcher(source: Floats, target: Floats) -> Floats:
    """Return the 4x4 target_from_source, by KISS-Matcher on 0.3 m voxels."""
    from kiss_matcher import KISSMatcher, KISSMatcherConfig

    result = KISSMatcher(KISSMatcherConfig(0.3)).estimate(as_float32(source), as_float32(target))
    return np.r_[np.c_[result.rotation, np.ravel(result.translation)], np.eye(4)[3:]]


def register_with_fpfh(source: Floats, target: Floats) -> Floats:
    """Return the 4x4 target_from_source, by Open3D's FPFH and RANSAC on 0.5 m voxels."""
    import open3d

    registration, search = open3d.pipelines.registration, open3d.geometry.KDTreeSearchParamHybrid
    clouds = [_make_open3d_cloud(scan, 0.5) for scan in (source, target)]
    for cloud in clouds:
        cloud.estimate_normals(search(1.0, 30))
    features = [registration.compute_fpfh_feature(cloud, search(2.5, 100)) for cloud in clouds]
    checkers = [
        registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        registration.CorrespondenceCheckerBasedOnDistance(0.75),
    ]
    open3d.utility.random.seed(0)
    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        result = registration.registration_ransac_based_on_feature_matching(
            *clouds, *features, True, 0.75, checkers=checkers
        )
    return np.array(result.transformation)


def read_with_open3d(path: Path) -> Floats:
    """Return the (N, 3) points of a cloud file, read by Open3D."""
    import open3d

    return np.asarray(open3d.io.read_point_cloud(str(path)).points)


def _make_open3d_cloud(scan: Floats, voxel_size: float) -> Any:
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(scan.astype(np.float64)))
    return cloud.voxel_down_sample(voxel_size)


def build_published_pfnet() -> Callable[[Floats], object]:
    """Return a PF-Net of the published size for timing: folded like ours, with random weights."""
    network = ShapeNetwork(SHAPE_PRESETS["pfnet"])
    fold_for_inference(network)
    count, is_framed = network.config.generated[0], torch.tensor([True])

    @torch.inference_mode()
    def complete_shape(partial: Floats) -> object:
        return network(torch.from_numpy(partial)[None], count, is_framed)

    return complete_shape


def cluster_non_ground(scan: Floats) -> tuple[Floats, Indices]:
    """Return (N, 3) voxels off Open3D's RANSAC plane, and (N,) DBSCAN labels, -1 for noise."""
    cloud = _make_open3d_cloud(scan, 0.15)
    _, ground = cloud.segment_plane(0.2, 3, 100)
    cloud = cloud.select_by_index(ground, invert=True)
    return np.asarray(cloud.points), np.array(cloud.cluster_dbscan(0.5, 5))
