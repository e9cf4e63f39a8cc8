"""Tracking through a recording, live or smoothed, for `usip track`, `view` and `eval tracks`."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from usip_core.cli.scan_report import ScanReport
from usip_core.errors import InputError
from usip_core.export.scan_result import ScanResult
from usip_core.io.formats.point_times import DEFAULT_SCAN_PERIOD
from usip_core.io.recordings.directories import DirectoryRecording
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.progress import show_progress


def add_tracking_flags(parser: ArgumentParser) -> None:
    """Add --period and --smooth."""
    text = "For files without stamps: the seconds between consecutive file indices. Default: 0.1."
    parser.add_argument("--period", type=float, default=DEFAULT_SCAN_PERIOD, help=text)
    text = "Estimate every track from the later scans too, with one size and no trailing boxes."
    parser.add_argument("--smooth", action="store_true", help=text)


def make_stamp_assigner(recording: Recording, period: float) -> Callable[[int, Scan], Scan]:
    """Return a function (index, scan) -> scan that stamps unstamped files `period` seconds apart.

    A gap in the file names' indices counts as elapsed time.
    """
    if not 0 < period < 1000:
        raise InputError(f"--period must be above 0 and below 1000 seconds, got {period}")
    if not isinstance(recording, DirectoryRecording) or set(recording.known_stamps) != {None}:
        return lambda _, scan: scan
    if period != DEFAULT_SCAN_PERIOD:
        recording.scan_period = period
    file_indices: Any = recording.scan_indices
    file_indices = range(len(recording)) if None in file_indices else file_indices
    return lambda index, scan: dataclasses.replace(
        scan, stamp=round((file_indices[index] - file_indices[0]) * period * 1e9)
    )


class RecordingTracker:
    """Tracks the scans at `indices`, by default all, as the flags of `add_tracking_flags` say."""

    def __init__(
        self,
        args: Namespace,
        recording: Recording,
        report: ScanReport,
        indices: range | None = None,
    ) -> None:
        self._recording, self._report, self._is_smoothed = recording, report, args.smooth
        self._indices = range(len(recording)) if indices is None else indices
        self._assign_stamp = make_stamp_assigner(recording, args.period)

    def iterate_results(self, tracker: Any, models: Sequence[Any] = ()) -> Iterator[ScanResult]:
        """Yield a result for each usable scan. `models` add keypoints or objects to it."""
        if not self._is_smoothed:
            return self._run_pipeline([tracker, *models], "tracking")
        return self._iterate_smoothed(tracker, models)

    def _iterate_smoothed(self, tracker: Any, models: Sequence[Any]) -> Iterator[ScanResult]:
        """The recording is read twice, so that no scan stays in memory."""
        from usip_core.tracking.smoothing import smooth_tracks

        outputs: dict[int, dict[str, Any]] = {}

        def iterate_live_tracks() -> Iterator[Any]:
            for result in self._run_pipeline([tracker], "tracking"):
                unused: dict[str, Any] = {"sweep": None, "first_scan": None}
                odometry = dataclasses.replace(result.odometry, **unused)
                outputs[result.scan_index] = {"frame": result.frame, "odometry": odometry}
                yield result.tracks

        smoothed = enumerate(smooth_tracks(iterate_live_tracks()))
        positions = {index: position for position, index in enumerate(outputs)}
        for result in self._run_pipeline(models, "writing", outputs.__contains__):
            tracks = next(item for i, item in smoothed if i == positions[result.scan_index])
            yield result._replace(tracks=tracks, **outputs[result.scan_index])

    def _run_pipeline(
        self, models: Sequence[Any], title: str, is_selected: Callable[[int], bool] | None = None
    ) -> Iterator[ScanResult]:
        from usip_core.pipeline import Pipeline

        pipeline, is_selected = Pipeline(*models), is_selected or self._indices.__contains__
        scans = self._report.read_scans(self._recording, is_selected=is_selected)
        for index, name, scan in show_progress(scans, title, total=len(self._indices)):
            outputs: Any = None
            with self._report.skip_on_error(name):
                outputs = pipeline.process_scan(scan := self._assign_stamp(index, scan))
            if outputs is not None:
                frame: Any = outputs["scan"].frame if outputs else None
                others = map(outputs.get, ("tracks", "odometry", "keypoints", "objects"))
                yield ScanResult(index, name, scan, frame, *others)
