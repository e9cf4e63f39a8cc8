"""Atomic creation of output files and directories."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from usip_core.errors import InputError


def check_output_path(path: Path, overwrite: bool = False, detail: str = "") -> None:
    """Raise InputError if `path` exists. A directory may hold user data and is never replaced."""
    if path.is_dir():
        raise InputError(f"{path} is an existing directory; choose another name")
    if path.exists() and not overwrite:
        reason = " and ".join(filter(None, ["already exists", detail]))
        raise InputError(f"{path} {reason}; choose another name or pass --overwrite")


def check_writable(path: Path) -> None:
    """Raise InputError unless `path` and its missing parents can be created. It creates neither."""
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=ancestor) as directory:
            (Path(directory) / path.name).touch()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


@contextmanager
def open_atomic_output(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    check_output_path(path, overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        directory = tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
    with directory:
        temporary_path = Path(directory.name) / path.name
        yield temporary_path
        check_output_path(path, overwrite)
        temporary_path.replace(path)
