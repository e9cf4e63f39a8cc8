"""Objects as vision_msgs detections."""

import numpy as np
import pytest
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header
from synthetic_objects import simulate_all_labels

from usip_core.messages.objects import make_detections_message
from usip_core.objects.table import build_object_table
from usip_ros.outputs.messages import ROS_TYPES


def test_detection_array_holds_the_same_boxes(object_detector):
    pytest.importorskip("vision_msgs", reason="needs vision_msgs, from a ROS 2 install")
    objects = object_detector(simulate_all_labels())
    assert objects
    sent = make_detections_message(
        ROS_TYPES, Header(frame_id="lidar"), build_object_table(objects), object_detector.labels
    )
    message = deserialize_message(serialize_message(sent), type(sent))
    for item, detection in zip(objects, message.detections, strict=True):
        (result,), size, pose = detection.results, detection.bbox.size, detection.bbox.center
        assert (result.hypothesis.class_id, detection.header.frame_id) == (item.label, "lidar")
        assert result.hypothesis.score == pytest.approx(item.score)
        box = pose.position.x, pose.position.y, pose.position.z, size.x, size.y, size.z
        assert box == pytest.approx(item.box[:6])
        yaw = np.angle(complex(pose.orientation.w, pose.orientation.z) ** 2)
        assert yaw == pytest.approx(item.box[6], abs=1e-3)
