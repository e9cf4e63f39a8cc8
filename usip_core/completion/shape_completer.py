"""The public completer of single shapes, which selects the model that suits its input."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import Floats, Indices, as_cloud, is_valid_return
from usip_core.completion import config
from usip_core.completion.config import THRESHOLDS, CompletionConfig, ShapeKeywords, ShapeOptions
from usip_core.completion.hole_completer import HoleCompleter, HoleCompletion, make_y_up_rotation
from usip_core.completion.network import ShapeNetwork
from usip_core.completion.result import CompletedShape
from usip_core.completion.view_completer import ViewAnalysis, ViewCompleter
from usip_core.completion.view_network import ViewNetwork
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.geometry import compute_bounding_sphere, compute_leveling_rotation, parse_axis
from usip_core.preprocessing.config import UP_AXES
from usip_core.runtime.device import CPU, GPU, check_device, enter_inference_mode
from usip_core.runtime.weights import load_for_inference

_HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)

type CompleteHole = Callable[[int, str, bool], HoleCompletion]  # of missing, up and fit


class ShapeCompleter:
    """Predicts what one object lacks, or each object of a table scene, in any frame and unit.

    weights: a file from `usip train completion`, or the name of a shipped model.
    options: any field of ShapeOptions, such as `missing=50, up="z"`.
    """

    def __init__(
        self,
        *,
        weights: str | Path = ModelOptions.weights,
        device: str = ModelOptions.device,
        **options: Unpack[ShapeKeywords],
    ) -> None:
        self.options = ShapeOptions().replace_fields(options)
        check_device(device)
        self.device = GPU if device == "cuda" else CPU  # a GPU's start-up outweighs one shape
        network, self.config = load_for_inference(
            weights, "shapes", CompletionConfig(), ShapeNetwork
        )
        self._holes, self._views = HoleCompleter(network, self.device), None
        if (missing := self.options.missing) and missing not in self._holes.point_counts:
            choices = " or ".join(map(str, self._holes.point_counts))
            raise InputError(f"missing must be {choices} for these weights, got {missing}")
        if (name := self.options.resolve_view_weights(weights)) != "none":
            view_network, _ = load_for_inference(name, "views", CompletionConfig(), ViewNetwork)
            self._views = ViewCompleter(view_network, self.device)

    def __call__(self, partial: ArrayLike, viewpoint: ArrayLike | None = None) -> Floats:
        """Return the (M, 3) missing points of (N, 3+) `partial`, in its frame; none if complete.

        viewpoint: (3,) the position of the camera that saw `partial`. By default it is estimated.
        """
        shapes = self.complete_objects(partial, viewpoint)
        return np.concatenate([shape.generated for shape in shapes])

    def find_frame(self, partial: ArrayLike, viewpoint: ArrayLike | None = None) -> Floats:
        """Return the (4, 4) similarity transform to the network's frame of the largest object."""
        return self.complete_objects(partial, viewpoint)[0].frame

    @enter_inference_mode()
    def complete_objects(
        self, partial: ArrayLike, viewpoint: ArrayLike | None = None
    ) -> list[CompletedShape]:
        """Return the one object of (N, 3+) `partial`, or those of a scene, the largest first."""
        cloud, camera = as_cloud(partial), _parse_viewpoint(viewpoint)
        indices = np.flatnonzero(is_valid_return(cloud))
        order = indices[_shuffle_by_content(cloud[indices])]
        if len(order) < 2 or (cloud[order[0]] == cloud[order[1]]).all():
            raise InputError("a shape needs at least two different points")
        return [
            CompletedShape(np.sort(order[rows]), generated.astype(cloud.dtype), frame)
            for rows, generated, frame in self._complete_points(cloud[order], camera)
        ]

    def _complete_points(self, points: Floats, camera: Floats | None) -> list[CompletedShape]:
        rows, has_up = np.arange(len(points)), self.options.up != "auto"
        # The classifier often confirms the options that the check of ShapeNet's frame has used.
        complete = functools.cache(functools.partial(self._holes, points))
        if self._views is None:
            if camera is not None:
                raise InputError("viewpoint needs a view model; pass view_weights='default'")
            return [CompletedShape(rows, *self._complete_hole(points, complete, None))]
        if camera is None and (result := self._complete_if_canonical(points, complete)):
            return [CompletedShape(rows, result.missing, result.frame)]
        rotation = make_y_up_rotation(self.options.up if has_up else "y")
        rotated = points @ rotation.T.astype(points.dtype) if has_up else points
        camera = None if camera is None else rotation @ camera
        analysis = self._views.analyze_cloud(rotated, camera, has_up)
        *hole_logits, view_logit, scene_logit = analysis.class_logits
        if camera is None and np.logaddexp.reduce(hole_logits) > max(view_logit, scene_logit):
            return [CompletedShape(rows, *self._complete_hole(points, complete, analysis))]
        if scene_logit > view_logit and (shapes := _complete_scene(self._views, rotated, analysis)):
            return [_rotate_back(shape, rotation) for shape in shapes]
        if scene_logit > view_logit + THRESHOLDS.min_scene_logit:
            raise InputError("the cloud is a scene with no object on a table or floor; crop one")
        shape = CompletedShape(rows, *self._views.complete_view(rotated, rotated, analysis))
        return [_rotate_back(shape, rotation)]

    def _complete_if_canonical(
        self, points: Floats, complete: CompleteHole
    ) -> HoleCompletion | None:
        """Return the completion of a part that is certainly in ShapeNet's frame, else None."""
        options, holes = self.options, self._holes
        missing = options.missing or next(iter(holes.point_counts))
        if not self.config.framing_layers or not holes.is_plausibly_canonical(
            points, missing, options.fit
        ):
            return None
        result = complete(missing, options.up.replace("auto", "y"), False)
        is_certain = result.canonical_logit > THRESHOLDS.min_certain_logit
        return result if is_certain and not _has_grown(points, result) else None

    def _complete_hole(
        self, points: Floats, complete: CompleteHole, analysis: ViewAnalysis | None
    ) -> tuple[Floats, Floats]:
        percents, up = list(self._holes.point_counts), self.options.up
        missing, logit = self.options.missing or percents[0], 0.0
        if analysis is not None:
            whole_logit, *logits = analysis.class_logits[: config.VIEW_CLASS]
            logit = float(whole_logit - np.logaddexp.reduce(logits)) + THRESHOLDS.whole_logit_bias
            missing = self.options.missing or _select_missing_percent(logits, percents)
        if up == "auto":
            up = "y" if analysis is None else _select_up_axis(analysis)
        result = complete(missing, up, self.options.fit)
        if result.uses_input_frame and self.config.cues and _has_grown(points, result):
            result = complete(missing, up, True)
        # A complete shape in ShapeNet's frame is centered, so a likely part in it is not complete.
        is_part = result.uses_input_frame and result.canonical_logit > 0
        is_complete = result.completeness_logit + logit > 0 and not is_part
        return result.missing[: 0 if is_complete else None], result.frame


