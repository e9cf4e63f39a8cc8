"""`usip register` and `usip locate`."""

import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import usip_core
from usip_core.cli import arguments, trajectories
from usip_core.cli.output_paths import list_scan_files
from usip_core.cli.scan_report import ScanReport, get_output_style
from usip_core.config import DeviceOptions, ModelOptions
from usip_core.errors import InputError, format_import_error
from usip_core.io.recordings.directories import DirectoryRecording
from usip_core.io.recordings.scans import Scan
from usip_core.localization.config import LocalizerOptions
from usip_core.progress import show_progress
from usip_core.registration.config import RegisterOptions
from usip_core.runtime.memory import freeze_allocations

if TYPE_CHECKING:
    from usip_core import Registration

_NO_POSE_STATUS = 3  # invalid input exits with 1, and invalid flags with 2
_POSE_FIELDS = ("x", "y", "z", "qx", "qy", "qz", "qw", "yaw")


def add_commands(commands: Any) -> None:
    """Add `register` and `locate`."""
    summary = "Estimate the pose of one scan in the frame of another."
    parser = arguments.add_command(commands, "register", summary, _run_register, has_csv=True)
    parser.add_argument("source", type=Path, help="The cloud whose pose is estimated.")
    parser.add_argument("target", type=Path, help="The cloud that defines the reference frame.")
    arguments.add_source_flags(parser, has_bags=False)
    arguments.add_option_flags(parser, ModelOptions(), RegisterOptions())

    summary = "Estimate the poses of scans in a map."
    parser = arguments.add_command(commands, "locate", summary, _run_locate, has_csv=True)
    parser.add_argument("source", type=Path, help="A cloud, a directory of clouds or a bag.")
    parser.add_argument("map", type=Path, help="A file from `usip map`.")
    arguments.add_source_flags(parser, has_imu=True)
    trajectories.add_trajectory_flags(parser)
    arguments.add_option_flags(parser, DeviceOptions(), LocalizerOptions())


def _run_register(args: Namespace) -> None:
    clouds = [usip_core.read_cloud(path, args.layout) for path in (args.source, args.target)]
    keywords = arguments.get_model_keywords(RegisterOptions(), args)
    try:
        with freeze_allocations():
            result = usip_core.register(*clouds, **keywords)
    except ModuleNotFoundError as error:
        if error.name != "small_gicp":
            raise
        raise InputError(f"{format_import_error(error)}, or pass --no-refine") from error
    if (style := get_output_style(args)) != "text":
        scan = next(iter(DirectoryRecording(args.source, args.layout)))
        _print_registration(ScanReport(1, style), args.source.stem, scan, result)
    elif result:
        print("\n".join(" ".join(f"{value:12.6f}" for value in row) for row in result.transform))
    if not result:
        print(f"usip: not registered: {result.reason}", file=sys.stderr)
        raise SystemExit(_NO_POSE_STATUS)


def _run_locate(args: Namespace) -> None:
    recording = arguments.open_source(args)
    trajectories.check_trajectory_path(args, [args.source, args.map, *list_scan_files(recording)])
    keywords = arguments.get_model_keywords(LocalizerOptions(), args)
    del keywords["weights"]  # the map holds its weights
    with freeze_allocations():
        from usip_core.pipeline import Pipeline

        localizer = usip_core.Localizer(args.map, **keywords)
        pipeline = Pipeline(localizer, is_stream=recording.is_stream)
    report, stamped_poses, failure_count = ScanReport(len(recording), get_output_style(args)), [], 0
    for _, name, scan in show_progress(report.read_scans(recording), total=len(recording)):
        with report.skip_on_error(name):
            result = cast("Registration", next(pipeline(scan)))
            _print_registration(report, name, scan, result)
            failure_count += not result
            stamped_poses += [(scan.stamp, result.transform)] if result else []
    trajectories.write_trajectory(args, stamped_poses)
    if failure_count:
        print(f"usip: not located: {failure_count} of {len(recording)} scans", file=sys.stderr)
    report.raise_errors()
    if failure_count:
        raise SystemExit(_NO_POSE_STATUS)


def _print_registration(report: ScanReport, name: str, scan: Scan, result: "Registration") -> None:
    transform = result.transform
    x, y, z, *quaternion = trajectories.flatten_pose(transform)
    yaw = math.atan2(transform[1, 0], transform[0, 0])
    # A failed registration's transform is unverified, so its pose fields stay empty.
    values = [x, y, z, *quaternion, yaw] if result else [None] * len(_POSE_FIELDS)
    pose = dict(zip(_POSE_FIELDS, values, strict=True))
    row: dict[str, Any] = {"success": result.success, **pose}
    row |= {"inliers": len(result.inliers), "reason": result.reason}
    matrices = {"transform": transform.tolist(), "covariance": result.covariance.tolist()}
    text = result.reason or f"{x:.2f} {y:.2f} {z:.2f} m, heading {math.degrees(yaw):.1f} degrees"
    columns = {key: [value] for key, value in row.items()}
    report.print_result(name, scan, text, row | matrices, columns)
