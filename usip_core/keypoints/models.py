"""The street and local keypoint models, between which `Detector` selects."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usip_core import ops
from usip_core.keypoints.config import THRESHOLDS, DetectorOptions, LocalConfig
from usip_core.keypoints.corridor_score import compute_corridor_score
from usip_core.keypoints.descriptor import DescriptorNetwork, extract_polar_patches
from usip_core.keypoints.keypoints import Keypoints
from usip_core.keypoints.local_graph import build_local_graph
from usip_core.keypoints.local_network import LocalNetwork
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.selection import (
    SelectionLimits,
    reject_flat_nodes,
    select_keypoints,
    select_proposals,
    select_refined_proposals,
)
from usip_core.keypoints.views import View, compute_point_attributes, sample_view
from usip_core.preprocessing.preprocessed_scan import (
    LevelCloud,
    PreprocessedScan,
    preprocess_example_scan,
)
from usip_core.runtime.device_function import DeviceFunction, DeviceSelfTest, copy_to_device
from usip_core.runtime.weights import TensorFile

_LOCAL_LIMITS = SelectionLimits(
    nms_radius=THRESHOLDS.local_nms_radius, max_cloud_distance=THRESHOLDS.local_max_cloud_distance
)
_MATCHING_LIMITS = _LOCAL_LIMITS._replace(
    nms_radius=THRESHOLDS.local_matching_nms_radius, is_for_matching=True
)


class KeypointTensors(NamedTuple):
    """The fields of `Keypoints`, padded with NaN rows. Without descriptors, two are empty."""

    xyz: Tensor
    sigma: Tensor
    descriptors: Tensor
    corridor: Tensor

    def to_keypoints(self) -> Keypoints:
        """Return the rows that are not padding. The tensors must be on the CPU."""
        optional = (self.descriptors.numpy(), float(self.corridor)) if len(self.corridor) else ()
        padded = Keypoints(self.xyz.numpy(), self.sigma.numpy(), *optional)
        return padded.select_rows(~self.xyz[:, 0].isnan().numpy())


KeypointFunction = DeviceFunction[LevelCloud, SelectionLimits, KeypointTensors]


@dataclass(frozen=True)
class StreetModel:
    """USIP on the points above the ground, at a fixed metric scale."""

    name = "street"
    is_local = False
    cell = 0.0  # the value that `Keypoints` and map files report for this model
    function: KeypointFunction
    options: DetectorOptions
    weight_files: dict[str, TensorFile]  # by kind

    def detect_keypoints(
        self, scan: PreprocessedScan, max_keypoints: int | None = None
    ) -> Keypoints:
        """Return the keypoints within range, in the scan's level frame."""
        options = self.options.scale_distances(scan.frame.scale)
        count = max_keypoints or options.max_keypoints
        limits = SelectionLimits(count, options.nms_radius, options.max_cloud_distance)
        return self.function(scan.get_level_cloud, limits).to_keypoints()

    def detect_in_input_frame(self, scan: PreprocessedScan) -> Keypoints:
        """Return the keypoints in the input frame and unit. A close-range scan is enlarged."""
        enlarged = scan.apply_scale(scan.frame.close_range_scale)
        return self.detect_keypoints(enlarged).to_input_frame(enlarged.frame)


