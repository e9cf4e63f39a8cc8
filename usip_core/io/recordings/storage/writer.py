"""Creation of a ROS 2 bag at any path."""

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Writer

from usip_core.errors import InputError
from usip_core.io.atomic import open_atomic_output

# Version 9 stores the QoS profiles as a list, where Humble requires a string.
_METADATA_VERSION: Final = 8
_MAX_NAME_LENGTH = 60
# SQLite limits paths to 512 bytes, and this leaves room for the names below the directory.
_MAX_SQLITE_DIRECTORY_LENGTH = 340


class _Sqlite3Writer(Sqlite3Writer):
    """rosbags 0.11 opens the path as a URI, which ends at # or ? and decodes %."""

    def __init__(self, path: Path, compression: object) -> None:
        self.path = path / f"{path.name}.db3"
        self.conn = sqlite3.connect(self.path.absolute())
        self.cursor = self.conn.executescript(self.SQLITE_SCHEMA)


class _Writer(Writer):
    STORAGE_PLUGINS = {**Writer.STORAGE_PLUGINS, StoragePlugin.SQLITE3: _Sqlite3Writer}


@contextmanager
def open_bag_writer(path: Path, storage: str) -> Iterator[Writer]:
    """Yield a writer whose directory appears at `path` on exit. `storage`: "mcap" or "sqlite3"."""
    plugin = StoragePlugin[storage.upper()]
    # The storage file is named after the directory, and keeps that name after the move.
    name = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)[:_MAX_NAME_LENGTH].lstrip(".")
    with open_atomic_output(path) as output_path:
        length = len(bytes(output_path.parent.resolve()))
        is_too_long = storage == "sqlite3" and length > _MAX_SQLITE_DIRECTORY_LENGTH
        with tempfile.TemporaryDirectory(dir=None if is_too_long else output_path.parent) as parent:
            directory = Path(parent) / (name or "bag")
            try:
                with _Writer(directory, version=_METADATA_VERSION, storage_plugin=plugin) as writer:
                    yield writer
            except sqlite3.Error as error:
                raise InputError(f"{path} cannot be written: {error}") from error
            shutil.move(directory, output_path)
