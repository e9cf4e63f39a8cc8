"""Measures the motion between two keyframes: place recognition, keypoint registration and GICP."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Mask
from usip_core.geometry import compute_pose_error
from usip_core.mapping.config import LOOPS
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.place_index import PlaceIndex
from usip_core.mapping.pose_graph import PoseGraphEdge
from usip_core.registration.alignment import RegistrationCandidate
from usip_core.registration.icp import IcpSource, IcpTarget

_CANDIDATE_COUNT = 3
_TRANSLATION_SIGMA = 0.1  # voxels
_ROTATION_SIGMA = 0.003  # rad


class KeyframeCloud(NamedTuple):
    points: Floats  # (N, 3) in m, in the keyframe's level frame
    voxel_size: float


@dataclass(frozen=True)
class KeyframeMatcher:
    """Its indices are those of the pose graph's nodes. A node may have no keypoints or points."""

    keyframes: KeypointMap
    clouds: Sequence[KeyframeCloud]
    spacing: float  # m

    @functools.cached_property
    def has_keypoints(self) -> Mask:
        """(G,) whether each node can be registered."""
        return np.diff(self.keyframes.starts) > 0

    @functools.cached_property
    def _index(self) -> PlaceIndex:
        return PlaceIndex(self.keyframes)

    def find_candidates(
        self, second: int, is_candidate: Mask, extra_indices: Iterable[int] = ()
    ) -> list[tuple[int, RegistrationCandidate]]:
        """Return the nodes most similar to `second`, and `extra_indices`, by descending support."""
        is_candidate = is_candidate & self.has_keypoints[: len(is_candidate)]
        if not (is_candidate.any() and self.has_keypoints[second]):
            return []
        similar = self._index.search_by_keyframe(second, is_candidate, _CANDIDATE_COUNT)
        query = self.keyframes.get_features(second)
        candidates = [
            (first, RegistrationCandidate(query, self.keyframes.get_features(first)))
            for first in dict.fromkeys([*similar.tolist(), *extra_indices])
        ]
        return sorted(candidates, key=lambda pair: -pair[1].unverified_result.support)

    def measure_edge(self, first: int, second: int, guess: Floats) -> PoseGraphEdge | None:
        """Return None unless GICP converges near the 4x4 `guess`, with no degenerate direction."""
        points, voxel_size = self.clouds[first]
        source = IcpSource(self.clouds[second].points, voxel_size, np.eye(3)[2])
        result = IcpTarget(points, voxel_size).align_source(source, guess, is_coarse=True)
        limits = LOOPS.max_icp_translation * voxel_size, LOOPS.max_icp_rotation
        has_diverged = np.greater(compute_pose_error(result.pose, guess), limits).any()
        if has_diverged or result.overlap < LOOPS.min_overlap or len(result.degenerate_directions):
            return None
        sigmas = np.repeat([_TRANSLATION_SIGMA * voxel_size, _ROTATION_SIGMA], 3)
        return PoseGraphEdge(first, second, result.pose, np.diag(sigmas**2))
