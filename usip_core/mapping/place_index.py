"""Place recognition: VLAD over the keypoint descriptors of each keyframe."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from usip_core.arrays import Floats, Indices, Mask
from usip_core.mapping.map_file import KeypointMap
from usip_core.runtime.device import enter_inference_mode

_WORD_COUNT = 32
_SAMPLE_COUNT = 20_000
_KMEANS_ITERATIONS = 8


class PlaceIndex:
    """An exhaustive index. It is built on loading, so the map format does not depend on it."""

    @enter_inference_mode()
    def __init__(self, keypoint_map: KeypointMap) -> None:
        rows = np.random.default_rng(0).integers(len(keypoint_map.xyz), size=_SAMPLE_COUNT)
        sample = torch.from_numpy(keypoint_map.get_descriptors(rows))
        self._words = sample[:_WORD_COUNT]
        for _ in range(_KMEANS_ITERATIONS):
            assignments = self._assign_words(sample)
            self._words = assignments.T @ sample / assignments.sum(dim=0)[:, None].clamp(min=1)
        self._max_keypoint_count = np.diff(keypoint_map.starts).max()
        spans = itertools.pairwise(keypoint_map.starts)
        descriptors = (keypoint_map.get_descriptors(slice(*span)) for span in spans)
        self._vectors = torch.stack(list(map(self._compute_vlad, descriptors)))

    @enter_inference_mode()
    def search_by_descriptors(self, descriptors: Floats, count: int) -> Indices:
        """Return the `count` most similar keyframes for (K, D) descriptors, both best first."""
        similarity = self._vectors @ self._compute_vlad(descriptors[: self._max_keypoint_count])
        return similarity.topk(min(count, len(similarity))).indices.numpy()

    @enter_inference_mode()
    def search_by_keyframe(self, index: int, is_candidate: Mask, count: int) -> Indices:
        """Return up to `count` candidate keyframes, most similar to keyframe `index` first."""
        candidates = np.flatnonzero(is_candidate)
        similarity = (self._vectors[candidates] @ self._vectors[index]).numpy()
        return candidates[np.argsort(-similarity)[:count]]

    def _assign_words(self, descriptors: Tensor) -> Tensor:
        scores = descriptors @ self._words.T - self._words.square().sum(dim=1) / 2
        return functional.one_hot(scores.argmax(dim=1), _WORD_COUNT).float()

    def _compute_vlad(self, descriptors: Floats) -> Tensor:
        assignments = self._assign_words(rows := torch.from_numpy(descriptors))
        residuals = assignments.T @ rows - assignments.sum(dim=0)[:, None] * self._words
        # Power normalization keeps bursts of similar keypoints, as on a wall, from dominating.
        residuals /= (residuals.norm(dim=1, keepdim=True) + 1e-6).sqrt()
        return functional.normalize(residuals.flatten(), dim=0)
