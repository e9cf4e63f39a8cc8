"""Detection of bags and scan directories."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from usip_core.errors import InputError, logger
from usip_core.io.config import THRESHOLDS
from usip_core.io.formats.clouds import read_fields
from usip_core.io.paths import expand_user_path
from usip_core.io.recordings import bag_directories
from usip_core.io.recordings.directories import DirectoryRecording, find_cloud_files, has_scans
from usip_core.io.recordings.result_digest import is_result
from usip_core.io.recordings.scans import NO_IMU, Recording

_MAX_SEARCH_DEPTH = 3


class _Entry(NamedTuple):
    path: Path
    category: Literal["bag", "scans", "auxiliary"]
    is_result: bool = False


def open_recording(
    path: str | Path,
    topic: str | Sequence[str] = "",
    layout: str = "",
    imu_topic: str = "",
    *,
    merge_frames: bool = True,
) -> Recording:
    """Return the scans of a bag, a KITTI sequence, a directory of clouds or a single cloud.

    topic: one of a bag's cloud topics, or several to merge into the first one's frame.
    layout: as in `read_cloud`.
    imu_topic: the bag's Imu topic that fills `Scan.imu`, or "none". By default, its only one.
    merge_frames: if false, frames that alternate on a single topic stay separate scans.
    """
    if not (path := expand_user_path(path)).exists():
        raise InputError(f"{path}: no such file or directory")
    entries = [entry for entry in _find_entries(path) if entry.category != "auxiliary"]
    category = {entry.path: entry.category for entry in entries}.get(path)
    if category == "scans" or (not category and path.is_file()):
        if imu_topic not in ("", NO_IMU):
            raise InputError(f"{path} is not a bag, so it has no IMU topic '{imu_topic}'")
        return DirectoryRecording(path, layout)
    is_flat = all(entry.is_result or entry.path.is_file() for entry in entries)
    if category or (is_flat and bag_directories.is_single_series(path)):
        from usip_core.io.recordings.bags import BagRecording

        return BagRecording(path, topic, imu_topic, merge_frames)
    hint = f"; name one recording, such as {entries[0].path}" if entries else ""
    raise InputError(f"{path} holds no scans and is not a bag{hint}")


def find_recordings(path: Path) -> list[Path]:
    """Return the bags and scan directories in a data set, `path` first, without saved results."""
    entries = []
    for entry in _find_entries(path):
        if entry.category == "auxiliary":
            logger.warning("%s is skipped as not a scan; name it alone to use it", entry.path)
        else:
            entries.append(entry)
    sources = [entry for entry in entries if entry.path == path or not entry.is_result]
    return [entry.path for entry in sources or entries]


def _find_entries(path: Path, depth: int = _MAX_SEARCH_DEPTH) -> list[_Entry]:
    if not path.is_dir():
        return [_Entry(path, "bag")] if bag_directories.is_bag_file(path) else []
    is_bag = bag_directories.has_metadata(path)
    clouds = find_cloud_files(path) if not is_bag and has_scans(path) else []
    if is_bag or (bag_directories.is_bag_without_metadata(path) and _is_auxiliary(clouds)):
        files = bag_directories.find_bag_parts(path)[0]
        return [_Entry(path, "bag", is_result(path)), *_find_children(path, files, depth)]
    children = _find_children(path, clouds, depth)
    if not all(child.is_result for child in children) and _is_auxiliary(clouds):
        return [*(_Entry(file, "auxiliary") for file in clouds), *children]
    return [_Entry(path, "scans", is_result(clouds[0])), *children] if clouds else children


def _find_children(path: Path, used_files: list[Path], depth: int) -> list[_Entry]:
    parents = used_files[0].parents if used_files else [path]
    # The other directories of a KITTI sequence hold its labels, voxels and poses.
    if not depth or str(parents[0].relative_to(path)).startswith("velodyne"):
        return []
    children = sorted(set(path.glob("[!.]*")) - {*used_files, *parents})
    return [entry for child in children for entry in _find_entries(child, depth - 1)]


def _is_auxiliary(files: list[Path]) -> bool:
    """Return whether `files` are calibrations, a merged map or the like, not a series of scans."""
    if len(files) == 1 and not re.search(r"\d", files[0].stem):
        return True
    return len(files) <= THRESHOLDS.max_auxiliary_file_count and not any(map(_is_scan, files))


def _is_scan(file: Path) -> bool:
    # Only the row count matters, so a matrix must not be rejected for its unnamed columns.
    layout = "" if file.suffix.lower() == ".bin" else "xyz"
    try:
        return len(read_fields(file, layout).columns) >= THRESHOLDS.min_scan_point_count
    except InputError:
        # An unreadable numbered file is a scan, whose error must be reported.
        return bool(re.search(r"\d", file.stem))
