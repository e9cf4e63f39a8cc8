"""GICP and point-to-plane ICP, with inlier and degeneracy estimates.

small_gicp has no build for Python 3.15, so it is imported on first use.
"""

from typing import Any, NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.geometry import transform_points
from usip_core.registration.config import ICP

_NEIGHBOR_COUNT = 10
_MAX_SCORED_POINT_COUNT = 500
_DENSE_SOURCE_POINT_COUNT = 4000


class IcpSource:
    """A subsample of (N, 3) points in m with covariances. `up` is a unit vector in their frame."""

    def __init__(
        self, points: Floats, voxel_size: float, up: Floats, max_point_count: int = 1800
    ) -> None:
        self.voxel_size = voxel_size
        if (excess := len(points) / max_point_count) > 1:
            points = ops.downsample_voxels(points, voxel_size * min(excess**0.5, 3))
        points = ops.sample_evenly(points, 3 * max_point_count // 2)
        self.cloud, _, normals = _build_cloud(points)
        stride = len(points) // _MAX_SCORED_POINT_COUNT + 1
        self.points, self.normals = points[::stride].astype(float), normals[::stride]
        # The floor overlaps under any planar motion, so it is weak evidence for a pose.
        self.weights = np.where(np.abs(self.normals @ up) > 0.85, 0.1, 1.0)


class IcpResult(NamedTuple):
    pose: Floats  # 4x4 target_from_source
    overlap: float  # the weighted inlier ratio of the source
    degenerate_directions: Floats  # (D, 3) unconstrained unit translations, in the target's axes


class IcpTarget:
    """(N, 3) points in m, downsampled and indexed. Every guess is a 4x4 target_from_source."""

    def __init__(self, points: Floats, voxel_size: float, thread_count: int = 1) -> None:
        self.voxel_size, self.points = voxel_size, ops.downsample_voxels(points, voxel_size)
        self._cloud, self._tree, self._normals = _build_cloud(self.points, thread_count)
        self._thread_count = thread_count

    def align_source(self, source: IcpSource, guess: Floats, is_coarse: bool = False) -> IcpResult:
        """Return the GICP result. `is_coarse` widens the convergence basin at twice the cost."""
        if is_coarse:
            guess = self._run_pass(source, guess, "GICP", ICP.coarse_distance)
        pose = self._run_pass(source, guess, "GICP", ICP.default_distance)
        result = self._score_pose(source, pose)
        # GICP has no robust loss, so points outside the overlap bias it. A source with little
        # overlap is usually also sparse, which makes its covariances unreliable.
        if result.overlap < ICP.sufficient_overlap:
            pose = self._run_pass(source, pose, "PLANE_ICP", ICP.fine_distance)
            return self._score_pose(source, pose)
        return result

    def align_points(self, points: Floats, guess: Floats) -> Floats:
        """Return the 4x4 pose of (N, 3) points by point-to-plane ICP within one voxel."""
        points = ops.downsample_voxels(points, self.voxel_size)
        points = ops.sample_evenly(points, _DENSE_SOURCE_POINT_COUNT).astype(float)
        settings = {"registration_type": "PLANE_ICP", "max_iterations": 10}
        return self._run_icp(points, guess, self.voxel_size, **settings)

    def _run_pass(self, source: IcpSource, guess: Floats, method: str, distance: float) -> Floats:
        voxel_size = max(self.voxel_size, source.voxel_size)
        settings = {"registration_type": method, "max_iterations": 25, "rotation_epsilon": 0.001}
        settings["translation_epsilon"] = 0.01 * voxel_size
        return self._run_icp(source.cloud, guess, distance * voxel_size, **settings)

    def _run_icp(self, source: Any, guess: Floats, distance: float, **settings: Any) -> Floats:
        import small_gicp

        cloud = small_gicp.PointCloud(source) if isinstance(source, np.ndarray) else source
        settings |= {"max_correspondence_distance": distance, "num_threads": self._thread_count}
        result = small_gicp.align(self._cloud, cloud, self._tree, guess, **settings)
        return np.array(result.T_target_source)

    def _score_pose(self, source: IcpSource, pose: Floats) -> IcpResult:
        voxel_size = max(self.voxel_size, source.voxel_size)
        points = transform_points(pose, source.points)
        indices, squared_distances = map(np.array, self._tree.batch_nearest_neighbor_search(points))
        normals = self._normals[indices]
        residuals = ((points - self.points[indices]) * normals).sum(axis=1)
        is_inlier = squared_distances < (ICP.fine_distance * voxel_size) ** 2
        is_inlier &= np.abs(residuals) < voxel_size / 2
        cosines = np.abs((source.normals @ pose[:3, :3].T * normals).sum(axis=1))
        is_plane = is_inlier & (cosines > ICP.min_normal_cosine)
        overlap = float(np.average(is_inlier, weights=source.weights))
        return IcpResult(pose, overlap, self._find_degenerate_directions(indices[is_plane]))

    def _find_degenerate_directions(self, indices: Indices) -> Floats:
        normals = self._normals[indices]
        eigenvalues, eigenvectors = np.linalg.eigh(normals.T @ normals / max(len(normals), 1))
        weak = eigenvectors.T[eigenvalues < ICP.weak_eigenvalue]
        is_facing = np.abs(weak @ normals.T) > ICP.min_facing_cosine
        counts = [self._count_dense_points(indices[mask]) for mask in is_facing]
        return weak[np.less(counts, ICP.min_facing_point_count)]

    def _count_dense_points(self, indices: Indices) -> int:
        """Two crossing scan lines also span a plane, so only a dense patch proves a surface."""
        if not len(indices):
            return 0
        points = self.points[indices].astype(float)
        squared_radii = np.max(self._tree.batch_knn_search(points, _NEIGHBOR_COUNT)[1], axis=1)
        return int((squared_radii < (ICP.max_patch_radius * self.voxel_size) ** 2).sum())


def _build_cloud(points: Floats, thread_count: int = 1) -> tuple[Any, Any, Floats]:
    import small_gicp

    cloud = small_gicp.PointCloud(np.asarray(points, float))
    tree = small_gicp.KdTree(cloud, num_threads=thread_count)
    small_gicp.estimate_normals_covariances(cloud, tree, _NEIGHBOR_COUNT, thread_count)
    return cloud, tree, cloud.normals()[:, :3]
