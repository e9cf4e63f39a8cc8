"""The messages of a ROS 1 or ROS 2 bag, without a ROS installation."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from usip_core.errors import InputError, format_error, warn_once
from usip_core.io.recordings.bag_directories import find_bag_parts
from usip_core.io.recordings.bag_messages import decode_message, has_message_type
from usip_core.io.recordings.storage.bag_file import BagFile
from usip_core.io.recordings.storage.common import Channel
from usip_core.io.recordings.transforms import StaticTransforms

TF_TYPE = "tf2_msgs/msg/TFMessage"
_MAX_LISTED_FAULTS = 3


class BagReader:
    """All files of a bag. `counts` holds the readable messages per channel."""

    def __init__(self, path: Path) -> None:
        self.path, self._files = path, list[BagFile]()
        file_paths, missing_names, self._declared_counts = find_bag_parts(path)
        faults = [f"{name} is missing" for name in missing_names]
        faults += filter(None, map(self._add_file, file_paths))
        if len(faults) > _MAX_LISTED_FAULTS:
            faults[_MAX_LISTED_FAULTS:] = [f"and {len(faults) - _MAX_LISTED_FAULTS} more"]
        self._damage = ", ".join(faults)
        if not self._files:
            raise InputError(f"{path} cannot be read as a bag: {self._damage or 'it has no file'}")
        self.counts = sum((file.counts for file in self._files), Counter[Channel]())

    @functools.cached_property
    def static_transforms(self) -> StaticTransforms:
        """The links on /tf_static, in any namespace."""
        topics = sorted({channel.topic for channel in self.find_channels(TF_TYPE)})
        return StaticTransforms(
            link
            for topic in topics
            if topic.rpartition("/")[2] == "tf_static"
            for message, _ in self.read_messages(TF_TYPE, topic)
            for link in message.transforms
        )

    def describe_fault(self, channels: list[Channel]) -> str:
        """Return which data of the cloud `channels` is missing, or ""."""
        count = sum(self.counts[channel] for channel in channels)
        declared_count = sum(self._declared_counts[channel.topic] for channel in channels)
        if declared_count <= count and not self._damage:
            return ""
        counts = f"{count} of {declared_count}" if declared_count > count else count
        damage = self._damage or "it is truncated, or metadata.yaml needs `ros2 bag reindex`"
        return f"{self.path}: {damage}; {counts} scans are readable"

    def read_messages(self, message_type: str, topic: str) -> Iterator[tuple[Any, int]]:
        """Yield each decodable message on `topic` with its log time in nanoseconds."""
        for channel in self.find_channels(message_type, topic):
            for log_time, data in self.read_channel(channel):
                try:
                    message = decode_message(data, channel)
                except Exception:
                    warn_once(f"{self.path} has damaged messages on {topic}, which are skipped")
                else:
                    yield message, log_time

    def find_channels(self, message_type: str, topic: str = "") -> list[Channel]:
        """Return the channels of `message_type`: all, or those on `topic` with any slashes."""
        channels = [channel for channel in self.counts if has_message_type(channel, message_type)]
        return [c for c in channels if not topic or c.topic.strip("/") == topic.strip("/")]

    def select_channel(self, message_type: str, topic: str) -> Channel:
        """Return the only channel of `message_type` or the one on `topic`, or raise InputError."""
        name = message_type.split("/")[-1]
        if not (topics := [channel.topic for channel in self.find_channels(message_type)]):
            types = ", ".join(sorted({c.message_type.split("/")[-1] for c in self.counts}))
            others = f", only {format_error(types)}" if types else ""
            cause = f"; {self._damage}" if self._damage else ""
            raise InputError(f"{self.path} holds no {name} message{others}{cause}")
        matches = self.find_channels(message_type, topic)
        matches = [channel for channel in matches if channel.topic == topic] or matches
        if len(matches) != 1:
            problem = f"has no {name} on '{topic}'" if topic else f"has several {name} topics"
            choices = format_error(", ".join(topics), 2000)
            raise InputError(f"{self.path} {problem}; choose one of: {choices}")
        return matches[0]

    def _add_file(self, path: Path) -> str:
        """Return the file's fault, or ""."""
        subject = "it" if path == self.path else path.name
        try:
            self._files.append(file := BagFile(path))
        except (ValueError, OSError) as error:
            cause = format_error(error)
            return cause if path == self.path else f"{subject} is unusable ({cause})"
        return file.fault and f"{subject} {file.fault}"

    def read_channel(self, channel: Channel) -> Iterator[tuple[int, bytes]]:
        """Yield the log time (ns) and the serialized data of each message."""
        with self.wrap_errors():
            for file in self._files:
                yield from file.read_messages(channel)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Convert any exception to an InputError that names the bag."""
        try:
            yield
        # The exceptions of the storage formats and decoders share no base class.
        except Exception as error:
            cause = format_error(error)
            raise InputError(f"{self.path} cannot be read as a bag: {cause}") from error
