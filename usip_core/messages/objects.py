"""Detected objects, as clouds, as a Detection3DArray and as markers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from usip_core.arrays import Floats
from usip_core.io.recordings.message_types import MessageTypes
from usip_core.labels import VEHICLE_LABELS
from usip_core.messages.markers import serialize_object_markers
from usip_core.messages.sink import MessageSink
from usip_core.objects import table

if TYPE_CHECKING:
    from usip_core.objects.detector import ObjectList


class ObjectPublisher:
    def __init__(self, sink: MessageSink) -> None:
        self._types = sink.types
        self._cloud = sink.create_publisher("PointCloud2", "usip/completed")
        self._objects = sink.create_publisher("PointCloud2", "usip/objects")
        self._markers = sink.create_publisher("MarkerArray", "usip/object_markers")
        self._detections = sink.create_publisher("Detection3DArray", "usip/detections")

    def publish_objects(
        self, header: Any, points: Floats, detections: "ObjectList[Any]", whole_scan: bool
    ) -> None:
        """Publish the `detections` in the (N, 3) `points`. `whole_scan` adds the other points."""
        objects, labels = table.sort_vehicles_first(detections), detections.labels
        rows = table.build_object_table(objects, labels)
        self._objects.publish(self._types.make_cloud_message(header, table.OBJECT_FIELDS, rows))
        if self._detections.get_subscription_count():
            self._detections.publish(make_detections_message(self._types, header, rows, labels))
        vehicles = [detection for detection in objects if detection.label in VEHICLE_LABELS]
        is_ground = detections.compute_ground_mask() if whole_scan else None
        point_table = table.build_point_table(points, vehicles, is_ground)
        names = (*table.OBJECT_POINT_FIELDS, table.GROUND_FIELD)[: point_table.shape[1]]
        self._cloud.publish(self._types.make_cloud_message(header, names, point_table))
        if self._markers.get_subscription_count():
            row_count = sum(len(vehicle.indices) + len(vehicle.generated) for vehicle in vehicles)
            self._markers.publish(
                serialize_object_markers(
                    self._types, header, objects, point_table[:row_count], labels
                )
            )


def make_detections_message(
    types: MessageTypes, header: Any, rows: Floats, labels: Sequence[str]
) -> Any:
    """Return a Detection3DArray for `rows` of OBJECT_FIELDS, whose `label` indexes `labels`."""
    detections = []
    for x, y, z, length, width, height, _, _, label, score, qx, qy, qz, qw in rows.tolist():
        orientation = types.Quaternion(x=qx, y=qy, z=qz, w=qw)
        pose = types.Pose(position=types.Point(x=x, y=y, z=z), orientation=orientation)
        result = types.ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = labels[int(label)], score
        result.pose.pose = pose
        detection = types.Detection3D(header=header, results=[result])
        detection.bbox.center = pose
        detection.bbox.size = types.Vector3(x=length, y=width, z=height)
        detections.append(detection)
    return types.Detection3DArray(header=header, detections=detections)
