"""ROS 1 bag files, version 2.0."""

import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rosbags.rosbag1.reader import Header, Reader, RecordType, read_bytes, read_uint32
from rosbags.typesys.msg import normalize_msgtype

from usip_core.io.recordings.storage import common
from usip_core.io.recordings.storage.common import Channel, Messages

REPAIR_COMMAND = "rosbag reindex"


class _TopicReader(Reader):
    """Loads only the index of `topic`, since rosbags keeps a Python object for each entry."""

    def __init__(self, path: Path, topic: str = "") -> None:
        super().__init__(path)
        self._topic = topic
        self.channels: dict[int, Channel] = {}

    def read_connection(self) -> Any:
        connection = super().read_connection()
        self.channels[connection.id] = Channel(connection.topic, connection.msgtype, "ros1")
        return connection

    def read_index_data(self, pos: int, indexes: Any) -> None:
        if self._topic and (file := self.bio):
            offset = file.tell()
            if self.channels[Header.read(file).get_uint32("conn")].topic == self._topic:
                file.seek(offset)
                super().read_index_data(pos, indexes)
            else:
                file.seek(read_uint32(file), io.SEEK_CUR)


def count_messages(path: Path) -> Counter[Channel]:
    """Return the message count per channel; raise if the index is missing or damaged."""
    counts = Counter[Channel]()
    with _TopicReader(path) as reader:
        for chunk_info in reader.chunk_infos:
            for connection_id, count in chunk_info.connection_counts.items():
                counts[reader.channels[connection_id]] += count
    return counts


def read_indexed(path: Path, channel: Channel) -> Messages:
    """Yield the messages on the topic of `channel` in recording order."""
    with _TopicReader(path, channel.topic) as reader:
        for connection, log_time, data in reader.messages():
            yield reader.channels[connection.id], log_time, data


def read_sequential(path: Path) -> Messages:
    """Yield all messages in file order without an index, then raise if the file is damaged."""
    channels: dict[bytes, Channel] = {}
    with common.TruncatedFile(path) as file:
        file.readline()
        for header, data in _read_records(file):
            if header.get_uint8("op") == RecordType.MSGDATA:
                yield channels[header["conn"]], header.get_time("time"), data
            elif header.get_uint8("op") == RecordType.CONNECTION:
                fields = Header.read(io.BytesIO(len(data).to_bytes(4, "little") + data))
                message_type = normalize_msgtype(fields.get_string("type"))
                channels[header["conn"]] = Channel(header.get_string("topic"), message_type, "ros1")
    raise ValueError("the index is missing")


def _read_records(file: BinaryIO) -> Iterator[tuple[Header, bytes]]:
    while file.read(1):
        file.seek(-1, io.SEEK_CUR)
        header, size = Header.read(file), read_uint32(file)
        if header.get_uint8("op") == RecordType.CHUNK:
            # The recorder leaves the size of an unfinished chunk at 0.
            data, compression = file.read(size or -1), header.get_string("compression")
            yield from _read_records(common.decompress_partial_chunk(data, compression))
        else:
            yield header, read_bytes(file, size)
