"""Connects nodes to their stage graph. It imports torch."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from std_msgs.msg import Header

from usip_core.errors import InputError
from usip_core.io.recordings.scans import Scan
from usip_core.pipeline.graph import StageGraph, warm_up_stages
from usip_core.pipeline.stage import Stage
from usip_core.pipeline.stages import (
    ClearingStage,
    GlobalRegistrationStage,
    ObstacleStage,
    create_stages,
)
from usip_core.runtime.weights import get_license_terms
from usip_ros.host.imu_input import ImuInput
from usip_ros.host.nodes import LocalizerNode, ScanNode
from usip_ros.host.tf import TfLookup
from usip_ros.outputs.messages import make_header
from usip_ros.outputs.obstacles import SelectedPointPublisher


class NodeGroup:
    """Nodes with the same `base_frame` and `sensor_frame`, which share one stage graph.

    obstacle_node: the node of the process that publishes the obstacles; it may be in another group.
    """

    def __init__(
        self, nodes: list[ScanNode], lookup: TfLookup, imu: ImuInput | None, obstacle_node: ScanNode
    ) -> None:
        self.nodes, self._lookup, self._imu = nodes, lookup, imu
        self._odometry_nodes = [node for node in nodes if node.robot_odometry]
        self._obstacle_node = obstacle_node if obstacle_node in nodes else None
        self._obstacle_options = obstacle_node.obstacle_options.current
        torch.set_num_threads(max(node.node_options.current.threads for node in nodes))
        self._models = {node: node.load_model() for node in nodes}
        warm_up_stages(self._create_stages())
        self.graph = StageGraph(self._create_stages())
        for node in nodes:
            self._log_model(node)
            callback = functools.partial(_publish_result, node)
            self.graph.add_result_callback(node.stage_names[0], callback)
        for node in self._odometry_nodes if "odometry" in self.graph.stages else ():
            self.graph.add_result_callback("odometry", node.handle_odometry)
        self._optional_outputs = {
            name: SelectedPointPublisher(obstacle_node, f"usip/{name}")
            for name in ("obstacles", "clearing")
            if name in self.graph.stages
        }
        for name, output in self._optional_outputs.items():
            self.graph.add_result_callback(name, output.publish_points)
        for tracker, localizer in itertools.permutations(nodes, 2):
            if isinstance(localizer, LocalizerNode) and getattr(tracker, "tracks_frame", None):
                tracker.tracks_frame.broadcaster = localizer.broadcaster

    def submit_scan(self, scan: Scan, header: Header, receive_time: float) -> None:
        """Start the stages on `scan`. Their threads publish the results and record the outcome."""
        self._apply_parameters()
        frames = self.nodes[0].node_options.current
        options = [model.options for model in self._models.values()]
        up = origin = guess = None
        # An explicit option takes precedence over TF.
        if frames.base_frame and all(o.up == "auto" for o in options):
            up = self._lookup.lookup_pose(frames.base_frame, header)[:3, 2]
        if frames.sensor_frame and all(o.origin == "auto" for o in options):
            origin = self._lookup.lookup_pose(frames.sensor_frame, header)[:3, 3]
        for node in self.nodes:
            if node.robot_odometry and guess is None:
                guess = node.robot_odometry.lookup_pose(header)
            if isinstance(node, LocalizerNode) and node.pose_requests:
                self._apply_pose_request(node, header)
        outputs = self._optional_outputs.items()
        self.graph.paused_names = {name for name, output in outputs if not output.has_subscribers}
        futures = self.graph.submit_scan(self._attach_imu(scan), up, origin, guess)
        for node in self.nodes:
            callback = functools.partial(node.record_outcome, receive_time)
            futures[node.stage_names[0]].add_done_callback(callback)

    def _create_stages(self) -> list[Stage[Any]]:
        stages = create_stages(self._models.values())
        if node := self._obstacle_node:
            options = self._models[node].options
            stages += ObstacleStage(options, self._obstacle_options), ClearingStage(options)
        return stages

    def _attach_imu(self, scan: Scan) -> Scan:
        if not self._imu:
            return scan
        samples = self._imu.take_samples(scan)
        for node in self._odometry_nodes:
            node.set_warning("imu", self._imu.warning)
        return dataclasses.replace(scan, imu=samples)

    def _apply_pose_request(self, node: LocalizerNode, header: Header) -> None:
        if (hint := node.pose_requests.pop()) is None:
            self.graph.relocalize()
            return
        try:
            self.graph.hint(node.convert_hint(hint, header))
        except InputError as error:
            node.get_logger().warning(f"initialpose is ignored: {error}")

    def _apply_parameters(self) -> None:
        for node, model in self._models.items():
            if (options := node.model_options.current) != model.options:
                self._models[node] = model.with_options(options)
                self.graph.set_stages(self._create_stages())
        if self._obstacle_node:
            obstacle_options = self._obstacle_node.obstacle_options.current
            if obstacle_options != self._obstacle_options:
                self._obstacle_options = obstacle_options
                self.graph.set_stages(self._create_stages())
        # A stage that two nodes share gets the larger count.
        counts = sorted((n.node_options.current.threads, n.stage_names) for n in self.nodes)
        self.graph.thread_counts = {name: count for count, names in counts for name in names}

    def _log_model(self, node: ScanNode) -> None:
        model, stage = self._models[node], self.graph.stages.get("global_registration")
        files = getattr(model, "detector", model).weight_files
        if isinstance(stage, GlobalRegistrationStage) and "odometry" in node.stage_names:
            files = files | stage.detector.weight_files
        node.get_logger().info(model.device_choice)
        for kind, file in files.items():
            node.get_logger().info(f"{kind} weights {file.path}: {get_license_terms(file, kind)}")


def _publish_result(node: ScanNode, scan: Scan, result: Any) -> None:
    node.publish_result(make_header(scan), scan.points, result)
