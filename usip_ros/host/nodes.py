"""The nodes that process scans. Each has its own name, parameters, outputs and diagnostics."""

import time
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.node import Node
from rclpy.parameter import Parameter
from std_msgs.msg import Header
from std_srvs.srv import Trigger

import usip_core
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.config import Config, ModelOptions
from usip_core.errors import InputError, format_error
from usip_core.grids import OccupancyGrid
from usip_core.io.formats.grid_files import read_grid
from usip_core.io.paths import expand_user_path
from usip_core.io.recordings.scans import Scan
from usip_core.keypoints.config import DetectorOptions
from usip_core.localization.config import LocalizerOptions
from usip_core.mapping.grid_config import GridOptions
from usip_core.messages.keypoints import KeypointPublisher
from usip_core.messages.objects import ObjectPublisher
from usip_core.messages.odometry import OdometryPublisher
from usip_core.messages.tracks import TrackPublisher
from usip_core.objects.config import CompleterOptions, TableOptions
from usip_core.preprocessing.config import ObstacleOptions, ScanOptions
from usip_core.tracking.config import TrackerOptions
from usip_core.tracking.transform import transform_tracks
from usip_ros.host.config import LocalizerNodeOptions, NodeOptions, TrackerNodeOptions
from usip_ros.host.diagnostics import OK, WARN, Diagnostics, create_steady_timer, join_statuses
from usip_ros.host.parameters import ParameterGroup
from usip_ros.host.pose_broadcast import PoseBroadcaster
from usip_ros.host.robot_odometry import RobotOdometry
from usip_ros.host.tf import TfLookup
from usip_ros.host.tracks_frame import TracksFrame
from usip_ros.outputs.grids import GridPublisher
from usip_ros.outputs.messages import NodeSink, decode_pose_message, make_header
from usip_ros.outputs.poses import PosePublisher

_DEFAULT_BASE_FRAME = "base_link"  # REP 105
_MAX_GRID_CELL_COUNT = 50_000_000  # of the bounding box; each takes a byte of one DDS message
_LOG_INTERVAL = 30.0  # s between the log lines of a warning that comes and goes


class ScanNode(Node, ABC):
    name: ClassVar[str]
    stage_names: ClassVar[tuple[str, ...]]  # the one whose output it publishes, then its inputs
    model_name: ClassVar[str]  # a class of usip_core, which imports torch on first use
    default_options: ClassVar[ScanOptions]
    default_load_options: ClassVar[Config] = ModelOptions()

    def __init__(self, overrides: list[Parameter], lookup: TfLookup) -> None:
        super().__init__(self.name, parameter_overrides=overrides)
        self.load_options: Any = ParameterGroup(self, self.default_load_options).current
        self.node_options = ParameterGroup(self, NodeOptions())
        self.model_options = ParameterGroup(self, self.default_options)
        self.obstacle_options = ParameterGroup(self, ObstacleOptions())
        self.subscription_status = OK, "warming up"
        self._warnings: dict[str, str] = {}  # by subject
        self._next_log_times: dict[str, float] = {}
        self._restart_key: tuple[str, int] | None = None
        self.diagnostics = Diagnostics(self, self.get_status)
        self.robot_odometry: RobotOdometry | None = None
        for name in ("base_frame", "sensor_frame"):
            if getattr(self.node_options.current, name):
                lookup.start_listener(self, name)
        self._create_interfaces(lookup)

    def get_status(self) -> tuple[bytes, str]:
        """Return the level and message for /diagnostics."""
        warnings = [(WARN, text) for text in list(self._warnings.values()) if text]
        return join_statuses([self.subscription_status, *warnings])

    def set_warning(self, subject: str, text: str) -> None:
        """Report `text` in the diagnostics until "" is set for `subject`. Its onset is logged."""
        is_onset = text and not self._warnings.get(subject)
        if is_onset and time.monotonic() >= self._next_log_times.get(subject, 0.0):
            self._next_log_times[subject] = time.monotonic() + _LOG_INTERVAL
            self.get_logger().warning(text)
        self._warnings[subject] = text

    def handle_odometry(self, scan: Scan, odometry: Any) -> None:
        """Report a restart and the warnings of an odometry result, such as a rejected IMU."""
        if odometry is None:  # a tracker on its own takes the robot's odometry
            return
        self._warnings["odometry"] = "; ".join(odometry.warnings)
        # A repeated scan repeats its result.
        if odometry.is_restart and self._restart_key != (key := (scan.frame_id, scan.stamp)):
            self._restart_key = key
            text = (
                f"the odometry restarted at stamp {scan.stamp / NANOSECONDS_PER_SECOND:.3f} s in "
                f"'{scan.frame_id}', so its earlier poses are unrelated"
            )
            self.diagnostics.record_fault("restarts", text)
            self.get_logger().warning(text, throttle_duration_sec=5.0)

    def load_model(self) -> Any:
        """Return the node's model, with the current parameters."""
        keywords = self.load_options.to_dict() | self.model_options.current.to_dict()
        return getattr(usip_core, self.model_name)(**keywords)

    def record_outcome(self, receive_time: float | None, future: Future[Any]) -> None:
        """Count a scan as dropped, as rejected or, given its `receive_time`, as processed."""
        if future.cancelled():
            self.diagnostics.record_fault("dropped", "scans arrive faster than they are processed")
        elif error := future.exception():
            self.reject_scan(error)
        elif receive_time is not None:
            self.diagnostics.record_processed(receive_time)

    def reject_scan(self, error: BaseException) -> None:
        """Count a scan as rejected, which sets the status to ERROR."""
        reason = str(error) if isinstance(error, InputError) else format_error(repr(error))
        self.diagnostics.record_fault("rejected", reason)
        self.get_logger().error(f"scan rejected: {reason}", throttle_duration_sec=5.0)

    @abstractmethod
    def publish_result(self, header: Header, points: Floats, result: Any) -> None:
        """Publish the stage's output for the scan of (N, 3) `points`, in that stage's thread."""

    @abstractmethod
    def _create_interfaces(self, lookup: TfLookup) -> None: ...


