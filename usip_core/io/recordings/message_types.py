"""Construction of ROS 2 messages, independent of the library that defines their classes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.io.formats.pointcloud2 import encode_cloud
from usip_core.io.recordings.messages import encode_scan
from usip_core.io.recordings.scans import Scan

_NAMES_BY_PACKAGE = {
    "builtin_interfaces": "Duration Time",
    "geometry_msgs": "Point Pose PoseWithCovariance Quaternion Transform TransformStamped Twist "
    "Vector3",
    "nav_msgs": "Odometry",
    "sensor_msgs": "PointCloud2 PointField",
    "std_msgs": "ColorRGBA Header",
    "tf2_msgs": "TFMessage",
    "vision_msgs": "Detection3D Detection3DArray ObjectHypothesisWithPose",
    "visualization_msgs": "Marker MarkerArray",
}
PACKAGES = {name: package for package, names in _NAMES_BY_PACKAGE.items() for name in names.split()}


class MessageTypes(ABC):
    """Each name in PACKAGES is an attribute: `types.Point(x=1.0)` has defaults for other fields."""

    def __getattr__(self, name: str) -> Any:
        if name not in PACKAGES:
            raise AttributeError(f"'{name}' is not a message type in PACKAGES")
        setattr(self, name, constructor := self._load_constructor(PACKAGES[name], name))
        return constructor

    @abstractmethod
    def serialize_message(self, message: Any) -> bytes:
        """Return `message` in little-endian CDR."""

    def make_header(self, stamp: int, frame_id: str) -> Any:
        """Return a Header with `stamp` in nanoseconds."""
        seconds, nanoseconds = divmod(stamp, NANOSECONDS_PER_SECOND)
        return self.Header(stamp=self.Time(sec=seconds, nanosec=nanoseconds), frame_id=frame_id)

    def make_scan_message(self, scan: Scan) -> Any:
        """Return an unorganized PointCloud2 with every field of `scan`."""
        header = self.make_header(scan.stamp, scan.frame_id)
        return self._assemble_cloud(header, *encode_scan(scan, self.PointField))

    def make_cloud_message(
        self, header: Any, names: Sequence[str], columns: Floats, is_dense: bool = True
    ) -> Any:
        """Return an unorganized PointCloud2 with a field for each of the (N, F) `columns`."""
        layout, data = encode_cloud(names, columns, self.PointField)
        return self._assemble_cloud(header, layout | {"is_dense": is_dense}, data)

    def make_pose_message(self, pose: Floats, covariance: Floats) -> Any:
        """Return a PoseWithCovariance for a 4x4 `pose` and a 6x6 `covariance`, position first."""
        from scipy.spatial.transform import Rotation

        x, y, z, w = Rotation.from_matrix(pose[:3, :3]).as_quat().tolist()
        message = self.PoseWithCovariance(covariance=np.array(covariance, float).ravel())
        message.pose.position = self.Point(**dict(zip("xyz", pose[:3, 3].tolist(), strict=True)))
        message.pose.orientation = self.Quaternion(x=x, y=y, z=z, w=w)
        return message

    def _assemble_cloud(self, header: Any, layout: dict[str, Any], data: np.ndarray) -> Any:
        message = self.PointCloud2(header=header, **layout)
        message.data = self._convert_bytes(data)  # rclpy's constructor would copy it again
        return message

    @abstractmethod
    def _load_constructor(self, package: str, name: str) -> Any: ...

    @abstractmethod
    def _convert_bytes(self, data: np.ndarray) -> Any:
        """Return the uint8 array `data` as the value of a uint8[] field."""
