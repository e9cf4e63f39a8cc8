"""Writing scans as a ROS 2 bag, with the IMUs and the static transforms of their source."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from rosbags import interfaces

from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path
from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE
from usip_core.io.recordings.bag_reader import TF_TYPE, BagReader
from usip_core.io.recordings.bag_types import BAG_TYPES
from usip_core.io.recordings.messages import IMU_TYPE
from usip_core.io.recordings.scans import Scan
from usip_core.io.recordings.storage.writer import open_bag_writer

STATIC_TF_TOPIC = "/tf_static"
_NO_DURATION = interfaces.QosTime(0, 0)
# `ros2 bag play` offers this profile, which a TF listener requires.
_LATCHED_QOS = interfaces.Qos(
    history=interfaces.QosHistory.KEEP_LAST,
    depth=1,
    reliability=interfaces.QosReliability.RELIABLE,
    durability=interfaces.QosDurability.TRANSIENT_LOCAL,
    deadline=_NO_DURATION,
    lifespan=_NO_DURATION,
    liveliness=interfaces.QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=_NO_DURATION,
    avoid_ros_namespace_conventions=False,
)

# The log time in nanoseconds, the topic, the type and the rosbags message.
type _Entry = tuple[int, str, str, Any]


class SourceTopics(NamedTuple):
    """What is copied from the bag that the scans come from."""

    reader: BagReader
    imu_topics: list[str]
    links: list[Any]  # static TransformStamped messages
    log_delay: int  # ns from the stamp of its first scan to that scan's log time


def write_bag(
    path: Path,
    scans: Iterable[Scan],
    topic: str,
    storage: str,
    comment: Callable[[], str] | None = None,
    source: SourceTopics | None = None,
) -> int:
    """Write a rosbag2 directory and return the scan count. Without scans, nothing is written.

    `storage` is "mcap" or "sqlite3". `comment` is called after the last scan.
    """
    check_output_path(path)
    scans, count, topic = iter(scans), 0, "/" + topic.strip("/")
    if (first_scan := next(scans, None)) is None:
        return 0
    scans = itertools.chain([first_scan], scans)
    clouds = ((scan.stamp, topic, CLOUD_TYPE, make_cloud_message(scan)) for scan in scans)
    streams = _list_source_streams(source, first_scan.stamp) if source else []
    with open_bag_writer(path, storage) as writer:
        connections = {}
        for log_time, name, message_type, message in heapq.merge(
            *streams, clouds, key=itemgetter(0)
        ):
            if (key := (name, message_type)) not in connections:
                profiles = [_LATCHED_QOS] * (message_type == TF_TYPE)
                connections[key] = writer.add_connection(
                    *key, typestore=TYPESTORE, offered_qos_profiles=profiles
                )
            writer.write(connections[key], log_time, TYPESTORE.serialize_cdr(message, message_type))
            count += message_type == CLOUD_TYPE
        if comment:
            writer.set_custom_data("comment", comment())
    return count


def make_cloud_message(scan: Scan) -> object:
    """Return `scan` as an unorganized rosbags PointCloud2."""
    return BAG_TYPES.make_scan_message(scan)


def make_identity_link(parent: str, child: str) -> Any:
    """Return a rosbags TransformStamped that makes `child` another name of the frame `parent`."""
    return BAG_TYPES.TransformStamped(header=BAG_TYPES.make_header(0, parent), child_frame_id=child)


def make_tf_message(links: Iterable[Any]) -> object:
    """Return the rosbags TransformStamped `links` as one TFMessage."""
    return BAG_TYPES.TFMessage(transforms=list(links))


def _list_source_streams(source: SourceTopics, first_stamp: int) -> list[Iterator[_Entry]]:
    """A ROS 1 message is serialized by ROS 2's definition, which only lacks the header's `seq`."""

    def read_imu(topic: str) -> Iterator[_Entry]:
        # The scans report a damaged bag.
        with suppress(InputError):
            for message, log_time in source.reader.read_messages(IMU_TYPE, topic):
                yield max(log_time - source.log_delay, 0), "/" + topic.strip("/"), IMU_TYPE, message

    transforms = [(first_stamp, STATIC_TF_TOPIC, TF_TYPE, make_tf_message(source.links))]
    return [iter(transforms if source.links else []), *map(read_imu, source.imu_topics)]
