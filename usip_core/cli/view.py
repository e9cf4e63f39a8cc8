"""`usip view`."""

import ctypes.util
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import usip_core
from usip_core.cli import arguments
from usip_core.cli.console import print_written
from usip_core.cli.scan_report import ScanReport
from usip_core.cli.shapes import draw_shape, is_completed_shape
from usip_core.cli.tracked_scans import RecordingTracker, add_tracking_flags
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path, open_atomic_output
from usip_core.io.formats.grid_files import GRID_SUFFIXES, read_grid
from usip_core.io.recordings.scans import Recording
from usip_core.odometry.config import OdometryOptions
from usip_core.preprocessing.config import ScanOptions
from usip_core.progress import show_progress
from usip_core.tracking.config import TrackerOptions


def add_commands(commands: Any) -> None:
    """Add `view`."""
    summary = "Show scans with their keypoints and objects, their tracks, or a map."
    parser = arguments.add_command(commands, "view", summary, _run_view)
    parser.add_argument("source", type=Path, help="A cloud, a directory, a bag, a map or a grid.")
    parser.add_argument(
        "output",
        type=Path,
        nargs="?",
        help="A .png for one scan, a directory for all, a .gif of the tracks, or a .rrd for the "
        "Rerun viewer. Default: a window, or NAME.png without a display.",
    )
    parser.add_argument("--scan", type=int, default=0, help="The index of the first scan, from 0.")
    text = "The number of scans to track. Default: all, or 600 for a GIF."
    parser.add_argument("--scans", type=int, help=text)
    parser.add_argument(
        "--tracks", action="store_true", help="Draw tracks, by default to NAME.gif."
    )
    text = "Draw one object or a table scene with its completion, by default to NAME.png."
    parser.add_argument("--shape", action="store_true", help=text)
    add_tracking_flags(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace existing images.")
    arguments.add_source_flags(parser, has_imu=True)
    text = "The shipped weights of the keypoint and object models. Default: default."
    parser.add_argument("--weights", choices=("default", "simulated"), help=text)
    arguments.add_option_flags(parser, ModelOptions(), ScanOptions(), exclude=("weights",))
    arguments.add_option_flags(parser, OdometryOptions(), exclude=tuple(ScanOptions().to_dict()))


def _run_view(args: Namespace) -> None:
    if arguments.is_map_file(args.source) or _is_grid_file(args.source):
        _draw_map(args)
        return
    recording, output = arguments.open_source(args), args.output
    if not 0 <= args.scan < len(recording):
        raise InputError(f"--scan must be from 0 to {len(recording) - 1} for {args.source}")
    suffix = output.suffix.lower() if output else ""
    if args.shape or (suffix in ("", ".png") and is_completed_shape(args, recording)):
        draw_shape(args, recording)
    elif suffix == ".rrd":
        _write_rerun_file(args, recording)
    elif args.tracks or args.smooth or suffix == ".gif":
        _draw_tracks(args, recording)
    elif suffix in ("", ".png") or output.is_dir():
        _show_scans(args, recording)
    else:
        raise InputError(f"{output} has an unknown suffix; name a directory, a .png, .gif or .rrd")


def _is_grid_file(path: Path) -> bool:
    # A bag may be named by its metadata.yaml.
    return path.suffix.lower() in GRID_SUFFIXES and path.name != "metadata.yaml"


def _draw_map(args: Namespace) -> None:
    from usip_core.mapping.map_file import read_map
    from usip_core.visualization.maps import draw_grid, draw_map

    output = args.output or Path(f"{args.source.stem}.png")
    if output.suffix.lower() != ".png" or output.resolve() == args.source.resolve():
        raise InputError(f"{output}: a map's image must end in .png and differ from the map's path")
    with open_atomic_output(output, args.overwrite) as temporary_path:
        if arguments.is_map_file(args.source):
            draw_map(temporary_path, read_map(args.source))
        else:
            draw_grid(temporary_path, read_grid(args.source))
    print_written(args, output)


def _select_scans(args: Namespace, recording: Recording, default_count: int) -> range:
    if args.scans is not None and args.scans < 1:
        raise InputError(f"--scans must be 1 or more, got {args.scans}")
    return range(args.scan, min(len(recording), args.scan + (args.scans or default_count)))


def _write_rerun_file(args: Namespace, recording: Recording) -> None:
    from usip_core.export.rerun_file import open_rerun_writer

    indices, scan_count = _select_scans(args, recording, len(recording)), 0
    recording_tracker = RecordingTracker(
        args, recording, report := ScanReport(len(indices)), indices
    )
    with open_rerun_writer(args.output, args.overwrite) as write_result:
        tracker = usip_core.Tracker(**arguments.get_model_keywords(TrackerOptions(), args))
        detector = usip_core.Detector(**arguments.get_model_keywords(ScanOptions(), args))
        for result in recording_tracker.iterate_results(tracker, [detector]):
            write_result(result)
            scan_count += 1
        if not scan_count:
            report.raise_errors()
    print_written(args, args.output, scans=scan_count)
    report.raise_errors()


def _draw_tracks(args: Namespace, recording: Recording) -> None:
    """A .png shows the last scan, with the points that its tracks have accumulated."""
    from usip_core.visualization.tracks import MAX_GIF_FRAMES, draw_tracks, save_gif

    output = args.output or Path(f"{args.source.resolve().stem}.gif")
    if output.suffix.lower() not in (".gif", ".png"):
        raise InputError(f"{output}: tracks are drawn into a .gif or a .png")
    is_gif = output.suffix.lower() == ".gif"
    max_count = MAX_GIF_FRAMES if is_gif else len(recording)
    if len(indices := _select_scans(args, recording, max_count)) > max_count:
        raise InputError(f"--scans must be at most {MAX_GIF_FRAMES} for a GIF, got {args.scans}")
    check_output_path(output, args.overwrite)
    recording_tracker = RecordingTracker(
        args, recording, report := ScanReport(len(indices)), indices
    )
    tracker = usip_core.Tracker(**arguments.get_model_keywords(TrackerOptions(), args))
    results = recording_tracker.iterate_results(tracker)

    def draw_result(result: Any) -> Any:
        return draw_tracks(result.frame, result.scan.points, result.tracks)

    with open_atomic_output(output, args.overwrite) as temporary_path:
        if is_gif:
            image_count = save_gif(temporary_path, map(draw_result, results), args.period)
        elif image_count := len(last_result := deque(results, 1)):
            draw_result(last_result[0]).savefig(temporary_path)
        if not image_count:
            report.raise_errors()
    print_written(args, output, pictures=image_count)
    report.raise_errors()


def _show_scans(args: Namespace, recording: Recording) -> None:
    from usip_core.pipeline import Pipeline
    from usip_core.visualization.scenes import compute_scene

    keywords, names = arguments.get_model_keywords(ScanOptions(), args), recording.names
    models = usip_core.Detector(**keywords), usip_core.ObjectDetector(**keywords)
    pipeline = Pipeline(*models, is_stream=recording.is_stream)
    indices = range(args.scan, len(recording))
    report = ScanReport(len(indices))

    def compute_scenes(indices: range) -> Iterator[tuple[str, Any]]:
        for _, name, scan in report.read_scans(recording, is_selected=indices.__contains__):
            with report.skip_on_error(name):
                yield name, compute_scene(pipeline, scan)

    if not args.output and (window := _open_window()):
        window.show_scenes(compute_scenes(indices))
    elif args.output and (args.output.is_dir() or not args.output.suffix):
        paths = {name: args.output / f"{name}.png" for name in names[args.scan :]}
        _save_scenes(args, compute_scenes(indices), args.output, paths)
    else:
        output = args.output or Path(f"{args.source.resolve().stem}.png")
        scenes = islice(compute_scenes(indices[:1]), 1)  # reads no further than that scan
        _save_scenes(args, scenes, output, {names[args.scan]: output})
    report.raise_errors()


def _save_scenes(
    args: Namespace, scenes: Iterator[tuple[str, Any]], output: Path, paths: dict[str, Path]
) -> None:
    from usip_core.visualization.scans import draw_scene

    for path in paths.values():
        check_output_path(path, args.overwrite)
    image_count = 0
    for name, scene in show_progress(scenes, total=len(paths)):
        with open_atomic_output(paths[name], args.overwrite) as temporary_path:
            draw_scene(temporary_path, scene)
        image_count += 1
    if image_count:
        print_written(args, output, pictures=image_count)


def _open_window() -> Any:
    """Return a Window, or None. With an unreachable display Open3D would wait forever."""
    if sys.platform == "linux":
        library = os.environ.get("DISPLAY") and ctypes.util.find_library("X11")
        if not (library and ctypes.CDLL(library).XOpenDisplay(None)):
            return None
    from usip_core.visualization.window import Window

    return Window.try_open()
