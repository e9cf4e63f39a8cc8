"""Expansion and validation of user-supplied paths."""

import os
from pathlib import Path

from usip_core.errors import InputError


def expand_user_path(path: str | Path) -> Path:
    """Return `path` with a leading `~` expanded, which a shell does not do in `--poses=~/a`."""
    expanded = Path(os.path.expanduser(path))
    # A remaining tilde, as in `./~` or `~scan.pcd`, is part of the file name.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def require_utf8_path(path: Path) -> str:
    """Return `path` as a string for libraries that accept only UTF-8, or raise InputError."""
    text = os.fsencode(path).decode(errors="replace")
    if text != str(path):
        raise InputError(f"the path {text} is not valid UTF-8; rename the file or its directory")
    return text