@dataclass(frozen=True)
class LocalModel:
    """The rotation-equivariant network on local 3D shape, at the scale `cell`."""

    name = "local"
    is_local = True
    function: KeypointFunction
    options: DetectorOptions
    weight_files: dict[str, TensorFile]  # by kind
    cell: float  # m
    config: LocalConfig

    def detect_keypoints(
        self, scan: PreprocessedScan, max_keypoints: int | None = None
    ) -> Keypoints:
        """Return the first stage's keypoints within range, in the scan's level frame."""
        count = max_keypoints or self.options.max_keypoints
        return self._run_network(scan, _MATCHING_LIMITS._replace(max_keypoints=count))

    def detect_in_input_frame(self, scan: PreprocessedScan) -> Keypoints:
        """Return the distinctive keypoints after refinement, in the input frame and unit."""
        cell = self.options.cell or self.config.select_detection_cell(self.cell)
        limits = _LOCAL_LIMITS._replace(max_keypoints=self.options.max_keypoints)
        return replace(self, cell=cell)._run_network(scan, limits).to_input_frame(scan.frame)

    def _run_network(self, scan: PreprocessedScan, limits: SelectionLimits) -> Keypoints:
        enlarged = scan.apply_scale(scan.frame.close_range_scale)

        def get_cloud_in_cells(device: torch.device) -> LevelCloud:
            cloud = enlarged.get_level_cloud(device)
            return cloud._replace(xyz=cloud.xyz / (self.cell * enlarged.frame.scale))

        distances: dict[str, Any] = {}
        for name in ("nms_radius", "max_cloud_distance"):
            # A distance that the user has set keeps its meaning in meters.
            if (distance := getattr(self.options, name)) != getattr(DetectorOptions, name):
                distances[name] = distance / self.cell
        result = self.function(get_cloud_in_cells, limits._replace(**distances)).to_keypoints()
        descriptors, cell = result.descriptors if self.options.descriptors else None, self.cell
        return Keypoints(result.xyz * cell, result.sigma * cell, descriptors, cell=cell)


type KeypointModel = StreetModel | LocalModel


def infer_street_keypoints(
    detector: DetectorNetwork,
    descriptor: DescriptorNetwork | None,
    cloud: LevelCloud,
    limits: SelectionLimits,
) -> KeypointTensors:
    """Return the street model's keypoints, in meters in the level frame."""
    view = sample_view(compute_point_attributes(cloud, detector.config), detector.config)
    xyz, sigma, _ = select_keypoints(detector, view, limits)
    if descriptor is None:
        return KeypointTensors(xyz, sigma, sigma[:0], sigma[:0])
    descriptors = descriptor(extract_polar_patches(view, xyz, descriptor.config))
    return KeypointTensors(xyz, sigma, descriptors, compute_corridor_score(view)[None])


def infer_local_keypoints(
    network: LocalNetwork, cloud: LevelCloud, limits: SelectionLimits
) -> KeypointTensors:
    """Return the local model's keypoints. `cloud`, `limits` and the result are in cells."""
    config, points = network.config, cloud.xyz
    if not len(points):
        return KeypointTensors(
            points, cloud.height, points.new_zeros(0, config.size), points.new_zeros(1)
        )
    if is_refined := config.refiner.candidates and not limits.is_for_matching:
        points = ops.downsample_voxels(points, config.patch_voxel_size)
    nodes, descriptors = network(graph := build_local_graph(points, config))
    nodes = nodes if limits.is_for_matching else reject_flat_nodes(nodes)
    if is_refined:
        selected = select_refined_proposals(network.refiner, nodes, points, limits, descriptors)
    else:
        view = View(graph.points[:, :3].contiguous(), graph.points[:, 3:], graph.nodes)
        selected = select_proposals(nodes.pooled._replace(features=descriptors), view, limits)
    return KeypointTensors(*selected, points.new_zeros(1))


def create_street_function(
    detector: DetectorNetwork, descriptor: DescriptorNetwork | None, device: str, precision: str
) -> KeypointFunction:
    """Return `infer_street_keypoints` with copies of the networks on the selected device."""

    def bind_networks(target: torch.device) -> Callable[..., KeypointTensors]:
        detector_copy = copy_to_device(detector, target, precision == "auto")
        descriptor_copy = descriptor and copy_to_device(descriptor, target)
        return functools.partial(infer_street_keypoints, detector_copy, descriptor_copy)

    self_test = _make_self_test(SelectionLimits())
    return DeviceFunction(bind_networks, device, self_test, detector.config.has_fixed_shapes)


def create_local_function(network: LocalNetwork, device: str) -> KeypointFunction:
    """Return `infer_local_keypoints` with a copy of `network` on the selected device."""
    return DeviceFunction(
        lambda target: functools.partial(infer_local_keypoints, copy_to_device(network, target)),
        device,
        _make_self_test(_LOCAL_LIMITS),
    )


def _make_self_test(limits: SelectionLimits) -> DeviceSelfTest:
    make_inputs = preprocess_example_scan().get_level_cloud
    return DeviceSelfTest(make_inputs, limits, lambda result: result.to_keypoints().xyz)
