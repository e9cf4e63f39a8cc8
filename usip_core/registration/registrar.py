"""The pose between two raw scans, with no initial guess."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.config import ModelOptions
from usip_core.errors import WarningLog
from usip_core.geometry import compute_pose_error
from usip_core.keypoints.config import KeypointOptions
from usip_core.keypoints.detector import Detector
from usip_core.keypoints.models import KeypointModel
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan, preprocess_cloud
from usip_core.preprocessing.tiling import select_densest_tile, split_into_scans
from usip_core.registration import config
from usip_core.registration import result as reasons
from usip_core.registration.alignment import RegistrationCandidate, ScanFeatures, extract_features
from usip_core.registration.config import VERIFICATION, RegisterKeywords, RegisterOptions
from usip_core.registration.icp import IcpTarget
from usip_core.registration.result import Registration, make_rejection, select_best_registration
from usip_core.runtime.concurrency import run_concurrently
from usip_core.runtime.device import CPU
from usip_core.runtime.weights import WeightsSource

_COARSE_CELL_FACTOR = 1.4  # Scans with a wide baseline match only at a coarser scale.
_ICP_VOXEL_SIZE = 0.2  # cells
_MAX_ICP_VOXEL_SIZE = 0.3  # m
_MAX_ICP_RANGE = 40.0  # m; farther scan lines are too sparse for normals


def create_matching_detector(
    weights: WeightsSource, device: str, options: KeypointOptions
) -> Detector:
    """Return a detector with descriptors."""
    settings = options.select_fields(KeypointOptions).to_dict()
    return Detector(weights=weights, device=device, descriptors=True, **settings)


class Registrar:
    """`register` as an object. `options` are the fields of RegisterOptions, such as `refine`."""

    def __init__(
        self,
        *,
        weights: WeightsSource = ModelOptions.weights,
        device: str = ModelOptions.device,
        **options: Unpack[RegisterKeywords],
    ) -> None:
        self.options, self._warnings = RegisterOptions().replace_fields(options), WarningLog()
        self.detector = create_matching_detector(weights, device, self.options)

    def __call__(self, source: ArrayLike, target: ArrayLike) -> Registration:
        """Return target_from_source for two (N, 3) or wider clouds, in their frames and unit."""
        scans = [preprocess_cloud(xyz, self.options, self._warnings) for xyz in (source, target)]
        if scans[0].frame.unit != scans[1].frame.unit:
            return make_rejection("one scan seems to be in millimeters and the other in meters")
        # Registering every pair of tiles of two merged clouds would take too long.
        if all(scan.frame.is_map for scan in scans):
            scans[0] = select_densest_tile(scans[0])
        rejections = []
        for model in self._iterate_models([scan for scan in scans if not scan.frame.is_map]):
            result = self._register_tiles(model, *scans)
            if result.reason not in (reasons.TOO_FEW_KEYPOINTS, reasons.TOO_FEW_INLIERS):
                return result
            rejections.append(result)
        return rejections[0]

    def _iterate_models(self, scans: list[PreprocessedScan]) -> Iterator[KeypointModel]:
        """Yield the most probable model and scale first."""
        prefers_local = any(scan.frame.cell for scan in scans)
        for name in self.detector.model_names[:: -1 if prefers_local else 1]:
            cells = [self.detector.select_model(scan, name).cell for scan in scans]
            cell = statistics.geometric_mean(cells) if name == "local" else 0.0
            yield self.detector.get_model(name, cell)
            if name == "local" and not self.options.cell:
                yield self.detector.get_model(name, _COARSE_CELL_FACTOR * cell)

    def _register_tiles(
        self, model: KeypointModel, source: PreprocessedScan, target: PreprocessedScan
    ) -> Registration:
        first, second = (functools.partial(_describe_tiles, model, s) for s in (source, target))
        is_cpu = self.detector.device == CPU
        tiles = run_concurrently(first, second) if is_cpu else (first(), second())
        pairs, results, poses = [], [], []
        for (source_tile, features), (target_tile, other) in itertools.product(*tiles):
            pairs.append((source_tile, target_tile))
            results.append(RegistrationCandidate(features, other).verify_pose(self.options.refine))
            motion = target_tile.frame.pose @ results[-1].transform
            poses.append(motion @ np.linalg.inv(source_tile.frame.pose))
        # Tiles overlap, so their poses are compared at the sensor of the smaller cloud.
        if source.frame.is_map:
            poses = [np.linalg.inv(pose) @ target.frame.pose for pose in poses]
        else:
            poses = [pose @ source.frame.pose for pose in poses]
        best, result = select_best_registration(results, poses, model.cell)
        if not pairs:
            return result
        source, target = pairs[best]
        if result and self.options.refine:
            result = _refine_by_icp(source, target, result, model.cell or config.STREET_CELL)
        to_source, to_target = source.frame.input_from_level, target.frame.input_from_level
        return result.change_frames(to_target, np.linalg.inv(to_source), to_source)


def _describe_tiles(
    model: KeypointModel, scan: PreprocessedScan
) -> list[tuple[PreprocessedScan, ScanFeatures]]:
    tiles = [(tile, extract_features(model, tile)) for tile in split_into_scans(scan)]
    for _, (_, surfaces) in tiles:
        assert surfaces
        surfaces.build_indices()
    return tiles


def _refine_by_icp(
    source: PreprocessedScan, target: PreprocessedScan, result: Registration, cell: float
) -> Registration:
    voxel_size = min(_ICP_VOXEL_SIZE * cell, _MAX_ICP_VOXEL_SIZE)
    try:
        icp_target = IcpTarget(_crop_for_icp(target), voxel_size, torch.get_num_threads())
    except ModuleNotFoundError as error:
        error.add_note("Pass refine=False to register without ICP.")
        raise
    pose = icp_target.align_points(_crop_for_icp(source), result.transform)
    distance, angle = compute_pose_error(pose, result.transform)
    if distance < VERIFICATION.max_icp_translation * cell and angle < VERIFICATION.max_icp_rotation:
        return replace(result, transform=pose)
    detail = f"ICP moves the pose by {distance:.2f} m and {angle:.1f} degrees"
    reason = f"{reasons.VERIFICATION_FAILED}: {detail}"
    return make_rejection(reason, result.transform, result.support)


def _crop_for_icp(scan: PreprocessedScan) -> Floats:
    scale = scan.frame.close_range_scale
    min_range = scan.ranges.scale_distances(scale).min_range / scale
    max_range = max(min(scan.ranges.effective_max_range, _MAX_ICP_RANGE), 2 * min_range)
    return ops.crop_by_range(scan.frame.to_level_frame(scan.points), min_range, max_range)[0]


_get_registrar = functools.lru_cache(maxsize=4)(Registrar)


def register(
    source: ArrayLike,
    target: ArrayLike,
    *,
    weights: str | Path = ModelOptions.weights,
    device: str = ModelOptions.device,
    **options: Unpack[RegisterKeywords],
) -> Registration:
    """Return target_from_source for two (N, 3) or wider clouds. The keywords are Registrar's."""
    settings = RegisterOptions().replace_fields(options).to_dict()
    return _get_registrar(weights=weights, device=device, **settings)(source, target)
