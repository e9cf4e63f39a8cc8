"""The scans of a bag: the clouds of one or several LiDARs, with the samples of an IMU."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from usip_core.arrays import Floats
from usip_core.errors import InputError, logger
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE
from usip_core.io.recordings.bag_imu import ImuCursor, select_imu_topic
from usip_core.io.recordings.bag_messages import decode_header, decode_scan
from usip_core.io.recordings.bag_reader import BagReader
from usip_core.io.recordings.bag_writer import SourceTopics, make_identity_link
from usip_core.io.recordings.cloud_groups import Cloud, CloudGroup, CloudGrouper, Source
from usip_core.io.recordings.merging import decode_group, lookup_group_poses
from usip_core.io.recordings.messages import IMU_TYPE, StampedMessage
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.io.recordings.storage.common import Channel

_PREVIEW_GROUP_COUNT = 4  # groups that show whether frames alternate on a topic


class BagRecording(Recording):
    """The clouds on `topic`, which may be omitted if only one topic has clouds.

    Several topics are merged into the first one's frame. So are frames that alternate on one topic,
    unless `merge_frames` is false. `imu_topic` is as in `open_recording`.

    `fault` describes missing data, or is "". It is raised after the last readable scan.
    """

    def __init__(
        self,
        path: Path,
        topic: str | Sequence[str] = "",
        imu_topic: str = "",
        merge_frames: bool = True,
    ) -> None:
        self.path, self.reader = path, BagReader(path)
        topics = [topic] if isinstance(topic, str) else list(topic) or [""]
        channels = (self.reader.select_channel(CLOUD_TYPE, name) for name in topics)
        self._channels = list(dict.fromkeys(channels))
        self.topic, self.fault = self._channels[0].topic, self.reader.describe_fault(self._channels)
        self.imu_topic = select_imu_topic(self.reader, imu_topic)
        self._is_imu_requested, self._warned_sources = bool(imu_topic), set[Source]()
        self._merges_frames = merge_frames or len(self._channels) > 1
        self._scan_count = self._count_scans()

    def __len__(self) -> int:
        """It is too high if a second frame appears on the topic only after the first scans."""
        return self._scan_count

    def iterate_loaders(self) -> Iterator[Callable[[], Scan]]:
        for load in self.iterate_message_loaders():
            yield functools.partial(_load_scan_only, load)

    def iterate_message_loaders(self) -> Iterator[Callable[[], tuple[Scan, list[StampedMessage]]]]:
        cursor = None
        if self.imu_topic:
            cursor = ImuCursor(self.reader, self.imu_topic, self._is_imu_requested)
        for group in self._iterate_groups():
            yield functools.partial(self._load_scan, group, cursor)
        if self.fault:
            raise InputError(self.fault)

    def select_source_topics(self, frame_id: str | None) -> SourceTopics:
        """Return every IMU and static transform, for scans that are renamed to `frame_id`."""
        imu_topics = sorted({channel.topic for channel in self.reader.find_channels(IMU_TYPE)})
        links, log_delay = list[object](), 0
        with suppress(InputError):  # the scans report a damaged bag
            cloud = next(self._iterate_clouds(self._channels[0]))
            log_delay = cloud.receive_time - cloud.stamp
            links += self.reader.static_transforms.links.values()
            frames = {cloud.frame_id.strip("/"), *self.reader.static_transforms.frames}
            if (links or imu_topics) and frame_id and frame_id.strip("/") not in frames:
                links.append(make_identity_link(cloud.frame_id, frame_id))
        return SourceTopics(self.reader, imu_topics, links, log_delay)

    def _load_scan(
        self, group: CloudGroup, cursor: ImuCursor | None
    ) -> tuple[Scan, list[StampedMessage]]:
        for source in group.warnings.keys() - self._warned_sources:
            self._warned_sources.add(source)
            logger.warning("%s: %s", self.path, group.warnings[source])
        scan = decode_group(group, self._lookup_pose)
        if not cursor:
            return scan, []
        messages = cursor.take_messages(scan, group.clouds[0].receive_time)
        return replace(scan, imu=cursor.decode_samples(messages, scan.frame_id)), messages

    def _lookup_pose(self, target: str, source: str) -> Floats:
        return self.reader.static_transforms.lookup_pose(target, source)

    def _count_scans(self) -> int:
        """Only a bag with several LiDARs is read to its end. Raise InputError if they lack TF."""
        groups, preview = self._iterate_groups(), list[CloudGroup]()
        with suppress(InputError):  # iteration reports the damage
            preview += itertools.islice(groups, _PREVIEW_GROUP_COUNT * self._merges_frames)
        for group in preview:
            try:
                lookup_group_poses(group, self._lookup_pose)
            except InputError as error:
                raise InputError(f"{self.path}: {error}") from error
        if len(self._channels) == 1 and all(len(group.clouds) == 1 for group in preview):
            return self.reader.counts[self._channels[0]]
        count = len(preview)
        with suppress(InputError):
            for _ in groups:
                count += 1
        return count

    def _iterate_groups(self) -> Iterator[CloudGroup]:
        grouper = CloudGrouper(self.topic, delays_first=True, merges_frames=self._merges_frames)
        streams = map(self._iterate_clouds, self._channels)
        try:
            for cloud in heapq.merge(*streams, key=attrgetter("receive_time")):
                yield from grouper.add_cloud(cloud)
        except InputError:
            yield from grouper.flush_groups()
            raise
        yield from grouper.flush_groups()

    def _iterate_clouds(self, channel: Channel) -> Iterator[Cloud]:
        frame_id, stamp = "", 0
        for log_time, data in self.reader.read_channel(channel):
            # A damaged header is reported when its scan is loaded.
            with suppress(InputError), self.reader.wrap_errors():
                frame_id, stamp = decode_header(data, channel, log_time)
            decode = functools.partial(self._decode_scan, data, channel, log_time)
            yield Cloud(channel.topic, frame_id, stamp, decode, log_time)

    def _decode_scan(
        self, data: bytes, channel: Channel, log_time: int, period: float | None
    ) -> Scan:
        with self.reader.wrap_errors():
            return decode_scan(data, channel, log_time, period, self.keeps_all_fields)


def _load_scan_only(load: Callable[[], tuple[Scan, list[StampedMessage]]]) -> Scan:
    return load()[0]
