"""ROS 2 messages as rosbags defines them, so that a bag is written without a ROS install."""

import functools
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from usip_core.io.recordings.message_types import MessageTypes

# rosbags lacks vision_msgs. These are the fields of its release 4, from Humble on.
_VISION_FIELDS = {
    "ObjectHypothesis": "string class_id, float64 score",
    "ObjectHypothesisWithPose": "vision_msgs/ObjectHypothesis hypothesis, "
    "geometry_msgs/PoseWithCovariance pose",
    "BoundingBox3D": "geometry_msgs/Pose center, geometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header, vision_msgs/ObjectHypothesisWithPose[] results, "
    "vision_msgs/BoundingBox3D bbox, string id",
    "Detection3DArray": "std_msgs/Header header, vision_msgs/Detection3D[] detections",
}
_QUATERNION_TYPE = "geometry_msgs/msg/Quaternion"


class BagTypes(MessageTypes):
    @functools.cached_property
    def typestore(self) -> Any:
        """Humble's types, and vision_msgs' 3D detections."""
        typestore = get_typestore(Stores.ROS2_HUMBLE)
        for name, fields in _VISION_FIELDS.items():
            definition = fields.replace(", ", "\n")
            typestore.register(get_types_from_msg(definition, f"vision_msgs/msg/{name}"))
        return typestore

    def serialize_message(self, message: Any) -> bytes:
        return bytes(self.typestore.serialize_cdr(message, message.__msgtype__, little_endian=True))

    def _load_constructor(self, package: str, name: str) -> Any:
        return functools.partial(self._make_message, f"{package}/msg/{name}")

    def _convert_bytes(self, data: np.ndarray) -> Any:
        return data

    def _make_message(self, type_name: str, /, **values: Any) -> Any:
        """rosbags requires every field. The defaults are rclpy's: zero, empty or no rotation."""
        if type_name == _QUATERNION_TYPE:
            values.setdefault("w", 1.0)
        for name, (node_type, detail) in self.typestore.fielddefs[type_name][1]:
            if name not in values:
                values[name] = self._make_default(node_type, detail)
        return self.typestore.types[type_name](**values)

    def _make_default(self, node_type: Nodetype, detail: Any) -> Any:
        if node_type == Nodetype.NAME:
            return self._make_message(detail)
        if node_type == Nodetype.BASE:
            return "" if detail[0] == "string" else np.zeros((), detail[0]).item()
        (item_type, item_detail), length = detail
        if item_type == Nodetype.NAME:
            return []
        return np.zeros(length if node_type == Nodetype.ARRAY else 0, item_detail[0])


BAG_TYPES = BagTypes()
