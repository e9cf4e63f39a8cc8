"""The digest in each saved result, which distinguishes it from another file of the same name."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from usip_core.io.recordings.bag_directories import METADATA_NAME

# A CSV result stores no digest and is identified by its leading columns.
RESULT_TABLE_COLUMNS = ("scan", "stamp", "frame_id")
_SEARCH_SIZE = 2048  # bytes; every format stores its comment this close to one end of the file


def compute_result_digest(*contents: bytes) -> str:
    """Return "usip-" and the first 20 hex digits of the SHA-256 of `contents`."""
    return f"usip-{hashlib.sha256(b''.join(contents)).hexdigest()[:20]}"


def read_result_digest(path: Path) -> str:
    """Return the digest stored in a file or a bag, or ""."""
    match = re.search(rb"usip-[0-9a-f]{20}", _read_head_and_tail(path))
    return match[0].decode() if match else ""


def is_result(path: Path) -> bool:
    """Return whether `path` is a saved result of a command."""
    table_header = ",".join(RESULT_TABLE_COLUMNS).encode()
    return bool(read_result_digest(path)) or _read_head_and_tail(path).startswith(table_header)


def _read_head_and_tail(path: Path) -> bytes:
    path = path / METADATA_NAME if path.is_dir() else path
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_SEARCH_SIZE)
        file.seek(max(path.stat().st_size - _SEARCH_SIZE, 0))
        return head + file.read()
    return b""