class DetectorNode(ScanNode):
    name = "detector"
    stage_names = ("keypoints",)
    model_name = "Detector"
    default_options = DetectorOptions()

    def _create_interfaces(self, lookup: TfLookup) -> None:
        self._output = KeypointPublisher(NodeSink(self))

    def publish_result(self, header: Header, points: Floats, result: Any) -> None:
        self._output.publish_keypoints(header, result)


class CompletionNode(ScanNode):
    name = "completion"
    stage_names = ("objects", "detections")
    model_name = "ObjectDetector"
    default_options = CompleterOptions()

    def _create_interfaces(self, lookup: TfLookup) -> None:
        self._output = ObjectPublisher(NodeSink(self))
        self._table_options = ParameterGroup(self, TableOptions())

    def publish_result(self, header: Header, points: Floats, result: Any) -> None:
        self._output.publish_objects(header, points, result, self._table_options.current.whole_scan)


class TrackerNode(ScanNode):
    name = "tracker"
    stage_names = ("tracks", "detections", "odometry")
    model_name = "Tracker"
    default_options = TrackerOptions()

    def _create_interfaces(self, lookup: TfLookup) -> None:
        self._output, self.robot_odometry = (
            TrackPublisher(NodeSink(self)),
            RobotOdometry(self, lookup),
        )
        name = ParameterGroup(self, TrackerNodeOptions()).current.tracks_frame
        if name and self.model_options.current.unit not in ("auto", "m"):
            raise InputError("tracks_frame needs scans in meters, as TF does")
        self.tracks_frame = TracksFrame(self, lookup, self.robot_odometry, name) if name else None

    def load_model(self) -> Any:
        tracker = super().load_model()
        self._labels = tracker.labels
        return tracker

    def handle_odometry(self, scan: Scan, odometry: Any) -> None:
        super().handle_odometry(scan, odometry)
        if self.tracks_frame and odometry:
            self.tracks_frame.lidar_poses.add_pose(scan.stamp, odometry.transform)

    def publish_result(self, header: Header, points: Floats, result: Any) -> None:
        if self.tracks_frame:
            try:
                pose = self.tracks_frame.find_scan_pose(header)
            except InputError as error:
                self.set_warning("tracks_frame", f"the tracks are not published: {error}")
                return
            self.set_warning("tracks_frame", "")
            header = Header(stamp=header.stamp, frame_id=self.tracks_frame.name)
            points, result = transform_tracks(pose, points, result)
        self._output.publish_tracks(header, points, result, self._labels)


