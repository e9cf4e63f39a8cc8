"""SLAM's front end: turns tracked scans into the keyframes and odometry edges of a pose graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.linalg import inv

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.keypoints.models import KeypointModel
from usip_core.mapping.dynamic_filter import DynamicPointFilter
from usip_core.mapping.gravity import ForceIntegral, integrate_force
from usip_core.mapping.keyframe_matcher import KeyframeCloud
from usip_core.mapping.keyframe_selection import compute_view_vector
from usip_core.mapping.map_file import Keyframe, KeyframeRecord
from usip_core.mapping.omissions import EMPTY, ScanStatus
from usip_core.mapping.planes import Planes, extract_planes
from usip_core.mapping.record_collector import RecordCollector
from usip_core.mapping.segmentation import TrackedScan
from usip_core.odometry.covariance import propagate_covariance
from usip_core.odometry.imu import ImuBuffer
from usip_core.registration.alignment import extract_features

_MAX_CLOUD_POINT_COUNT = 8000


class AttachedScan(NamedTuple):
    status: ScanStatus
    stamp: int  # ns
    offset: Floats  # 4x4 node_from_scan
    guess: Floats | None  # 4x4 world_from_scan, by the robot's odometry


@dataclass
class Node:
    """A keyframe of the odometry, with the scans from its own up to the next keyframe's."""

    segment: int
    pose: Floats  # 4x4 of its level frame, in the segment's odometry frame
    covariance: Floats  # 6x6 since the segment's previous node, in its own axes
    cloud: KeyframeCloud
    planes: Planes
    force: ForceIntegral = field(default_factory=ForceIntegral)
    scans: list[AttachedScan] = field(default_factory=list)


class SlamNodes(NamedTuple):
    """Each list has one item per node."""

    nodes: list[Node]
    keyframes: list[Keyframe]
    records: list[KeyframeRecord]

    def select_nodes(self, mask: Iterable[bool]) -> "SlamNodes":
        """Return the items for which `mask` is true."""
        rows = [row for row, is_selected in enumerate(mask) if is_selected]
        return SlamNodes._make([items[row] for row in rows] for items in self)


class SlamFrontEnd:
    """Takes tracked scans in order."""

    def __init__(self, imu: ImuBuffer, collector: RecordCollector) -> None:
        import gtsam  # noqa: F401  # Fail before reading the recording, not after.

        self.nodes: list[Node] = []
        self._imu, self._collector, self._filter = imu, collector, DynamicPointFilter()
        self._last: TrackedScan | None = None
        # The last node's view vector, and the odometry's covariance since then.
        self._view, self._covariance = np.zeros(6), np.zeros((6, 6))

    def insert_scan(self, scan: TrackedScan, model: KeypointModel, spacing: float) -> None:
        """Attach the scan to the last node, or make it one if it is `spacing` m away."""
        odometry, last = scan.odometry, self._last
        if last := last if last and last.segment == scan.segment else None:
            translation = (odometry.transform - last.odometry.transform)[:3, 3]
            self._covariance = propagate_covariance(self._covariance, translation)
            self._covariance += scan.step_covariance
            force = integrate_force(self._imu, last.odometry, odometry)
            self.nodes[-1].force = self.nodes[-1].force.add_integral(force)
        else:
            self._filter.flush_window()
        view = compute_view_vector(odometry.sweep_pose, odometry.sweep.points, spacing)
        is_due = not last or np.linalg.norm(view - self._view) >= spacing
        if is_due and self._add_node(scan, model):
            self._view = view
        elif not last:
            scan.input.status.omission_reason = EMPTY
            return
        node, (cloud, stamp, guess, intensity, status) = self.nodes[-1], scan.input
        node.scans.append(AttachedScan(status, stamp, inv(node.pose) @ odometry.transform, guess))
        self._collector.add_tracked_scan(cloud, intensity, odometry)
        self._last = scan

    def finish_nodes(self) -> SlamNodes:
        """Return the nodes, without those and the scans that were omitted after their insertion."""
        for node in self.nodes:
            node.scans = [scan for scan in node.scans if not scan.status.omission_reason]
            # The samples from before the rejection have the same fault.
            node.force = ForceIntegral() if self._imu.rejection else node.force
        nodes = SlamNodes(self.nodes, self._filter.flush_window(), self._collector.finish_records())
        return nodes.select_nodes(bool(node.scans) for node in self.nodes)

    def _add_node(self, scan: TrackedScan, model: KeypointModel) -> bool:
        """Return whether the scan has any keypoints, without which it is no node."""
        submap, voxel_size = scan.get_submap()[0], scan.odometry.sweep.voxel_size
        if not len((features := extract_features(model, submap)).keypoints):
            return False
        pose = scan.compute_level_pose()
        rotation = np.kron(np.eye(2), pose[:3, :3])
        covariance = rotation.T @ self._covariance @ rotation + 1e-8 * np.eye(6)
        enlarged = submap.apply_scale(submap.frame.close_range_scale)
        points = enlarged.get_level_cloud().xyz.numpy() / np.float32(enlarged.frame.scale)
        points = ops.downsample_voxels(points, voxel_size)
        points = as_float32(ops.sample_evenly(points, _MAX_CLOUD_POINT_COUNT))
        cloud, planes = KeyframeCloud(points, voxel_size), extract_planes(points, voxel_size)
        self.nodes.append(Node(scan.segment, pose, covariance, cloud, planes))
        self._filter.add_keyframe(features, pose)
        self._collector.start_record(pose)
        self._covariance = np.zeros((6, 6))
        return True
