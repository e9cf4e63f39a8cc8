"""Shape completion from one noisy depth view, against mirroring and retrieval baselines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from usip_core import ShapeCompleter
from usip_core.arrays import Floats, Indices
from usip_core.completion.partial_shapes import compute_camera_positions, compute_visibility_mask
from usip_core.evaluation.shapes import (
    CompletionTrial,
    average_rows,
    compute_partial_frame,
    compute_squared_error,
)
from usip_core.evaluation.tables import Table
from usip_core.geometry import transform_points
from usip_core.progress import show_progress

VIEW_POINT_COUNTS = (200, 2048)  # maximum per view; about half of a shape's 2,048 are visible
_RANGE_SIGMA = 0.01
_GRID_SIZE = 24
_SHORTLIST_LENGTH = 8


class NearestShapeIndex:
    """Retrieves the training shape nearest to a view, from a shortlist by distance transforms."""

    def __init__(self, shapes: Floats) -> None:
        self._shapes = shapes
        self._squared_distances = np.empty((_GRID_SIZE**3, len(shapes)), np.uint8)
        for index, shape in enumerate(show_progress(shapes, "indexing")):
            counts = np.bincount(_compute_cell_indices(shape), minlength=_GRID_SIZE**3)
            distances = distance_transform_edt(counts.reshape(3 * [_GRID_SIZE]) == 0)
            self._squared_distances[:, index] = distances.ravel().clip(0, 15) ** 2

    def __call__(self, view: Floats) -> Floats:
        cells = _compute_cell_indices(view[: VIEW_POINT_COUNTS[0]])
        costs = self._squared_distances[cells].sum(axis=0, dtype=np.uint16)
        shortlist = self._shapes[costs.argsort()[:_SHORTLIST_LENGTH]]
        return min(shortlist, key=lambda shape: compute_squared_error(view, shape))


def _compute_cell_indices(points: Floats) -> Indices:
    cells = ((points + 1) * _GRID_SIZE / 2).astype(int)
    return np.ravel_multi_index(tuple(cells.T), 3 * [_GRID_SIZE], mode="clip")


def simulate_depth_views(shapes: Floats, max_count: int) -> Iterator[tuple[Floats, Floats]]:
    """Yield the noisy visible and the occluded points of (B, N, 3) shapes, in their frame."""
    rng = np.random.default_rng(len(shapes))
    cameras = compute_camera_positions(torch.from_numpy(rng.random((len(shapes), 3), np.float32)))
    masks = compute_visibility_mask(torch.from_numpy(shapes), cameras).numpy()
    for shape, camera, is_visible in zip(shapes, cameras.numpy(), masks, strict=True):
        view = shape[is_visible][:max_count]
        rays = (view - camera) / np.linalg.norm(view - camera, axis=1, keepdims=True)
        noise = _RANGE_SIGMA * rng.standard_normal((len(view), 1), np.float32)
        yield view + noise * rays, shape[~is_visible]


def score_views(
    completer: ShapeCompleter,
    categories: Mapping[str, Floats],
    index: NearestShapeIndex,
    max_count: int,
) -> tuple[Table, dict[str, list[CompletionTrial]]]:
    """Return each method's errors x 1000 as means of categories, and the completer's trials."""
    rng = np.random.default_rng(0)
    trials: dict[str, list[CompletionTrial]] = defaultdict(list)
    rows: dict[str, dict[str, list[dict[str, float]]]] = defaultdict(lambda: defaultdict(list))
    for category, shapes in show_progress(categories.items(), "completing"):
        views = simulate_depth_views(shapes, max_count)
        for shape, (view, occluded) in zip(shapes, views, strict=True):
            input_pose = compute_partial_frame(view, rng.uniform(0, 2 * np.pi))
            partial = transform_points(input_pose, view)
            results = {"usip": transform_points(np.linalg.inv(input_pose), completer(partial))}
            estimated_pose = completer.find_frame(partial) @ input_pose
            for frame_name, pose in (("our frame", estimated_pose), ("the true frame", np.eye(4))):
                points, inverse = transform_points(pose, view), np.linalg.inv(pose)
                mirrored = points * np.array((1, 1, -1), np.float32)
                for name, result in (("mirroring", mirrored), ("nearest shape", index(points))):
                    results[f"{name}, in {frame_name}"] = transform_points(inverse, result)
            for name, result in results.items():
                rows[name][category].append(_compute_errors(shape, view, occluded, result))
            if len(occluded):
                trials[category].append(CompletionTrial(view, results["usip"], occluded))
    means = {name: list(map(average_rows, groups.values())) for name, groups in rows.items()}
    return {name: average_rows(category_means) for name, category_means in means.items()}, trials


def _compute_errors(
    shape: Floats, view: Floats, occluded: Floats, generated: Floats
) -> dict[str, float]:
    accuracy = compute_squared_error(generated if len(generated) else view, shape)
    coverage = compute_squared_error(occluded if len(occluded) else shape, np.r_[view, generated])
    mean = (accuracy + coverage) / 2
    return {"to the surface": accuracy, "from its hidden part": coverage, "mean": mean}
