"""Tracks, as rows, as points, as a Detection3DArray and as markers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from usip_core.arrays import Floats
from usip_core.messages.markers import serialize_track_markers
from usip_core.messages.objects import make_detections_message
from usip_core.messages.sink import MessageSink
from usip_core.objects.table import OBJECT_FIELDS
from usip_core.tracking import table

if TYPE_CHECKING:
    from usip_core import Track

_UNKNOWN_ANGLE_VARIANCE = np.pi**2 / 3  # rad², of a uniform angle; a track estimates none


class TrackPublisher:
    def __init__(self, sink: MessageSink) -> None:
        self._types = sink.types
        self._rows = sink.create_publisher("PointCloud2", "usip/tracks")
        self._points = sink.create_publisher("PointCloud2", "usip/track_points")
        self._markers = sink.create_publisher("MarkerArray", "usip/track_markers")
        self._detections = sink.create_publisher("Detection3DArray", "usip/tracked_detections")

    def publish_tracks(
        self, header: Any, points: Floats, tracks: list["Track"], labels: Sequence[str]
    ) -> None:
        """Publish the `tracks` of the scan with the (N, 3) `points`, in the frame of `header`.

        labels: the tracker's classes.
        """
        rows = table.build_track_table(tracks, labels)
        self._rows.publish(self._types.make_cloud_message(header, table.TRACK_FIELDS, rows))
        if self._detections.get_subscription_count():
            message = make_detections_message(
                self._types, header, rows[:, : len(OBJECT_FIELDS)], labels
            )
            for detection, track in zip(message.detections, tracks, strict=True):
                detection.id = str(track.id)
                covariance = np.diag([0.0] * 3 + [_UNKNOWN_ANGLE_VARIANCE] * 3)
                covariance[:3, :3] = track.covariance[:3, :3]
                detection.results[0].pose.covariance = covariance.ravel()
            self._detections.publish(message)
        if self._points.get_subscription_count():
            point_table = table.build_track_point_table(points, tracks)
            self._points.publish(
                self._types.make_cloud_message(header, table.TRACK_POINT_FIELDS, point_table)
            )
        if self._markers.get_subscription_count():
            self._markers.publish(serialize_track_markers(self._types, header, tracks))
