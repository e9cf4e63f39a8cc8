"""Finds loop closures: by descriptors within the odometry's drift, and then by proximity."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy.sparse import csgraph

from usip_core.arrays import Floats
from usip_core.geometry import compute_pose_error
from usip_core.mapping.config import LOOPS
from usip_core.mapping.keyframe_matcher import KeyframeMatcher
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge

type Progress = Callable[[Iterable[int], str], Iterable[int]]


def find_descriptor_loops(
    matcher: KeyframeMatcher, graph: PoseGraph, progress: Progress
) -> Iterator[PoseGraphEdge]:
    """Yield the verified loops within each segment of a graph that has only odometry edges."""
    steps, segments = np.zeros((2, len(graph))), graph.label_components()
    for _, second, motion, covariance in graph.edges:
        steps[:, second] = np.linalg.norm(motion[:3, 3]), np.trace(covariance[:3, :3])
    path, variances = steps.cumsum(axis=1)
    for second in progress(range(LOOPS.min_index_gap, len(graph)), "finding loops"):
        distances = _compute_earlier_distances(graph.poses, second)
        lengths = path[second] - path[: len(distances)]
        # Dead reckoning may have added far more error than the drift rates allow.
        sigmas = np.sqrt(variances[second] - variances[: len(distances)])
        drifts = LOOPS.translation_drift * lengths + 3 * sigmas
        # Unless the path has returned, a loop would only repeat the odometry.
        is_revisit = lengths > 2 * distances + LOOPS.min_index_gap / 2 * matcher.spacing
        is_revisit |= distances < drifts
        max_errors = drifts + LOOPS.translation_margin
        is_revisit &= distances < LOOPS.max_descriptor_distance * matcher.spacing + max_errors
        is_revisit &= segments[: len(distances)] == segments[second]
        for first, candidate in itertools.islice(matcher.find_candidates(second, is_revisit), 1):
            result = candidate.verify_pose()
            error = compute_pose_error(result.transform, graph.compute_motion(first, second))
            max_angle = LOOPS.rotation_margin + LOOPS.rotation_drift * lengths[first]
            is_plausible = result and np.less(error, (max_errors[first], max_angle)).all()
            if is_plausible and (loop := matcher.measure_edge(first, second, result.transform)):
                yield loop


def find_proximity_loops(
    matcher: KeyframeMatcher, graph: PoseGraph, start: int, progress: Progress
) -> Iterator[PoseGraphEdge]:
    """Yield loops by ICP alone, for the nodes from index `start` on that close none yet."""
    adjacency, closed = graph.build_adjacency(), {loop.second for loop in graph.loops}
    max_distance = LOOPS.max_icp_distance * matcher.spacing
    limit = LOOPS.max_graph_distance * matcher.spacing
    indices = range(max(start, LOOPS.min_index_gap), len(graph))
    for second in progress(indices, "measuring revisits"):
        distances = _compute_earlier_distances(graph.poses, second)
        if second in closed or distances.min() > max_distance:
            continue
        graph_distances = csgraph.dijkstra(adjacency, False, second, limit=limit)
        distances[(np.isinf(graph_distances) | ~matcher.has_keypoints)[: len(distances)]] = np.inf
        if distances[first := int(distances.argmin())] <= max_distance and (
            loop := matcher.measure_edge(first, second, graph.compute_motion(first, second))
        ):
            yield loop


def _compute_earlier_distances(poses: Floats, index: int) -> Floats:
    earlier = poses[: index - LOOPS.min_index_gap + 1]
    return np.linalg.norm(earlier[:, :3, 3] - poses[index, :3, 3], axis=1)
