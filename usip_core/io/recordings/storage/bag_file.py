"""One file of a bag, in the storage format that its magic bytes identify."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import zstandard

from usip_core.errors import format_error
from usip_core.io.recordings.storage import mcap_files, ros1_files, sqlite_files
from usip_core.io.recordings.storage.common import Channel

_FORMATS = {b"\x89MCA": mcap_files, b"#ROS": ros1_files, b"SQLi": sqlite_files}


class BagFile:
    """`counts` holds the readable messages per channel, and `fault` describes any damage."""

    def __init__(self, path: Path) -> None:
        self.path, self.fault, self._is_indexed = path, "", True
        with _open_decompressed(path) as raw_path:
            if (magic := _read_magic(raw_path)) not in _FORMATS:
                raise ValueError("it is not MCAP, sqlite3 or ROS 1" if magic else "it is empty")
            self._format = _FORMATS[magic]
            self._damage = f"is truncated or damaged (try `{self._format.REPAIR_COMMAND}`)"
            # The exceptions of the parsers and decompressors share no base class.
            try:
                self.counts: Counter[Channel] = +self._format.count_messages(raw_path)
            except Exception:
                self.counts, self._is_indexed, self.fault = Counter(), False, self._damage
                with suppress(Exception):
                    self.counts.update(row[0] for row in self._format.read_sequential(raw_path))
                    self.fault = ""

    def read_messages(self, channel: Channel) -> Iterator[tuple[int, bytes]]:
        """Yield the log time (ns) and the serialized data of each message of `channel`."""
        if not self.counts[channel]:
            return
        with _open_decompressed(self.path) as raw_path:
            if self._is_indexed:
                messages = self._format.read_indexed(raw_path, channel)
            else:
                messages = self._format.read_sequential(raw_path)
            selected = (message[1:] for message in messages if message[0] == channel)
            try:
                for _ in range(self.counts[channel]):
                    yield next(selected)
            except Exception as error:
                raise ValueError(
                    f"{self.path.name} {self._damage}: {format_error(error)}"
                ) from error


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


@contextmanager
def _open_decompressed(path: Path) -> Iterator[Path]:
    """`ros2 bag record` can compress each file as a whole."""
    if _read_magic(path) != zstandard.FRAME_HEADER:
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        raw_path = Path(directory) / "bag"
        # The data before any damage is then read as a truncated file.
        with (
            path.open("rb") as source,
            raw_path.open("wb") as target,
            suppress(zstandard.ZstdError),
        ):
            zstandard.ZstdDecompressor().copy_stream(source, target)
        yield raw_path
