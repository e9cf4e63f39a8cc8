"""`usip track`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import usip_core
from usip_core.cli import arguments
from usip_core.cli.output_paths import list_scan_files
from usip_core.cli.scan_report import ScanReport
from usip_core.cli.table_output import list_rows, open_csv_writer
from usip_core.cli.tracked_scans import RecordingTracker, add_tracking_flags
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.export.scan_result import ResultWriter, ScanResult
from usip_core.io.atomic import check_output_path
from usip_core.io.formats.clouds import write_cloud
from usip_core.io.recordings.scans import Recording
from usip_core.preprocessing.config import ScanOptions
from usip_core.runtime.memory import freeze_allocations
from usip_core.tracking import table as track_table
from usip_core.tracking.config import TrackerOptions

_FILE_FORMATS = ("kitti", "sustech", "bag")


def add_commands(commands: Any) -> None:
    """Add `track`."""
    summary = "Track the objects in a recording."
    parser = arguments.add_command(commands, "track", summary, _run_track)
    parser.add_argument("source", type=Path, help="A bag or a directory of clouds.")
    parser.add_argument(
        "output",
        type=Path,
        nargs="?",
        help="A .csv of the tracks, or a directory for one .npz per scan that adds their points. "
        "With --format, a directory, or for kitti also a .txt of the labels alone.",
    )
    parser.add_argument(
        "--format",
        choices=("csv", *_FILE_FORMATS),
        help="csv prints one table, not text. The others write OUTPUT as a KITTI tracking "
        "sequence, as a SUSTechPOINTS scene, or as a ROS 2 bag of the nodes' topics.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace existing files.")
    add_tracking_flags(parser)
    arguments.add_storage_flag(parser)
    arguments.add_source_flags(parser, has_imu=True)
    arguments.add_option_flags(parser, ModelOptions(), TrackerOptions())


def _run_track(args: Namespace) -> None:
    if args.json and args.format == "csv":
        raise InputError("--json conflicts with --format csv")
    if args.format in _FILE_FORMATS and args.output is None:
        raise InputError(f"--format {args.format} needs an OUTPUT path")
    recording = arguments.open_source(args)
    style = "json" if args.json else "csv" if args.format == "csv" else "text"
    report = ScanReport(len(recording), style)
    recording_tracker = RecordingTracker(args, recording, report)
    with freeze_allocations():
        tracker = usip_core.Tracker(**arguments.get_model_keywords(TrackerOptions(), args))
        models = _load_bag_models(args, tracker) if args.format == "bag" else []
    with _open_writer(args, recording, tracker.labels) as write_result:
        result = None
        for result in recording_tracker.iterate_results(tracker, models):
            write_result(result)
            columns = _build_track_columns(result, tracker.labels)
            summary = f"{len(result.tracks)} tracks, {columns['coasting'].sum()} coasting"
            fields = {"tracks": list_rows(columns)}
            report.print_result(result.name, result.scan, summary, fields, columns)
        if result is None:  # which leaves no output
            report.raise_errors()
    report.raise_errors()


def _load_bag_models(args: Namespace, tracker: Any) -> list[Any]:
    """--weights names the objects' file, so the keypoints' only if it names a shipped model."""
    keywords = arguments.get_model_keywords(ScanOptions(), args)
    if keywords["weights"] != "simulated":
        del keywords["weights"]
    return [usip_core.Detector(**keywords), tracker.detector]


def _build_track_columns(result: ScanResult, labels: tuple[str, ...]) -> dict[str, Any]:
    tracks = result.tracks
    columns = track_table.build_track_table(tracks, labels).T
    return dict(zip(track_table.TRACK_FIELDS, columns, strict=True)) | {
        "track_id": np.array([track.id for track in tracks], int),
        "label": np.array([track.label for track in tracks], str),
        "coasting": np.array([track.coasting for track in tracks], int),
    }


def _open_writer(
    args: Namespace, recording: Recording, labels: tuple[str, ...]
) -> contextlib.AbstractContextManager[ResultWriter]:
    """Return the context of a writer. Entering it validates every output path."""
    output, inputs = args.output, [args.source, *list_scan_files(recording)]
    inputs += [path.parent for path in inputs if path.is_file()]
    if output is None:
        return contextlib.nullcontext(lambda _: None)
    if output.resolve() in {path.resolve() for path in inputs}:
        raise InputError(f"{output} is or holds the input; choose another name")
    if args.format == "kitti":
        from usip_core.export.kitti import open_kitti_writer

        return open_kitti_writer(output, args.source, recording, args.overwrite)
    if args.format == "sustech":
        from usip_core.export.sustech import open_sustech_writer

        return open_sustech_writer(output, recording.names)
    if args.format == "bag":
        from usip_core.export.bag import open_result_bag

        return open_result_bag(output, args.storage, labels)
    return _open_table_writer(args, recording, labels)


@contextlib.contextmanager
def _open_table_writer(
    args: Namespace, recording: Recording, labels: tuple[str, ...]
) -> Iterator[ResultWriter]:
    output = args.output

    def write_npz(result: ScanResult) -> None:
        columns = _build_track_columns(result, labels)
        points = track_table.build_track_point_table(result.scan.points, result.tracks)
        fields = dict(zip(track_table.TRACK_POINT_FIELDS[3:], points.T[3:], strict=True))
        records = np.rec.fromarrays(list(columns.values()), names=list(columns))
        arrays = {"xyz": points[:, :3], **fields, "tracks": records}
        write_cloud(output / f"{result.name}.npz", arrays, args.overwrite)

    if output.is_dir() or not output.suffix:
        for name in recording.names:
            check_output_path(output / f"{name}.npz", args.overwrite)
        yield write_npz
    elif output.suffix.lower() == ".csv":
        check_output_path(output, args.overwrite)
        with open_csv_writer(output, args.overwrite) as write_rows:
            yield lambda item: write_rows(item.name, item.scan, _build_track_columns(item, labels))
    else:
        raise InputError(f"{output} has an unknown suffix; name a directory or a .csv")
