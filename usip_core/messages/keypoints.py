"""Keypoints, as a cloud and as markers."""

from typing import TYPE_CHECKING, Any

from usip_core.io.formats.pointcloud2 import stack_field_columns
from usip_core.messages.markers import serialize_keypoint_markers
from usip_core.messages.sink import MessageSink

if TYPE_CHECKING:
    from usip_core import Keypoints


class KeypointPublisher:
    def __init__(self, sink: MessageSink) -> None:
        self._types = sink.types
        self._cloud = sink.create_publisher("PointCloud2", "usip/keypoints")
        self._markers = sink.create_publisher("MarkerArray", "usip/keypoint_markers")

    def publish_keypoints(self, header: Any, keypoints: "Keypoints") -> None:
        """Publish `keypoints`, which are in the frame of `header`."""
        self._cloud.publish(
            self._types.make_cloud_message(header, *stack_field_columns(keypoints.to_arrays()))
        )
        if self._markers.get_subscription_count():
            xyz, sigma = keypoints.xyz, keypoints.sigma
            self._markers.publish(
                serialize_keypoint_markers(self._types, header, xyz, sigma, keypoints.cell)
            )
