"""MCAP files with ROS 2 or ROS 1 messages. rosbags rejects them if one schema is unknown."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import EndOfFile
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader
from rosbags.typesys.msg import normalize_msgtype

from usip_core.io.recordings.storage import common
from usip_core.io.recordings.storage.common import Channel, Messages

REPAIR_COMMAND = "mcap recover"
_RECORD_PREFIX_SIZE = 9


def count_messages(path: Path) -> Counter[Channel]:
    """Return the message count per channel; raise if the summary is missing or damaged."""
    with path.open("rb") as file:
        summary: Any = SeekingReader(file).get_summary()
    counts = Counter[Channel]()
    for channel_id, count in summary.statistics.channel_message_counts.items():
        counts[_make_channel(summary.channels[channel_id], summary.schemas)] += count
    if counts.total() != summary.statistics.message_count:
        raise ValueError("the summary lacks per-channel message counts")
    return counts


def read_indexed(path: Path, channel: Channel) -> Messages:
    """Yield the messages on the topic of `channel` in recording order."""
    with path.open("rb") as file:
        summary: Any = SeekingReader(file).get_summary()
        channels = {key: _make_channel(c, summary.schemas) for key, c in summary.channels.items()}
        # Without chunk indexes, sorting by log time would load the whole file into memory.
        is_chunked = bool(summary.chunk_indexes)
        del summary
        file.seek(0)
        reader = SeekingReader(file, validate_crcs=is_chunked)
        for *_, message in reader.iter_messages([channel.topic], log_time_order=is_chunked):
            yield channels[message.channel_id], message.log_time, message.data


def read_sequential(path: Path) -> Messages:
    """Yield all messages in file order without an index, then raise if the file is damaged."""
    schemas, channels = dict[int, records.Schema](), dict[int, Channel]()
    for record in _read_records(path):
        if isinstance(record, records.Message):
            yield channels[record.channel_id], record.log_time, record.data
        elif isinstance(record, records.Channel):
            channels[record.id] = _make_channel(record, schemas)
        elif isinstance(record, records.Schema):
            schemas[record.id] = record


def _read_records(path: Path) -> Iterator[records.McapRecord]:
    with common.TruncatedFile(path) as file:
        offset = 0
        try:
            for record in StreamReader(file, validate_crcs=True).records:
                offset = file.tell()
                yield record
        except EndOfFile:
            file.seek(offset)
            if file.read(_RECORD_PREFIX_SIZE)[0] == Opcode.CHUNK:
                chunk = records.Chunk.read(ReadDataStream(file))
                stream = common.decompress_partial_chunk(chunk.data, chunk.compression)
                yield from StreamReader(stream, skip_magic=True).records
            raise


def _make_channel(record: records.Channel, schemas: dict[int, records.Schema]) -> Channel:
    name = normalize_msgtype(schemas[record.schema_id].name) if record.schema_id else "untyped"
    return Channel(record.topic, name, record.message_encoding)
