"""The pose graph, and its robust optimization by GTSAM."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from usip_core.arrays import Floats, Indices, Mask

_GTSAM_ORDER = np.ix_(*2 * [[3, 4, 5, 0, 1, 2]])  # rotation before position
_FIXED_INFORMATION = 1e10  # 1/m² and 1/rad²


class PoseGraphEdge(NamedTuple):
    first: int
    second: int
    motion: Floats  # 4x4 first_from_second
    covariance: Floats  # 6x6 of the position and the rotation, in the second's axes


@dataclass(frozen=True)
class PoseGraph:
    """G nodes, in the order of their recording."""

    poses: Floats  # (G, 4, 4)
    gravity: Floats  # (G, 3, 3) information of the up direction in each node's frame
    is_fixed: Mask  # (G,) poses that optimization keeps
    edges: tuple[PoseGraphEdge, ...] = ()  # known inliers: odometry, and one join per segment
    loops: tuple[PoseGraphEdge, ...] = ()

    @classmethod
    def from_fixed_poses(cls, poses: Floats) -> Self:
        """Return the graph of (G, 4, 4) poses whose measurements are unknown."""
        return cls(poses, np.zeros((len(poses), 3, 3)), np.ones(len(poses), bool))

    def __len__(self) -> int:
        return len(self.poses)

    def compute_motion(self, first: int, second: int) -> Floats:
        """Return the 4x4 first_from_second of two nodes."""
        return np.linalg.inv(self.poses[first]) @ self.poses[second]

    def build_adjacency(self) -> sparse.csr_array:
        """Return the GxG lengths in m of the edges and loops. Fixed nodes form a chain."""
        fixed = np.flatnonzero(self.is_fixed)
        pairs = {edge[:2] for edge in self.edges + self.loops} | {*itertools.pairwise(fixed)}
        ends = np.array([*pairs], int).reshape(-1, 2).T
        steps = np.diff(self.poses[ends, :3, 3], axis=0)[0]
        return sparse.csr_array((np.linalg.norm(steps, axis=1) + 1e-3, ends), (len(self),) * 2)

    def label_components(self) -> Indices:
        """Return (G,) labels of the connected components, which ascend with their first nodes."""
        return csgraph.connected_components(self.build_adjacency(), directed=False)[1]

    def estimate_up(self) -> Floats | None:
        """Return the (3,) unit vector that best fits `gravity` at these poses, if there is any."""
        rotations = self.poses[:, :3, :3]
        information = (rotations @ self.gravity @ rotations.transpose(0, 2, 1)).sum(axis=0)
        up = np.linalg.eigh(information)[1][:, 0]
        return up * np.copysign(1, (up @ rotations)[:, 2].sum()) if information.any() else None

    def select_nodes(self, mask: Mask) -> Self:
        """Return the subgraph of the nodes in the (G,) `mask`."""
        indices = np.where(mask, mask.cumsum() - 1, -1)
        edges, loops = (_renumber_edges(edges, indices) for edges in (self.edges, self.loops))
        return type(self)(self.poses[mask], self.gravity[mask], self.is_fixed[mask], edges, loops)

    def append_graph(self, other: Self) -> Self:
        """Return the union with `other`, whose nodes follow these."""
        indices = np.arange(len(other)) + len(self)
        return type(self)(
            np.concatenate([self.poses, other.poses]),
            np.concatenate([self.gravity, other.gravity]),
            np.concatenate([self.is_fixed, other.is_fixed]),
            self.edges + _renumber_edges(other.edges, indices),
            self.loops + _renumber_edges(other.loops, indices),
        )


def _renumber_edges(
    edges: tuple[PoseGraphEdge, ...], indices: Indices
) -> tuple[PoseGraphEdge, ...]:
    renumbered = (PoseGraphEdge(int(indices[e[0]]), int(indices[e[1]]), *e[2:]) for e in edges)
    return tuple(edge for edge in renumbered if min(edge.first, edge.second) >= 0)


def optimize_pose_graph(graph: PoseGraph, up: Floats | None) -> PoseGraph:
    """Return the graph with optimized poses and only its inlier loops.

    `up` is the (3,) unit vector against gravity, or None to ignore gravity. Each component's first
    node keeps its position and heading. The loops have a truncated loss, solved by graduated
    non-convexity (Yang et al., 2020).
    """
    import gtsam

    # Far from the origin, as in UTM, the solver would lose precision.
    poses, origin = graph.poses.copy(), graph.poses[0, :3, 3]
    poses[:, :3, 3] -= origin
    factors, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for index, pose in enumerate(poses):
        values.insert(index, gtsam.Pose3(pose))
    _add_unary_factors(factors, replace(graph, poses=poses), up)
    for first, second, motion, covariance in graph.edges + graph.loops:
        noise = gtsam.noiseModel.Gaussian.Covariance(covariance[_GTSAM_ORDER])
        factors.add(gtsam.BetweenFactorPose3(first, second, gtsam.Pose3(motion), noise))
    # At the drifted poses, every true loop would look like an outlier.
    solution, loops = gtsam.LevenbergMarquardtOptimizer(factors, values).optimize(), graph.loops
    if loops:
        parameters = gtsam.GncLMParams()
        parameters.setKnownInliers(list(range(factors.size() - len(loops))))
        optimizer = gtsam.GncLMOptimizer(factors, solution, parameters)
        solution, weights = optimizer.optimize(), np.asarray(optimizer.getWeights())
        loops = tuple(itertools.compress(loops, weights[-len(loops) :] > 0.5))
    poses = np.array([solution.atPose3(index).matrix() for index in range(len(poses))])
    poses[:, :3, 3] += origin
    poses[graph.is_fixed] = graph.poses[graph.is_fixed]
    return replace(graph, poses=poses, loops=loops)


def _add_unary_factors(factors: Any, graph: PoseGraph, up: Floats | None) -> None:
    import gtsam

    make_noise = gtsam.noiseModel.Gaussian.Information
    first_nodes = np.unique(graph.label_components(), return_index=True)[1]
    for index in np.union1d(first_nodes, np.flatnonzero(graph.is_fixed)):
        pose, information = graph.poses[index], _FIXED_INFORMATION * np.eye(6)
        if up is not None and not graph.is_fixed[index]:
            axis = up @ pose[:3, :3]
            information[:3, :3] = _FIXED_INFORMATION * np.outer(axis, axis) + np.eye(3)
        factors.addPriorPose3(index, gtsam.Pose3(pose), make_noise(information, smart=False))
    if up is None:
        return
    # On unit vectors, a multiple of the identity only adds a constant to the cost.
    offsets = np.linalg.eigvalsh(graph.gravity)[:, 0] - 1e-6
    for index in np.flatnonzero(graph.gravity.any(axis=(1, 2))):
        noise = make_noise(graph.gravity[index] - offsets[index] * np.eye(3), smart=False)
        # This factor's residual is a world direction in the node's frame.
        factors.add(gtsam.MagPoseFactorPose3(index, np.zeros(3), 1.0, up, np.zeros(3), noise))
