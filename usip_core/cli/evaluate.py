"""`usip eval`, and its subcommands that score pairs of scans: `detector` and `registration`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import usip_core
from usip_core.cli import arguments, evaluate_maps, evaluate_navigation, evaluate_objects, plots
from usip_core.cli.console import print_tables
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.keypoints.config import DetectorOptions, KeypointOptions
from usip_core.progress import show_progress

if TYPE_CHECKING:
    from usip_core.datasets.tables import ScanPair

_ROBUSTNESS_TILT = 15.0  # degrees


def add_commands(commands: Any) -> None:
    """Add `eval` and its subcommands."""
    models = commands.add_parser("eval", help="Score a model.").add_subparsers(required=True)

    summary = "Keypoint repeatability, against ISS and random points."
    parser = arguments.add_command(models, "detector", summary, _evaluate_detector)
    _add_pair_arguments(parser, baselines="ISS and random points")
    parser.add_argument("--keypoints", type=Path, help="Also score the keypoints saved here.")
    parser.add_argument("--robustness", action="store_true", help="Also tilt and decimate scans.")
    plots.add_plot_flags(parser, "the repeatability curves")
    arguments.add_option_flags(parser, ModelOptions(), DetectorOptions())

    summary = "Registration against KISS-Matcher, rejection of unrelated scans, and localization."
    parser = arguments.add_command(models, "registration", summary, _evaluate_registration)
    _add_pair_arguments(parser, baselines="KISS-Matcher and FPFH")
    for flag, default, text in (
        ("--keyframes", 5000, "The size of the map to localize in; 0 skips that test."),
        ("--strangers", 500, "The number of scan pairs from different places."),
        ("--traps", 0, "The number of simulated scenes of each type of perceptual aliasing."),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{text} Default: {default}.")
    arguments.add_option_flags(parser, ModelOptions(), KeypointOptions())
    evaluate_objects.add_commands(models)
    evaluate_maps.add_commands(models)
    evaluate_navigation.add_commands(models)


def _add_pair_arguments(parser: ArgumentParser, baselines: str) -> None:
    text = "A table of pairs, its directory, or a KITTI odometry download."
    parser.add_argument("data", type=Path, help=text)
    text = "The sequences of a download to use. Default: all."
    parser.add_argument("--sequences", nargs="+", metavar="NN", help=text)
    text = "The rows to use, if the table has the column `split`. Default: %(default)s."
    parser.add_argument("--split", default="eval", help=text)
    parser.add_argument("--no-peers", action="store_true", help=f"Skip {baselines}.")


def _read_pairs(args: Namespace) -> tuple[Path, list["ScanPair"]]:
    """Return the data set's root directory and the selected pairs."""
    from usip_core.datasets.kitti_odometry import find_sequences, make_sequence_pairs
    from usip_core.datasets.tables import PAIR_INDEX, read_pairs

    table = args.data / PAIR_INDEX if args.data.is_dir() else args.data
    sequences = find_sequences(args.data)
    if not args.sequences and (table.is_file() or not sequences):
        all_pairs = read_pairs(table)
        pairs = [pair for pair in all_pairs if pair.split in ("", args.split.lower())]
        if all_pairs and not pairs:
            raise InputError(f"{table} has no row of split '{args.split}'; choose one with --split")
        return table.parent, pairs
    names = args.sequences or sequences
    if missing := set(names) - set(sequences):
        raise InputError(f"{args.data} has no sequence {', '.join(sorted(missing))}")
    return args.data, [pair for name in names for pair in make_sequence_pairs(sequences[name])]


def _evaluate_detector(args: Namespace) -> None:
    from usip_core.evaluation import keypoint_report, repeatability

    plots.check_plot_path(args)
    root, all_pairs = _read_pairs(args)
    if not (groups := repeatability.group_pairs(all_pairs)):
        raise InputError(f"{args.data} has no pair to score; KITTI pairs need poses 4 m apart")
    detector = usip_core.Detector(**arguments.get_model_keywords(DetectorOptions(), args))
    results = {
        f"{group}, {len(pairs)} pairs": _run_detectors(args, detector, group, pairs, root)
        for group, pairs in groups.items()
    }

    def map_results(function: Any) -> dict[str, Any]:
        return {
            group: {method: function(keypoints) for method, keypoints in methods.items()}
            for group, methods in results.items()
        }

    print_tables(args, map_results(keypoint_report.summarize_repeatability))
    if args.plot:
        from usip_core.visualization.curves import draw_curves

        curves = map_results(keypoint_report.compute_repeatability_curve)
        calibrate_sigma = keypoint_report.compute_sigma_calibration
        sigmas = {group: calibrate_sigma(methods["usip"]) for group, methods in results.items()}
        plots.save_plot(args, draw_curves, curves, sigmas)


def _run_detectors(
    args: Namespace, detector: Any, group: str, pairs: list["ScanPair"], root: Path
) -> dict[str, Any]:
    """Return the keypoints of all `pairs`, by method."""
    from usip_core.evaluation import baselines
    from usip_core.evaluation.repeatability import detect_pairs, read_alternate_beams
    from usip_core.evaluation.saved_keypoints import read_saved_keypoints

    def detect_keypoints(points: Any) -> tuple[Any, Any]:
        keypoints = detector(points)
        return keypoints.xyz, keypoints.sigma

    runs: dict[str, tuple[Any, dict[str, Any]]] = {"usip": (detect_keypoints, {})}
    if args.robustness:
        title = f"tilted {_ROBUSTNESS_TILT:.0f} degrees"
        runs[title] = detect_keypoints, {"tilt": _ROBUSTNESS_TILT}
    if args.robustness and group == "KITTI":
        runs["half the beams"] = detect_keypoints, {"read": read_alternate_beams}
    if not args.no_peers:
        runs["Open3D ISS"] = partial(baselines.rank_iss_keypoints, scale=pairs[0].scale), {}
        runs["random"] = partial(baselines.sample_random_keypoints, scale=pairs[0].scale), {}
    # Read first, so that a missing file is reported before the long runs.
    saved = {"saved": read_saved_keypoints(args.keypoints, root, pairs)} if args.keypoints else {}
    return {
        name: detect_pairs(method, show_progress(pairs, name), **perturbation)
        for name, (method, perturbation) in runs.items()
    } | saved


def _evaluate_registration(args: Namespace) -> None:
    from usip_core.datasets.places import find_places, group_by_drive, list_training_places
    from usip_core.evaluation.localization import score_localization
    from usip_core.evaluation.perceptual_aliasing import score_aliased_scenes
    from usip_core.evaluation.registration import score_pairs, score_unrelated_pairs

    root, pairs = _read_pairs(args)
    if not pairs:
        raise InputError(f"{args.data} has no pair to score")
    keywords = arguments.get_model_keywords(KeypointOptions(), args)
    tables = score_pairs(pairs, keywords, not args.no_peers)
    registrar = usip_core.Registrar(**keywords)
    places, distractors = find_places(pairs), list_training_places(root)
    if args.traps > 0:
        tables["traps"] = score_aliased_scenes(args.traps, keywords)
    drives = group_by_drive(places) + distractors
    tables["different places"] = score_unrelated_pairs(registrar, drives, max(args.strangers, 0))
    if args.keyframes > 0:
        tables |= score_localization(places, distractors, args.keyframes, keywords)
    print_tables(args, tables)
