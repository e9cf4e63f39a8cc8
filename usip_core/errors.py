"""User-facing errors and warnings, and the limit on the input size."""

import functools
import logging
import sys
from collections.abc import Iterable

logger = logging.getLogger("usip")

MAX_POINTS = 20_000_000

_EXTRA_BY_MODULE = {
    "embreex": "simulate",
    "laspy": "las",
    "lazrs": "las",
    "lightning": "train",
    "open3d": "open3d",
    "pyarrow": "evaluate",
    "pye57": "e57",
    "rclpy": "ros-wheels",
    "rerun": "rerun",
    "tensorboard": "train",
}
_MODULES_WITHOUT_PYTHON_315_BUILD = ("gtsam", "open3d", "pye57", "rclpy", "small_gicp")


class InputError(ValueError):
    """A file, cloud or option is invalid. The message has the form "cause; remedy"."""


@functools.cache
def warn_once(message: str) -> None:
    """Log `message` as a warning, once per process."""
    logger.warning(message)


class WarningLog:
    """Logs each distinct warning once per instance, however many scans raise it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log_warnings(self, messages: Iterable[str]) -> None:
        """Log the `messages` that this instance has not logged yet."""
        for message in messages:
            if message not in self._logged:
                self._logged.add(message)
                logger.warning(message)


def format_error(error: object, max_length: int = 300) -> str:
    """Return `error` as one printable line. A library's message may quote a file's raw bytes."""
    line = " ".join(str(error).split())[:max_length] or type(error).__name__
    return "".join(character if character.isprintable() else "?" for character in line)


def check_point_count(count: int, subject: object) -> None:
    """Raise an InputError that names `subject` if `count` exceeds MAX_POINTS."""
    if count > MAX_POINTS:
        raise InputError(
            f"{subject} has {count:,} points and the limit is {MAX_POINTS:,}; crop or downsample it"
        )


def format_import_error(error: ImportError) -> str:
    """Return one line that names the missing module and an install that works on this Python."""
    name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if name in _MODULES_WITHOUT_PYTHON_315_BUILD and sys.version_info >= (3, 15):
        return f"this needs {name}, which has no build for Python 3.15; use Python 3.12 to 3.14"
    if name in _EXTRA_BY_MODULE:
        remedy = f"run `pip install '.[{_EXTRA_BY_MODULE[name]}]'` in the usip_ros source directory"
    elif name in _MODULES_WITHOUT_PYTHON_315_BUILD:
        remedy = f"run `pip install {name}`"
    else:
        return f"{format_error(error)}; docs/install.md lists the dependencies of each command"
    alternative = "source a ROS 2 install, or " if name == "rclpy" else ""
    return f"this needs {name}, which is not installed; {alternative}{remedy}"
