"""The real scans that a training reads, split by place into training and validation."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from usip_core.arrays import Floats
from usip_core.datasets.kitti_odometry import find_sequences
from usip_core.datasets.tables import SCAN_INDEX, read_training_index
from usip_core.errors import InputError, logger
from usip_core.io.formats.clouds import read_cloud
from usip_core.io.recordings.directories import DirectoryRecording, find_cloud_files
from usip_core.io.recordings.discovery import open_recording
from usip_core.io.recordings.scans import Recording, Scan

PlaceLoaders = list[Callable[[], Floats]]  # each returns the (N, 3) points of one scan

_VALIDATION_STRIDE = 8
_KITTI_TRAINING = [f"{index:02d}" for index in range(9)]
_KITTI_VALIDATION = ["09", "10"]
_MAX_SCANS_PER_BAG = 1000  # bags have no random access, so a sample is kept in memory
_read_cached_cloud = functools.lru_cache(maxsize=256)(read_cloud)


def read_places(
    sources: Sequence[Path], topic: str = "", layout: str = ""
) -> tuple[list[PlaceLoaders], list[PlaceLoaders]]:
    """Return (training, validation) places. A KITTI odometry download keeps its published split.

    A scan index gives its `train` rows by place, and any other source is one place.
    """
    places: list[PlaceLoaders] = []
    sequences: list[tuple[str, PlaceLoaders]] = []
    for source in sources:
        if (source / SCAN_INDEX).is_file():
            for scans in read_training_index(source).values():
                places.append(_make_loaders([scan.file for scan in scans], layout))
        elif directories := find_sequences(source):
            for name, directory in directories.items():
                sequences.append((name, _make_loaders(find_cloud_files(directory), layout)))
        else:
            places.append(_read_recording(source, topic, layout))
    training = [place for name, place in sequences if name in _KITTI_TRAINING]
    validation = [place for name, place in sequences if name in _KITTI_VALIDATION]
    if not (training and validation):
        return split_validation(places + [place for _, place in sequences])
    other_training, other_validation = split_validation(places)
    return training + other_training, validation + other_validation


def _make_loaders(files: Sequence[Path], layout: str) -> PlaceLoaders:
    return [functools.partial(_read_cached_cloud, file, layout) for file in files]


def _read_recording(source: Path, topic: str, layout: str) -> PlaceLoaders:
    recording = open_recording(source, topic, layout)
    if isinstance(recording, DirectoryRecording):
        return _make_loaders(recording.files, layout)
    step = max(math.ceil(len(recording) / _MAX_SCANS_PER_BAG), 1)
    return [scan.points.copy for scan in iterate_readable_scans(recording, step)]


def iterate_readable_scans(recording: Recording, step: int = 1) -> Iterator[Scan]:
    """Yield every `step`th scan. Unreadable ones are logged, or raise InputError if all are."""
    errors, is_empty = [], True
    try:
        for load_scan in itertools.islice(recording.iterate_loaders(), 0, None, step):
            try:
                yield load_scan()
                is_empty = False
            except InputError as error:
                errors.append(error)
    except InputError as error:
        errors.append(error)
    if errors and is_empty:
        raise errors[0]
    for reason in errors:
        logger.warning(f"skipped: {reason}")


def split_validation[Item](
    places: list[list[Item]], stride: int = _VALIDATION_STRIDE
) -> tuple[list[list[Item]], list[list[Item]]]:
    """Return (training, validation): every `stride`th place validates, or with fewer, each tail."""
    if len(places) >= stride:
        training = [place for index, place in enumerate(places, 1) if index % stride]
        return training, places[stride - 1 :: stride]
    splits = [(place, -max(len(place) // stride, 1)) for place in places]
    return [place[:end] or place for place, end in splits], [place[end:] for place, end in splits]
