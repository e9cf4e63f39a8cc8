"""Joins the components of a pose graph: the segments of a recording, and a map that it extends.

No odometry bounds their relative pose, so a join needs a verified keypoint registration that the
neighboring keyframes do not contradict, and a clear lead over any other such pose.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.linalg import inv
from scipy import sparse
from scipy.sparse import csgraph

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.geometry import compute_pose_error
from usip_core.mapping.config import JOINS, LOOPS
from usip_core.mapping.keyframe_matcher import KeyframeMatcher
from usip_core.mapping.loop_closure import Progress
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge
from usip_core.registration.config import VERIFICATION
from usip_core.registration.overlap import measure_overlap
from usip_core.registration.verification import COARSE_POINT_COUNT

_END_NODE_COUNT = 3  # on either side of a break, which are compared whatever their similarity
_MAX_HYPOTHESIS_COUNT = 32


def join_segments(
    matcher: KeyframeMatcher, graph: PoseGraph, guesses: Iterable[PoseGraphEdge], progress: Progress
) -> PoseGraph:
    """Return the graph with each joined component moved into the frame of its earliest node.

    `guesses` are the robot's own odometry across the breaks, which joins what keypoints do not.
    """
    if not graph.label_components().any():
        return graph
    matches, loops = list(_find_matches(matcher, graph, progress)), list[PoseGraphEdge]()
    while join := _find_join(joiner := _Joiner.create(matcher, graph), matches):
        graph, loops = joiner.apply_join(join[0]), loops + join[1:]
    for guess in guesses:
        joiner = _Joiner.create(matcher, graph)
        if joiner.is_between_components(guess) and not joiner.is_contradicted(guess):
            graph = joiner.apply_join(guess)
    return replace(graph, loops=(*graph.loops, *loops))


def _find_matches(
    matcher: KeyframeMatcher, graph: PoseGraph, progress: Progress
) -> Iterator[PoseGraphEdge]:
    """Yield the verified registrations of each node on earlier components."""
    labels = graph.label_components()
    starts = np.unique(labels, return_index=True)[1][labels]
    for second in progress(np.flatnonzero(labels).tolist(), "joining segments"):
        start = int(starts[second])
        ends = range(max(start - _END_NODE_COUNT, 0), start * (second - start < _END_NODE_COUNT))
        candidates = matcher.find_candidates(second, np.ones(start, bool), ends)
        poses: list[tuple[int, Floats]] = []
        for first, candidate in candidates:
            unverified = candidate.unverified_result
            pose = graph.poses[first] @ unverified.transform
            # Each competing pose is verified too, so that repeated places can be recognized.
            lead = candidates[0][1].unverified_result.support / max(unverified.support, 1)
            if lead > JOINS.max_support_lead or any(
                label == labels[first] and _is_within_drift(pose, other, matcher.spacing)
                for label, other in poses
            ):
                continue
            result = candidate.verify_pose()
            if result and (edge := matcher.measure_edge(first, second, result.transform)):
                poses.append((labels[first], pose))
                yield edge


def _is_within_drift(pose: Floats, other: Floats, path_length: float) -> bool:
    max_distance = LOOPS.translation_margin + LOOPS.translation_drift * path_length
    max_angle = LOOPS.rotation_margin + LOOPS.rotation_drift * path_length
    return bool(np.less(compute_pose_error(pose, other), (max_distance, max_angle)).all())


@dataclass(frozen=True)
class _Joiner:
    matcher: KeyframeMatcher
    graph: PoseGraph
    labels: Indices
    adjacency: sparse.csr_array

    @classmethod
    def create(cls, matcher: KeyframeMatcher, graph: PoseGraph) -> "_Joiner":
        return cls(matcher, graph, graph.label_components(), graph.build_adjacency())

    def is_between_components(self, edge: PoseGraphEdge) -> bool:
        return bool(self.labels[edge.first] != self.labels[edge.second])

    def apply_join(self, edge: PoseGraphEdge) -> PoseGraph:
        return replace(self.graph, poses=self._move_poses(edge), edges=(*self.graph.edges, edge))

    def find_consensus(self, edge: PoseGraphEdge, matches: Sequence[PoseGraphEdge]) -> set[int]:
        """Return the indices of the `matches` that agree with `edge`, up to the possible drift."""
        poses = self._move_poses(edge)
        lengths = csgraph.dijkstra(self.adjacency, False, edge[:2], min_only=True)
        return {
            index
            for index, (first, second, motion, _) in enumerate(matches)
            if _is_within_drift(
                poses[first] @ motion, poses[second], lengths[first] + lengths[second]
            )
        }

    def is_contradicted(self, edge: PoseGraphEdge) -> bool:
        """Return whether the keyframes around `edge` would put surfaces into free space."""
        poses, spacing = self._move_poses(edge), self.matcher.spacing
        lengths = csgraph.dijkstra(self.adjacency, False, edge.second)
        sources = np.flatnonzero(lengths <= JOINS.max_neighbor_path * spacing).tolist()
        is_target = (self.labels == self.labels[edge.first]) & self.matcher.has_keypoints
        targets, verdicts = np.flatnonzero(is_target), []
        for source in sources if len(targets) else ():
            distances = np.linalg.norm(poses[targets, :3, 3] - poses[source, :3, 3], axis=1)
            if distances.min() <= JOINS.max_neighbor_distance * spacing:
                target = targets[distances.argmin()]
                verdicts += self._check_surfaces(target, source, inv(poses[target]) @ poses[source])
        return sum(verdicts) > JOINS.max_contradicted_fraction * len(verdicts)

    def _check_surfaces(self, first: int, second: int, motion: Floats) -> list[bool]:
        """Return whether two keyframes contradict each other, or nothing if they share no view."""
        target, source = (self.matcher.keyframes.get_features(i).surfaces for i in (first, second))
        if not (target and source):
            return []
        points = ops.sample_evenly(source.points, COARSE_POINT_COUNT)
        poses = target.refine_poses(points, motion[None])
        overlap, violation = measure_overlap(source, target, poses)[:, 0]
        is_observed = overlap >= JOINS.min_observed_fraction * (1 - violation)
        return [bool(violation > VERIFICATION.max_violations[-1])] * bool(is_observed)

    def _move_poses(self, edge: PoseGraphEdge) -> Floats:
        """Return all poses after the later of the edge's two components has moved to satisfy it."""
        poses, (first_label, second_label) = self.graph.poses.copy(), self.labels[list(edge[:2])]
        change = poses[edge.first] @ edge.motion @ inv(poses[edge.second])
        is_moved = self.labels == max(first_label, second_label)
        poses[is_moved] = (change if second_label > first_label else inv(change)) @ poses[is_moved]
        return poses


