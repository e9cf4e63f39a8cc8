"""A ROS 2 bag of the scans and of what the nodes publish for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.rosbag2 import Writer

from usip_core.export.scan_result import ResultWriter, ScanResult
from usip_core.io.recordings.bag_types import BAG_TYPES
from usip_core.io.recordings.message_types import PACKAGES
from usip_core.io.recordings.storage.writer import open_bag_writer
from usip_core.messages.keypoints import KeypointPublisher
from usip_core.messages.objects import ObjectPublisher
from usip_core.messages.odometry import LIDAR_ODOM_FRAME, OdometryPublisher
from usip_core.messages.tracks import TrackPublisher

_DEFAULT_FRAME = "lidar"


class _BagSink:
    """A MessageSink that writes each message at `log_time` (ns)."""

    types = BAG_TYPES

    def __init__(self, writer: Writer) -> None:
        self.writer, self.log_time = writer, 0

    def create_publisher(self, type_name: str, topic: str) -> "_BagPublisher":
        message_type, typestore = f"{PACKAGES[type_name]}/msg/{type_name}", BAG_TYPES.typestore
        connection = self.writer.add_connection(f"/{topic}", message_type, typestore=typestore)
        return _BagPublisher(self, connection)


class _BagPublisher:
    def __init__(self, sink: _BagSink, connection: Any) -> None:
        self._sink, self._connection = sink, connection

    def publish(self, message: Any, /) -> None:
        data = message if isinstance(message, bytes) else BAG_TYPES.serialize_message(message)
        self._sink.writer.write(self._connection, self._sink.log_time, data)

    def get_subscription_count(self) -> int:
        return 1


@contextmanager
def open_result_bag(path: Path, storage: str, labels: Sequence[str]) -> Iterator[ResultWriter]:
    """Yield a writer of results that have keypoints and objects. `storage`: "mcap" or "sqlite3"."""

    def write_result(result: ScanResult) -> None:
        assert result.keypoints is not None
        scan = replace(result.scan, frame_id=result.scan.frame_id or _DEFAULT_FRAME)
        header, sink.log_time = BAG_TYPES.make_header(scan.stamp, scan.frame_id), scan.stamp
        transforms.publish(_make_tf_message(scan.stamp, scan.frame_id, result.odometry.transform))
        scans.publish(BAG_TYPES.make_scan_message(scan))
        odometry.publish_odometry(header, result.odometry)
        keypoints.publish_keypoints(header, result.keypoints)
        objects.publish_objects(header, scan.points, result.objects, whole_scan=False)
        tracks.publish_tracks(header, scan.points, result.tracks, labels)

    with open_bag_writer(path, storage) as writer:
        sink = _BagSink(writer)
        transforms = sink.create_publisher("TFMessage", "tf")
        scans = sink.create_publisher("PointCloud2", "points")
        odometry, keypoints = OdometryPublisher(sink), KeypointPublisher(sink)
        objects, tracks = ObjectPublisher(sink), TrackPublisher(sink)
        yield write_result


def _make_tf_message(stamp: int, frame_id: str, odom_from_scan: np.ndarray) -> Any:
    pose = BAG_TYPES.make_pose_message(odom_from_scan, np.zeros((6, 6))).pose
    translation = BAG_TYPES.Vector3(x=pose.position.x, y=pose.position.y, z=pose.position.z)
    link = BAG_TYPES.TransformStamped(
        header=BAG_TYPES.make_header(stamp, LIDAR_ODOM_FRAME),
        child_frame_id=frame_id,
        transform=BAG_TYPES.Transform(translation=translation, rotation=pose.orientation),
    )
    return BAG_TYPES.TFMessage(transforms=[link])