def _has_grown(points: Floats, result: HoleCompletion) -> bool:
    """Return whether generated points lie far outside the input, as after a misjudged frame."""
    center, radius = compute_bounding_sphere(points)
    distance = np.linalg.norm(result.missing - center, axis=1).max()
    return bool(distance > THRESHOLDS.max_hole_growth * radius.item())


def _parse_viewpoint(viewpoint: ArrayLike | None) -> Floats | None:
    if viewpoint is None:
        return None
    try:
        return np.asarray_chkfinite(viewpoint, np.float64).reshape(3)
    except (TypeError, ValueError):
        raise InputError(f"viewpoint must be three finite numbers, got {viewpoint!r}") from None


def _shuffle_by_content(points: Floats) -> Indices:
    """Return a pseudo-random order that depends only on the coordinates, duplicates last."""
    bits = (points.astype(np.float64) + 0.0).view(np.uint64)  # the sum turns -0 into 0
    keys = (bits ^ (bits >> np.uint64(31))) @ _HASH_FACTORS
    order = np.argsort(keys)
    is_first = np.diff(keys[order], prepend=~keys[order[:1]]) != 0
    return np.concatenate([order[is_first], order[~is_first]])


def _select_missing_percent(logits: list[float], percents: list[int]) -> int:
    """Return the first of `percents`, unless another is much likelier."""
    by_percent = dict(zip(config.HOLE_PERCENTS[1:], logits, strict=True))
    scores = [by_percent.get(percent, -np.inf) for percent in percents]
    scores[0] += THRESHOLDS.min_larger_hole_logit
    return percents[int(np.argmax(scores))]


def _select_up_axis(analysis: ViewAnalysis) -> str:
    """Return the axis that nearly all pose hypotheses are nearest to, or else y."""
    nearest = (analysis.ups @ np.array([parse_axis(name) for name in UP_AXES]).T).argmax(axis=1)
    probabilities = np.bincount(nearest, analysis.up_probabilities)
    is_certain = probabilities.max() > THRESHOLDS.min_up_probability
    return UP_AXES[probabilities.argmax()] if is_certain else "y"


def _complete_scene(
    completer: ViewCompleter, points: Floats, analysis: ViewAnalysis
) -> list[CompletedShape]:
    from usip_core.completion.segmentation import segment_scene

    shapes = []
    for indices, up, support_height in segment_scene(points, analysis.camera, analysis.ups[0]):
        rotation = compute_leveling_rotation(up)[[1, 2, 0]]
        scene = points @ rotation.T
        view = completer.analyze_cloud(scene[indices], rotation @ analysis.camera, True)
        generated, frame = completer.complete_view(scene[indices], scene, view, is_level=True)
        min_height = support_height - THRESHOLDS.min_free_depth * view.radius
        shape = CompletedShape(indices, generated[generated[:, 1] > min_height], frame)
        shapes.append(_rotate_back(shape, rotation))
    return shapes


def _rotate_back(shape: CompletedShape, rotation: Floats) -> CompletedShape:
    """Return the `shape` of a cloud that was rotated by (3, 3) `rotation`, in its former frame."""
    frame = np.c_[shape.frame[:, :3] @ rotation, shape.frame[:, 3]]
    return CompletedShape(shape.indices, shape.generated @ rotation, frame)