def _find_join(joiner: _Joiner, matches: Iterable[PoseGraphEdge]) -> list[PoseGraphEdge]:
    """Return the consistent matches between two components, the best first, or else none."""
    groups = defaultdict(list)
    for match in filter(joiner.is_between_components, matches):
        groups[frozenset(joiner.labels[list(match[:2])])].append(match)
    joins = (_select_consensus(joiner, g) for g in sorted(groups.values(), key=len, reverse=True))
    return next(filter(None, joins), [])


def _select_consensus(joiner: _Joiner, matches: list[PoseGraphEdge]) -> list[PoseGraphEdge]:
    indices = range(0, len(matches), len(matches) // _MAX_HYPOTHESIS_COUNT + 1)
    inliers = {index: joiner.find_consensus(matches[index], matches) for index in indices}
    ranking = sorted(indices, key=lambda index: -len(inliers[index]))
    remaining = itertools.dropwhile(lambda index: joiner.is_contradicted(matches[index]), ranking)
    if (best := next(remaining, None)) is None:
        return []
    for other in remaining:
        has_support = JOINS.min_match_lead * len(inliers[other]) > len(inliers[best])
        if (
            has_support
            and other not in inliers[best]
            and not joiner.is_contradicted(matches[other])
        ):
            return []
    return [matches[index] for index in (best, *sorted(inliers[best] - {best}))]
