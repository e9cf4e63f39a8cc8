"""`usip eval shapes`, `usip eval vehicles` and `usip eval tracks`."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import usip_core
from usip_core.cli import arguments, plots
from usip_core.cli.console import print_tables
from usip_core.cli.output_paths import list_scan_files
from usip_core.cli.scan_report import ScanReport
from usip_core.cli.tracked_scans import RecordingTracker, add_tracking_flags
from usip_core.completion.config import SHAPE_POINT_COUNT, ShapeOptions
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.geometry import transform_points
from usip_core.objects.config import CompleterOptions
from usip_core.progress import show_progress
from usip_core.tracking.config import TrackerOptions


def add_commands(models: Any) -> None:
    """Add `shapes`, `vehicles` and `tracks` to `usip eval`."""
    summary = "Shape completion errors, by category."
    parser = arguments.add_command(models, "shapes", summary, _evaluate_shapes)
    parser.add_argument("directory", type=Path, help="Complete shapes, as for `train completion`.")
    text = "Cut the holes from random viewpoints instead of PF-Net's five."
    parser.add_argument("--random-holes", action="store_true", help=text)
    parser.add_argument(
        "--protocol",
        choices=("pfnet", "part", "turned", "views", "whole", "real"),
        default="pfnet",
        help="The input: a shape with a hole, in ShapeNet's frame (pfnet, the default), normalized "
        "by itself (part) or also at a random yaw (turned); a depth view; the complete shape; "
        "or real depth views in partial/, with their complete scans in gt/.",
    )
    plots.add_plot_flags(parser, "one shape of each category")
    arguments.add_option_flags(parser, ModelOptions(), ShapeOptions())

    summary = "Object detection, box accuracy and vehicle completion, against baselines."
    parser = arguments.add_command(models, "vehicles", summary, _evaluate_vehicles)
    text = "A directory of scans with boxes, SemanticKITTI sequences or Argoverse 2 logs."
    parser.add_argument("directory", type=Path, help=text)
    text = "Also score these directories of detections on a KITTI tracking sequence."
    parser.add_argument("--published", type=Path, nargs="+", default=[], help=text)
    text = "Also rotate the scans, simulate wet roads, and count false positives in warehouses."
    parser.add_argument("--robustness", action="store_true", help=text)
    text = "Bags or cloud directories without objects, in which to count false positives."
    parser.add_argument("--deserted", type=Path, nargs="+", default=[], help=text)
    text = "A directory of packed meshes, of which the held-out ones are scored."
    parser.add_argument("--meshes", type=Path, help=text)
    parser.add_argument("--no-peers", action="store_true", help="Skip the baselines.")
    plots.add_plot_flags(parser, "cars before and after completion, and the worst failures,")
    arguments.add_option_flags(parser, ModelOptions(), CompleterOptions())

    summary = "Tracking on labeled sequences, and completion from multiple simulated views."
    parser = arguments.add_command(models, "tracks", summary, _evaluate_tracks)
    parser.add_argument("--meshes", type=Path, help=text)
    text = "KITTI tracking sequences, or directories with boxes.tsv."
    parser.add_argument("directories", type=Path, nargs="*", help=text)
    text = "The number of simulated drives past the meshes. Default: %(default)s."
    parser.add_argument("--drives", type=int, default=6, help=text)
    add_tracking_flags(parser)
    arguments.add_option_flags(parser, ModelOptions(), TrackerOptions())


def _evaluate_shapes(args: Namespace) -> None:
    from usip_core.datasets.shapes import read_shapes
    from usip_core.evaluation import depth_views, shapes

    plots.check_plot_path(args)
    if args.protocol == "whole" and args.plot:
        raise InputError("--plot conflicts with --protocol whole")
    completer = usip_core.ShapeCompleter(**arguments.get_model_keywords(ShapeOptions(), args))
    if args.protocol == "real":
        _evaluate_real_objects(args, completer)
        return
    categories, tables = read_shapes(args.directory, "test", SHAPE_POINT_COUNT), {}
    if args.protocol == "whole":
        tables["nothing missing"] = shapes.score_whole_shapes(completer, categories)
    elif args.protocol == "views":
        training = read_shapes(args.directory, "train", SHAPE_POINT_COUNT)
        index = depth_views.NearestShapeIndex(np.concatenate(list(training.values())))
        for max_count in depth_views.VIEW_POINT_COUNTS:
            title = f"views of at most {max_count:,} points, x 1000"
            tables[title], trials = depth_views.score_views(completer, categories, index, max_count)
    else:
        missing = completer.options.missing or 25
        protocol = missing, args.random_holes, args.protocol
        trials = {
            category: list(shapes.complete_shapes(completer, clouds, *protocol))
            for category, clouds in show_progress(categories.items(), "completing")
        }
        tables[f"{missing} % missing, x 1000"] = shapes.score_shapes(trials)
    print_tables(args, tables, digits=3)
    if args.plot:
        from usip_core.visualization.shapes import draw_shapes

        plots.save_plot(args, draw_shapes, shapes.select_median_trials(trials))


def _evaluate_real_objects(args: Namespace, completer: Any) -> None:
    from usip_core.evaluation.real_objects import complete_real_objects, score_real_objects

    trials = complete_real_objects(completer, args.directory)
    print_tables(args, {"real objects": score_real_objects(trials)}, digits=2)
    if args.plot:
        from usip_core.visualization.shapes import draw_completions

        examples = {}
        for name, (partial, generated, _) in trials.items():
            frame = completer.find_frame(partial)
            examples[name] = transform_points(frame, partial), transform_points(frame, generated)
        plots.save_plot(args, draw_completions, examples)


def _evaluate_vehicles(args: Namespace) -> None:
    from usip_core.evaluation.vehicle_ground_truth import find_ground_truth
    from usip_core.evaluation.vehicles import score_vehicles, select_example_vehicles

    plots.check_plot_path(args)
    completer = usip_core.Completer(**arguments.get_model_keywords(CompleterOptions(), args))
    tables: dict[str, Any] = {}
    for name, scans in find_ground_truth(args.directory, args.meshes).items():
        scores = score_vehicles(completer, show_progress(scans, name), not args.no_peers)
        tables |= {f"{name}, {title}" if title else name: rows for title, rows in scores.items()}
    print_tables(args, tables | _score_detection(args), digits=3)
    if args.plot:
        from usip_core.visualization.vehicles import draw_before_and_after

        data_sets = find_ground_truth(args.directory, None)
        plotted = [scans for name, scans in data_sets.items() if "Argoverse" not in name]
        examples = select_example_vehicles(completer, itertools.chain(*plotted))
        plots.save_plot(args, draw_before_and_after, examples)


def _score_detection(args: Namespace) -> dict[str, Any]:
    from usip_core import ObjectDetector, open_recording, read_cloud
    from usip_core.datasets.splits import iterate_readable_scans
    from usip_core.evaluation import objects
    from usip_core.evaluation.vehicle_ground_truth import find_scans_with_boxes

    detector = ObjectDetector(**arguments.get_model_keywords(CompleterOptions(), args))
    scans = find_scans_with_boxes(args.directory)
    tables = objects.score_detector(detector, scans) if scans else {}
    for directory in args.published:
        scores = objects.score_published(directory, scans)
        tables |= {f"{directory.name}, {title}": rows for title, rows in scores.items()}
    negatives: dict[str, Any] = {
        path.name: (scan.points for scan in iterate_readable_scans(open_recording(path)))
        for path in args.deserted
    }
    if args.robustness:
        clouds = (read_cloud(scan.file) for scan in show_progress(scans, "perturbing scans"))
        tables["robustness"] = objects.score_robustness(detector, clouds)
        negatives["simulated warehouses"] = objects.simulate_warehouse_scans()
    counts = {name: objects.count_objects(detector, clouds) for name, clouds in negatives.items()}
    return {title: rows for title, rows in (tables | {"phantoms": counts}).items() if rows}


def _evaluate_tracks(args: Namespace) -> None:
    if not args.directories and not args.meshes:
        raise InputError("name a labeled sequence, or pass --meshes")
    from usip_core.evaluation.simulated_tracking import score_simulated_tracking
    from usip_core.evaluation.tracks import score_tracks

    tracker = usip_core.Tracker(**arguments.get_model_keywords(TrackerOptions(), args))
    tables: dict[str, Any] = {}
    for directory in args.directories:
        scores = score_tracks(list(_track_sequence(directory, tracker, args)))
        tables |= {f"{directory.resolve().name}, {title}": rows for title, rows in scores.items()}
    if args.meshes:
        tables |= score_simulated_tracking(tracker, args.meshes, max(args.drives, 1), args.smooth)
    print_tables(args, tables, digits=2)


def _track_sequence(directory: Path, tracker: Any, args: Namespace) -> Iterator[Any]:
    """Yield a TrackedScan for each scan in `directory`."""
    from usip_core.datasets.kitti_odometry import find_accompanying_poses
    from usip_core.evaluation.tracks import TrackedScan
    from usip_core.evaluation.vehicle_ground_truth import find_scans_with_boxes
    from usip_core.io.recordings.pose_association import PoseAssociation
    from usip_core.io.recordings.poses import read_trajectory

    recording = usip_core.open_recording(directory)
    box_readers = {scan.file: scan.read_boxes for scan in find_scans_with_boxes(directory)}
    if not (files := list_scan_files(recording)) or box_readers.keys() != set(files):
        raise InputError(f"{directory} is not one sequence with boxes for each of its scans")
    recording_tracker = RecordingTracker(args, recording, report := ScanReport(len(recording)))
    pose_path = find_accompanying_poses(directory)
    association = pose_path and PoseAssociation(recording, read_trajectory(pose_path, directory))
    for index, _, scan, _, tracks, *_ in recording_tracker.iterate_results(tracker):
        pose = association.get_pose(index, scan.stamp) if association else None
        read_boxes = box_readers[files[index]]
        assert read_boxes
        yield TrackedScan(tracks, read_boxes(), scan.stamp / 1e9, pose)
    report.raise_errors()
