import importlib.util
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from synthetic_objects import make_car_box, track_boxes
from visualization_msgs.msg import Marker, MarkerArray

from usip_core import DetectedObject
from usip_core.geometry import compute_box_corners
from usip_core.io.recordings.bag_types import BAG_TYPES
from usip_core.io.recordings.message_types import PACKAGES
from usip_core.labels import LABELS
from usip_core.messages.markers import serialize_keypoint_markers, serialize_object_markers
from usip_core.messages.tracks import TrackPublisher
from usip_ros.outputs.messages import ROS_TYPES


def get_points(marker):
    return [[point.x, point.y, point.z] for point in marker.points]


@pytest.mark.parametrize("frame", ["f" * length for length in range(9)])
def test_markers_deserialize_at_every_alignment(frame):
    header, rng = Header(frame_id=frame), np.random.default_rng(0)
    for measured, generated in itertools.product((0, 1, 300), repeat=2):
        table = rng.random((measured + generated, 6), np.float32)
        table[:, 4] = np.arange(len(table)) >= measured
        box = np.array([5, 0, 0, 4, 2, 1, np.pi / 2])
        objects = [
            DetectedObject([], [], box, 1, compute_box_corners(box), n) for n in ("bus", "cyclist")
        ]
        serialized = serialize_object_markers(ROS_TYPES, header, objects, table)
        boxes, *clouds, pedestrians, cyclists, headings = deserialize_message(
            serialized, MarkerArray
        ).markers
        assert (get_points(pedestrians), get_points(cyclists)) == ([], get_points(boxes))
        assert get_points(headings)[1] == pytest.approx([5, 3.2, 0.5])
        assert np.ptp(get_points(boxes), axis=0) == pytest.approx([2, 4, 1])
        assert clouds[0].color != clouds[1].color
        for marker, rows in zip(clouds, (table[:measured], table[measured:]), strict=True):
            assert (marker.header, get_points(marker)) == (header, rows[:, :3].tolist())
            assert marker.action == (Marker.ADD if len(rows) else Marker.DELETE)

        serialized = serialize_keypoint_markers(ROS_TYPES, header, table[:, :3], table[:, 3])
        (spheres,) = deserialize_message(serialized, MarkerArray).markers
        assert (get_points(spheres), len(spheres.colors)) == (table[:, :3].tolist(), len(table))


def test_bag_holds_the_messages_that_a_node_publishes():
    results = track_boxes(lambda time: [make_car_box(20 + 9 * time, 4)], np.arange(5) / 10)
    tracks, points = results[-1][0], np.ones((300, 3), np.float32)

    def serialize_topics(types):
        messages = []

        def create_publisher(type_name, _):
            is_available = importlib.util.find_spec(PACKAGES[type_name]) is not None
            return SimpleNamespace(
                publish=lambda message: messages.append((type_name, message)),
                get_subscription_count=lambda: is_available,
            )

        publisher = TrackPublisher(SimpleNamespace(types=types, create_publisher=create_publisher))
        publisher.publish_tracks(types.make_header(5 * 10**9 + 7, "lidar"), points, tracks, LABELS)
        for type_name, message in messages:
            data = message if isinstance(message, bytes) else types.serialize_message(message)
            yield deserialize_message(data, getattr(ROS_TYPES, type_name))

    expected = list(serialize_topics(ROS_TYPES))
    assert len(expected) >= 3
    assert list(serialize_topics(BAG_TYPES)) == expected
