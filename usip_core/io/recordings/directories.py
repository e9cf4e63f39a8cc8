"""Directories of cloud files: KITTI odometry, KITTI raw, or any other."""

import itertools
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.errors import InputError, logger, warn_once
from usip_core.io.formats.clouds import GENERIC_TEXT_SUFFIXES, is_cloud_file, read_fields
from usip_core.io.formats.point_times import DEFAULT_SCAN_PERIOD
from usip_core.io.recordings import scan_stamps
from usip_core.io.recordings.scans import Recording, Scan, make_scan

_SCAN_DIRECTORIES = ("velodyne", "velodyne_points/data", "data", ".")
_KITTI_AUXILIARY_DIRECTORY = re.compile("poses|calib|label|oxts")
_AUXILIARY_NAME = re.compile("pose|traj|time|stamp|calib|trinsic|label", re.IGNORECASE)


class DirectoryRecording(Recording):
    """Scans ordered by the stamps in their names, or else by name; `layout` as in `read_cloud`.

    `known_stamps` (ns) and `scan_indices` hold None where unknown. In `stamps`, a scan without a
    known stamp follows the previous one by 0.1 s.
    """

    def __init__(self, path: Path, layout: str = "") -> None:
        self._layout = layout
        self.files = [path] if path.is_file() else find_cloud_files(path)
        self.known_stamps = scan_stamps.parse_scan_stamps(self.names)
        self.scan_indices: list[int | None] = [None] * len(self)
        if not any(self.known_stamps):
            self.scan_indices = scan_stamps.parse_scan_indices(self.names)
            self.known_stamps = _read_listed_stamps(self.files, self.scan_indices)
        # The names that one program writes for one sensor differ only in their digits.
        name_patterns = {re.sub(r"[\d.,]", "", name) for name in self.names}
        self.is_stream = None not in self.known_stamps and len(name_patterns) == 1
        self.stamps: list[int] = []
        default_interval = round(DEFAULT_SCAN_PERIOD * NANOSECONDS_PER_SECOND)
        for stamp in self.known_stamps:
            default_stamp = self.stamps[-1] + default_interval if self.stamps else 0
            self.stamps.append(default_stamp if stamp is None else stamp)
        pairs = itertools.pairwise(stamp for stamp in self.known_stamps if stamp is not None)
        intervals = [(b - a) / NANOSECONDS_PER_SECOND for a, b in pairs if b > a]
        self.scan_period = statistics.median_low(intervals) if intervals else None  # s

    def __len__(self) -> int:
        return len(self.files)

    def iterate_loaders(self) -> Iterator[Callable[[], Scan]]:
        return map(partial, itertools.repeat(self._load_scan), self.files, self.stamps)

    @property
    def names(self) -> list[str]:
        return [file.stem for file in self.files]

    def _load_scan(self, file: Path, stamp: int) -> Scan:
        fields = read_fields(file, self._layout)
        return make_scan(fields, stamp, "lidar", self.scan_period, self.keeps_all_fields)


def find_cloud_files(directory: Path) -> list[Path]:
    """Return the scan files in order. Those without a stamp in their name come last."""
    files = list(_iterate_scan_files(directory, is_cloud_file))
    # Numbered text files count only if there is no other cloud than unnumbered arrays.
    if all(map(_is_unnumbered_array, files)):
        text_files = list(_iterate_scan_files(directory, _is_numbered_text))
        files += text_files if len(text_files) > len(files) else []
    if not files:
        raise InputError(f"{directory} holds no scans")
    files.sort(key=lambda file: scan_stamps.make_natural_sort_key(file.name))
    if suffixes := {file.suffix for file in files if re.search(r"\d", file.stem)}:
        for file in list(filter(_is_unnumbered_array, files)):
            if file.suffix not in suffixes or _AUXILIARY_NAME.search(file.stem):
                warn_once(f"{file} is skipped, since it is not numbered like the scans beside it")
                files.remove(file)
    stamps = dict(zip(files, scan_stamps.parse_scan_stamps([f.stem for f in files]), strict=True))
    return sorted(files, key=lambda file: (stamps[file] is None, stamps[file]))


def has_scans(directory: Path) -> bool:
    """Return whether `find_cloud_files` would find any."""
    predicates = (is_cloud_file, _is_numbered_text)
    return any(next(_iterate_scan_files(directory, is_scan), None) for is_scan in predicates)


def _iterate_scan_files(directory: Path, is_scan: Callable[[Path], bool]) -> Iterator[Path]:
    for name in _SCAN_DIRECTORIES:
        files = filter(Path.is_file, filter(is_scan, (directory / name).glob("[!.]*")))
        if first_file := next(files, None):
            return itertools.chain([first_file], files)
    return iter(())


def _is_unnumbered_array(file: Path) -> bool:
    return file.suffix.lower() in (".npy", ".npz") and not re.search(r"\d", file.stem)


def _is_numbered_text(path: Path) -> bool:
    # KITTI also numbers its poses, calibrations and labels.
    if _KITTI_AUXILIARY_DIRECTORY.match(path.parent.name) or path.parent.parent.name == "oxts":
        return False
    return path.suffix.lower() in GENERIC_TEXT_SUFFIXES and bool(re.search(r"\d\W*$", path.stem))


def _read_listed_stamps(files: Sequence[Path], indices: Sequence[int | None]) -> list[int | None]:
    """Read a stamp file beside the directory if the names are KITTI's, or else one inside it."""
    directory = Path(os.path.abspath(files[0].parent))
    stems = {i: file.stem for i, file in zip(indices, files, strict=True) if i is not None}
    is_kitti = all(map(str.isdigit, stems.values()))
    kitti_path = is_kitti and scan_stamps.find_stamp_file(directory.parent)
    stamps: dict[int | None, int] = {}
    if stems and (path := kitti_path or scan_stamps.find_stamp_file(directory)):
        try:
            stamps = dict(zip(stems, scan_stamps.read_stamps(path, list(stems)), strict=True))
        except InputError as error:
            # No data set prescribes a stamp file among the scans, so it may have another purpose.
            if kitti_path:
                raise
            logger.warning("%s; the scans are stamped at 10 Hz", error)
    return [stamps.get(index) for index in indices]
