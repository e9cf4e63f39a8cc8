"""What the three storage formats share: channels, and the handling of a truncated file."""

import bz2
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import zstandard

_SECTOR_SIZE = 512
_BLOCK_SIZE = 1 << 16
_DECOMPRESSORS: dict[str, Any] = {
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(),
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}


class Channel(NamedTuple):
    topic: str
    message_type: str  # in ROS 2's form, such as sensor_msgs/msg/PointCloud2
    encoding: str  # "cdr", "ros1" or a non-ROS encoding


# The channel, the log time in nanoseconds and the serialized data of each message.
type Messages = Iterator[tuple[Channel, int, bytes]]


class TruncatedFile(io.BufferedReader):
    """A file without the trailing sectors of zeros that a power loss leaves."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        file_size = end = self.seek(0, os.SEEK_END)
        block = b""
        while end and not block:
            start = self.seek(max(end - _BLOCK_SIZE, 0))
            block = super().read(end - start).rstrip(b"\0")
            end = start + len(block)
        self.size = min(end + -end % _SECTOR_SIZE, file_size)
        self.seek(0)

    def read(self, size: int | None = -1) -> bytes:
        remaining = max(self.size - self.tell(), 0)
        return super().read(remaining if size is None or size < 0 else min(size, remaining))


def decompress_partial_chunk(data: bytes, compression: str) -> io.BytesIO:
    """Return the complete blocks of a chunk; the libraries discard a truncated chunk entirely."""
    is_raw = compression in ("", "none")
    return io.BytesIO(data if is_raw else _DECOMPRESSORS[compression]().decompress(data))
