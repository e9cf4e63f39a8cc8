"""The IMU of a bag: the choice of its topic, its mounting, and the samples of each scan."""

from typing import Any

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError, format_error, warn_once
from usip_core.imu_samples import ImuSamples
from usip_core.io.config import THRESHOLDS
from usip_core.io.recordings.bag_reader import BagReader
from usip_core.io.recordings.messages import IMU_TYPE, StampedMessage, decode_imu_samples
from usip_core.io.recordings.scans import NO_IMU, Scan, get_message_stamp


def select_imu_topic(reader: BagReader, imu_topic: str) -> str:
    """Return the topic that `imu_topic` names, by default the only one; "" if none is used."""
    if imu_topic:
        return "" if imu_topic == NO_IMU else reader.select_channel(IMU_TYPE, imu_topic).topic
    topics = sorted({channel.topic for channel in reader.find_channels(IMU_TYPE)})
    if len(topics) > 1:
        warn_once(
            f"{reader.path} has several Imu topics, so none is used; set --imu-topic or imu_topic "
            f"to one of: {format_error(', '.join(topics), 2000)}, or to {NO_IMU}"
        )
    return topics[0] if len(topics) == 1 else ""


class ImuCursor:
    """Streams the messages on `topic`, and gives each to one scan.

    is_requested: whether the user named `topic`. If so, an IMU without TF is assumed to be aligned.
    """

    def __init__(self, reader: BagReader, topic: str, is_requested: bool) -> None:
        self._reader, self._topic, self._is_requested = reader, topic, is_requested
        self._messages = reader.read_messages(IMU_TYPE, topic)
        self._next: tuple[Any, int] | None = None
        self._poses: dict[tuple[str, str], Floats | None] = {}
        self._advance_cursor()

    def take_messages(self, scan: Scan, log_time: int) -> list[StampedMessage]:
        """Return the next messages, through the end of the sweep that was logged at `log_time`."""
        end, messages = scan.end_stamp, list[StampedMessage]()
        while self._next:
            message, message_log_time = self._next
            stamp = get_message_stamp(message, message_log_time)
            if abs(stamp - end) > THRESHOLDS.max_clock_offset * NANOSECONDS_PER_SECOND:
                # The stamps are not comparable, so the order of arrival decides, as in a node.
                is_due = message_log_time <= log_time
            else:
                is_due = stamp <= end or bool(messages and messages[-1][1] < end)
            if not is_due:
                break
            messages.append((message, stamp))
            self._advance_cursor()
        return messages

    def decode_samples(self, messages: list[StampedMessage], frame_id: str) -> ImuSamples | None:
        """Return the samples in the axes of `frame_id`, or None without messages or a mounting."""
        if not messages:
            return None
        if (frames := (frame_id, messages[-1][0].header.frame_id or frame_id)) not in self._poses:
            self._poses[frames] = self._find_mounting(*frames)
        pose = self._poses[frames]
        return None if pose is None else decode_imu_samples(messages, pose)

    def _find_mounting(self, scan_frame: str, imu_frame: str) -> Floats | None:
        try:
            return self._reader.static_transforms.lookup_pose(scan_frame, imu_frame)
        except InputError as error:
            subject = f"{self._reader.path}: {error}, so the IMU on {self._topic}"
            if self._is_requested:
                warn_once(f"{subject} is assumed to have the scans' axes and origin")
                return np.eye(4)
            warn_once(f"{subject} is not used; if it has the scans' axes, name it with --imu-topic")
            return None

    def _advance_cursor(self) -> None:
        try:
            self._next = next(self._messages, None)
        except InputError as error:
            # The scans are still usable, and report the damage when they reach it.
            self._next = None
            warn_once(f"the IMU on {self._topic} ends early: {error}")
