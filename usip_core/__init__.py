"""Learned keypoints and completion for LiDAR scans and shapes. No ROS needed."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from usip_core.completion.shape_completer import ShapeCompleter
    from usip_core.errors import InputError
    from usip_core.io.formats.clouds import read_cloud, read_fields
    from usip_core.io.recordings.discovery import open_recording
    from usip_core.io.recordings.scans import Scan
    from usip_core.keypoints.detector import Detector
    from usip_core.keypoints.keypoints import Keypoints
    from usip_core.localization.global_localizer import Localizer
    from usip_core.mapping.map_builder import build_map
    from usip_core.objects.detector import Completer, DetectedObject, ObjectDetector, Vehicle
    from usip_core.registration.registrar import Registrar, register
    from usip_core.registration.result import Registration
    from usip_core.tracker import Tracker
    from usip_core.tracking.smoothing import smooth_tracks
    from usip_core.tracking.track import Track

__version__ = "0.2.0"

__all__ = [
    "Completer",
    "DetectedObject",
    "Detector",
    "InputError",
    "Keypoints",
    "Localizer",
    "ObjectDetector",
    "Registrar",
    "Registration",
    "Scan",
    "ShapeCompleter",
    "Track",
    "Tracker",
    "Vehicle",
    "build_map",
    "open_recording",
    "read_cloud",
    "read_fields",
    "register",
    "smooth_tracks",
]

# These are imported on first use, since torch takes a second that `usip --help` does not need.
_MODULE_BY_NAME = {
    "Completer": "objects.detector",
    "DetectedObject": "objects.detector",
    "Detector": "keypoints.detector",
    "InputError": "errors",
    "Keypoints": "keypoints.keypoints",
    "Localizer": "localization.global_localizer",
    "ObjectDetector": "objects.detector",
    "Registrar": "registration.registrar",
    "Registration": "registration.result",
    "Scan": "io.recordings.scans",
    "ShapeCompleter": "completion.shape_completer",
    "Track": "tracking.track",
    "Tracker": "tracker",
    "Vehicle": "objects.detector",
    "build_map": "mapping.map_builder",
    "open_recording": "io.recordings.discovery",
    "read_cloud": "io.formats.clouds",
    "read_fields": "io.formats.clouds",
    "register": "registration.registrar",
    "smooth_tracks": "tracking.smoothing",
}


def _limit_torch_threads() -> None:
    """OpenMP's threads do not survive a fork, and the child would deadlock waiting for them."""
    if set_num_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
        set_num_threads(1)


os.register_at_fork(after_in_child=_limit_torch_threads)

# This is hidden from type checkers, which would otherwise accept any name at all.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
