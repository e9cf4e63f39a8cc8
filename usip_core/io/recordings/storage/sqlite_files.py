"""rosbag2's sqlite3 files."""

import itertools
import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from usip_core.errors import warn_once
from usip_core.io.recordings.storage.common import Channel, Messages, TruncatedFile

REPAIR_COMMAND = "sqlite3 FILE .recover"
_MAX_PATH_LENGTH = 500  # bytes; SQLite's limit is 512 with the suffix of the journal
_MESSAGE_QUERY = "SELECT topic_id, timestamp, data FROM messages WHERE id = ?"


def count_messages(path: Path) -> Counter[Channel]:
    """Return the message count per channel; raise if the table is missing or damaged."""
    counts = Counter[Channel]()
    with _open_database(path) as (database, channels):
        (page_count,) = database.execute("PRAGMA page_count").fetchone()
        if _has_wal(path):
            warn_once(f"{path} was not closed and may be truncated; its -wal file is read too")
        elif page_count * _read_page_size(path) != path.stat().st_size:
            raise ValueError("the last page is truncated")
        for key, count in database.execute("SELECT topic_id, count() FROM messages GROUP BY 1"):
            counts[channels[key]] += count
    return counts


def read_indexed(path: Path, channel: Channel) -> Messages:
    """Yield the messages on the topic of `channel` in recording order."""
    with _open_database(path) as (database, channels):
        topic_ids = ", ".join(str(key) for key in channels if channels[key] == channel)
        # The unary plus replaces the timestamp index by a table scan, which is faster here.
        query = f"SELECT id FROM messages WHERE topic_id IN ({topic_ids}) ORDER BY +timestamp, id"
        for row_id in database.execute(query):
            _, log_time, data = database.execute(_MESSAGE_QUERY, row_id).fetchone()
            yield channel, log_time, data


def read_sequential(path: Path) -> Messages:
    """Yield all messages in file order without an index, then raise if the file is damaged."""
    # SQLite reads a partial page as zero-padded, which would corrupt a message silently.
    with TruncatedFile(path) as file:
        size = file.size - file.size % _read_page_size(path)
    with _open_database(path, size) as (database, channels):
        # One query per row: a cursor prefetches, and would lose the last row before the error.
        for row_id in itertools.count(1):
            topic_id, log_time, data = database.execute(_MESSAGE_QUERY, [row_id]).fetchone()
            yield channels[topic_id], log_time, data


def _read_page_size(path: Path) -> int:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(18)[16:])
    return 65536 if size == 1 else size


def _has_wal(path: Path) -> bool:
    """A killed recorder may leave its last messages in a write-ahead log."""
    wal_path = f"{path.resolve()}-wal"
    return os.path.isfile(wal_path) and os.path.getsize(wal_path) > 0


@contextmanager
def _open_database(
    path: Path, recovery_size: int = 0
) -> Iterator[tuple[sqlite3.Connection, dict[int, Channel]]]:
    """Yield the connection and the channels; of a damaged file, use `recovery_size` bytes."""
    with ExitStack() as stack:
        path = path.resolve()
        if 0 < recovery_size < path.stat().st_size or len(bytes(path)) > _MAX_PATH_LENGTH:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            path = shutil.copyfile(path, Path(directory) / "bag")
            os.truncate(path, recovery_size or path.stat().st_size)
        # By default, SQLite would create a -shm file beside the bag and checkpoint its log.
        uri = f"{path.as_uri()}?{'mode=ro&vfs=unix-none' if _has_wal(path) else 'immutable=1'}"
        database = stack.enter_context(
            closing(sqlite3.connect(uri, uri=True, check_same_thread=False))
        )
        database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        # This makes SQLite accept a file that is shorter than its header declares.
        database.setconfig(sqlite3.SQLITE_DBCONFIG_WRITABLE_SCHEMA, bool(recovery_size))
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
        yield database, {key: Channel(*map(str, values)) for key, *values in topics}