class LocalizerNode(ScanNode):
    name = "localizer"
    stage_names = ("pose", "odometry")
    default_options = LocalizerOptions()
    default_load_options = LocalizerNodeOptions()

    def _create_interfaces(self, lookup: TfLookup) -> None:
        options, self._rejection_reason, self._lookup = self.load_options, "", lookup
        if not options.map:
            raise InputError("set the parameter 'map' to a file from `usip map`")
        self.pose_requests: deque[Floats | None] = deque(maxlen=1)  # a hint, or None to relocalize
        self._output = PosePublisher(self, options.map_frame)
        self._odometry_output = OdometryPublisher(NodeSink(self))
        base_frame = self.node_options.current.base_frame
        self.broadcaster = PoseBroadcaster(self, lookup, options, base_frame)
        self._grid_output = GridPublisher(self, options.map_frame)
        if options.grid:
            grid = read_grid(expand_user_path(options.grid))
            self._grid_output.build_grid = lambda: grid
        create_steady_timer(self, 0.5, self._poll_grid)
        self.robot_odometry = RobotOdometry(self, lookup)
        self.create_service(Trigger, "usip/relocalize", self._handle_relocalize)
        # A node that publishes its poses to Nav2 would receive each of them as a hint.
        if self.resolve_topic_name("usip/pose") != self.resolve_topic_name("initialpose"):
            self.create_subscription(PoseWithCovarianceStamped, "initialpose", self._on_hint, 1)

    def get_status(self) -> tuple[bytes, str]:
        if self._rejection_reason and self.subscription_status[0] == OK:
            lost_status = WARN, f"lost, not localized: {self._rejection_reason}"
            return join_statuses([lost_status, super().get_status()])
        return super().get_status()

    def load_model(self) -> Any:
        from usip_core.mapping.map_file import read_map
        from usip_core.pipeline.stages import check_map_license

        keypoint_map, options = read_map(self.load_options.map), self.model_options.current
        check_map_license(keypoint_map.weights, self.load_options.weights)
        self._mount = keypoint_map.mount
        self._output.publish_map(keypoint_map.build_keypoint_cloud())
        if not self.load_options.grid:
            self._grid_output.build_grid = partial(self._build_grid, keypoint_map)
        device = self.load_options.device
        return usip_core.Localizer(keypoint_map, device=device, **options.to_dict())

    def publish_result(self, header: Header, points: Floats, result: Any) -> None:
        map_from_scan, self._rejection_reason = result.transform @ self._mount, result.reason
        self._output.publish_pose(header, result, map_from_scan)
        if odometry := getattr(result, "odometry", None):
            self._odometry_output.publish_odometry(header, odometry)
        self.broadcaster.handle_pose(header, map_from_scan if result else None, odometry)
        if not result:
            self.get_logger().warning(f"not localized: {result.reason}", throttle_duration_sec=10.0)

    def handle_odometry(self, scan: Scan, odometry: Any) -> None:
        super().handle_odometry(scan, odometry)
        if odometry:
            self.broadcaster.handle_odometry(make_header(scan), odometry)

    def convert_hint(self, map_from_base: Floats, header: Header) -> Floats:
        """Return the 4x4 pose of the map's body frame, given that of the base frame.

        If neither a parameter nor TF identifies a base frame, it is the map's body frame.
        """
        base_frame = self.node_options.current.base_frame
        if not base_frame and self.load_options.broadcast_odom:
            base_frame = header.frame_id
        if not base_frame and not self._lookup.has_transform(_DEFAULT_BASE_FRAME, header.frame_id):
            return map_from_base
        base_frame = base_frame or _DEFAULT_BASE_FRAME
        base_from_scan = self._lookup.lookup_mounting(self, base_frame, header.frame_id)
        return np.asarray(map_from_base @ base_from_scan @ np.linalg.inv(self._mount))

    def _build_grid(self, keypoint_map: Any) -> OccupancyGrid:
        from usip_core.mapping.occupancy_grid import build_occupancy_grid, fit_resolution

        obstacles = self.obstacle_options.current
        options = GridOptions(
            fit_resolution(keypoint_map, GridOptions(), _MAX_GRID_CELL_COUNT),
            obstacles.min_obstacle_height,
            obstacles.max_obstacle_height or GridOptions.max_height,
        )
        return build_occupancy_grid(keypoint_map, options)

    def _poll_grid(self) -> None:
        self._grid_output.poll_subscribers()
        self.set_warning("grid", self._grid_output.error)

    def _handle_relocalize(self, _: Any, response: Trigger.Response) -> Trigger.Response:
        self.pose_requests.append(None)
        response.success, response.message = True, "the next scan gets a global localization"
        return response

    def _on_hint(self, hint: PoseWithCovarianceStamped) -> None:
        frame, map_frame = hint.header.frame_id, self.load_options.map_frame
        try:
            if frame.lstrip("/") not in ("", map_frame):
                raise InputError(f"its frame_id is '{frame}', expected '{map_frame}'")
            self.pose_requests.append(decode_pose_message(hint.pose.pose))
        except InputError as error:
            self.get_logger().warning(f"initialpose is ignored: {error}")


SCAN_NODES = {
    node.name: node for node in (DetectorNode, CompletionNode, TrackerNode, LocalizerNode)
}
