"""Boxes of the SUSTechPOINTS annotation tool: `label/NAME.json` for the scan `lidar/NAME.pcd`."""

import json
from pathlib import Path
from typing import Any

from usip_core.datasets.boxes import OTHER, BoxRecord, parse_box_record
from usip_core.errors import InputError, format_error
from usip_core.io.recordings.directories import find_cloud_files

_RIDERS = ("rider", "bicyclerider", "scooterrider", "motorcylerider", "motorcyclerider")
_UNKNOWN_TYPES = ("dontcare", "misc", "unknown", *(f"unknown{index}" for index in range(1, 6)))
_LABELS = dict.fromkeys(_RIDERS, "cyclist") | dict.fromkeys(_UNKNOWN_TYPES, OTHER)
_LABELS |= {"child": "pedestrian", "roadworker": "pedestrian", "policecar": "car"}


def is_sustech_scene(directory: Path) -> bool:
    """Return whether `directory` has the subdirectories of a SUSTechPOINTS scene."""
    return (directory / "label").is_dir() and (directory / "lidar").is_dir()


def read_sustech_scene(directory: Path) -> dict[Path, list[BoxRecord]]:
    """Return the boxes of each scan that has a label file. The other scans are not annotated."""
    scans = find_cloud_files(directory / "lidar")
    paths = {scan: directory / "label" / f"{scan.stem}.json" for scan in scans}
    return {scan: _read_label_file(path) for scan, path in paths.items() if path.is_file()}


def _read_label_file(path: Path) -> list[BoxRecord]:
    try:
        content = json.loads(path.read_bytes())
        items = list(content["objs"] if isinstance(content, dict) else content)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON list of objects: {format_error(error)}") from error
    return [_parse_object(f"{path}, object {index}", item) for index, item in enumerate(items, 1)]


def _parse_object(location: str, item: Any) -> BoxRecord:
    try:
        pose, name = item["psr"], str(item["obj_type"]).lower()
        values = [pose[key][axis] for key in ("position", "scale") for axis in "xyz"]
        values.append(pose["rotation"]["z"])
    except (KeyError, TypeError) as error:
        message = "expected obj_type, and psr with position, scale and rotation"
        raise InputError(f"{location}: {message}") from error
    track_id = str(item.get("obj_id", "")) or location
    return parse_box_record(location, _LABELS.get(name, name), track_id, values)
