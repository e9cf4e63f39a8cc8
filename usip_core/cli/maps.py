"""`usip map`."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from usip_core.arrays import Floats, is_valid_return
from usip_core.cli import arguments, trajectories
from usip_core.cli.console import print_written
from usip_core.cli.output_paths import list_scan_files
from usip_core.cli.scan_report import ScanReport, get_output_style
from usip_core.config import ModelOptions
from usip_core.errors import InputError, logger
from usip_core.geometry import make_poses, transform_points
from usip_core.io.atomic import check_output_path, check_writable
from usip_core.io.recordings.scans import Recording
from usip_core.mapping.config import MapOptions
from usip_core.mapping.omissions import is_incomplete
from usip_core.mapping.pose_conventions import POSE_CONVENTIONS
from usip_core.progress import show_progress
from usip_core.runtime.memory import freeze_allocations

if TYPE_CHECKING:
    from usip_core.mapping.map_builder import MappingResult


def add_commands(commands: Any) -> None:
    """Add `map`."""
    summary = "Build a map from scans, with or without poses."
    parser = arguments.add_command(commands, "map", summary, _run_map)
    parser.add_argument("source", type=Path, help="A bag, a directory of clouds or a merged cloud.")
    parser.add_argument("output", type=Path, help="The map file to write.")
    poses = parser.add_mutually_exclusive_group()
    text = "A pose file, or KITTI's oxts directory. Default: the poses that come with the source."
    poses.add_argument("--poses", type=Path, help=text)
    poses.add_argument(
        "--odometry-topic", default="", help="The odometry topic, if there are several."
    )
    text = "The poses' convention, unless it is world_from_sensor in meters. An error may name it."
    parser.add_argument("--poses-are", choices=tuple(POSE_CONVENTIONS), help=text)
    text = "The LiDAR's pose in the body frame that the poses describe, in meters and radians."
    metavar = ("X", "Y", "Z", "ROLL", "PITCH", "YAW")
    parser.add_argument("--mount", type=float, nargs=6, metavar=metavar, help=text)
    text = "Use the poses unchanged (default), as the odometry's initial guess, or not at all."
    modes = ("exact", "guess", "none")
    parser.add_argument("--use-poses", choices=modes, default="exact", help=text)
    text = "An existing map to add the source to. The output has both, in that map's frame."
    parser.add_argument("--extend", type=Path, metavar="MAP", help=text)
    trajectories.add_trajectory_flags(parser)
    arguments.add_source_flags(parser, has_imu=True)
    arguments.add_option_flags(parser, ModelOptions(), MapOptions())


def _run_map(args: Namespace) -> None:
    from usip_core.io.recordings.pose_association import PoseAssociation

    _check_outputs(args, filter(None, [args.source, args.poses, args.extend]))
    recording, mount = arguments.open_source(args), _parse_mount(args.mount)
    pose_path, trajectory = args.source, None
    if _should_read_poses(args, recording):
        pose_path, trajectory, mount = _read_poses(args, recording, mount)
    _check_outputs(args, [pose_path, *list_scan_files(recording)])
    association = trajectory and PoseAssociation(recording, trajectory)
    report = ScanReport(len(recording), get_output_style(args))
    is_slam = len(recording) > 1 and not (association and args.use_poses == "exact")
    is_slam |= args.extend is not None

    result = _build_map(args, recording, association, mount, is_slam, report)
    result.map.save(args.output, args.overwrite)
    trajectories.write_trajectory(args, zip(result.stamps, result.poses, strict=True))
    if is_slam:
        _print_slam_summary(args, result)
    else:
        print_written(args, args.output, keyframes=len(result.map))
    if is_incomplete(result.omissions):
        from usip_core.mapping.map_builder import IncompleteMapError

        report.add_error(str(IncompleteMapError(result)))
    report.raise_errors()


def _check_outputs(args: Namespace, input_paths: Iterable[Path]) -> None:
    inputs = [path for path in input_paths if path.exists()]
    if args.output.exists() and any(args.output.samefile(path) for path in inputs):
        raise InputError(f"{args.output} would replace the input; choose another name")
    check_output_path(args.output, args.overwrite)
    trajectories.check_trajectory_path(args, [*inputs, args.output])
    for path in filter(None, [args.output, args.trajectory]):
        check_writable(path)


def _build_map(
    args: Namespace,
    recording: Recording,
    association: Any,
    mount: Floats | None,
    is_slam: bool,
    report: ScanReport,
) -> "MappingResult":
    """Map the readable scans. With a PoseAssociation, scans without a pose are skipped."""
    with freeze_allocations():
        from usip_core.mapping.map_builder import MapBuilder

        keywords = arguments.get_model_keywords(MapOptions(), args)
        builder = MapBuilder(mount, estimate_poses=is_slam, extend=args.extend, **keywords)
    sensor_pose = np.eye(4) if mount is None else mount
    added_count = unposed_count = 0
    for index, name, scan in show_progress(report.read_scans(recording), "mapping", len(recording)):
        if association is None:
            # A single cloud is mapped in its own frame.
            pose = None if is_slam else np.linalg.inv(sensor_pose)
        elif (pose := association.get_pose(index, scan.stamp)) is None:
            unposed_count += 1
            continue
        with report.skip_on_error(name):
            points, intensity = scan.points, scan.intensity
            if args.poses_are == "applied" and pose is not None:
                points = _transform_to_sensor(points, pose @ sensor_pose)
            keywords = {"imu": scan.imu, "frame_id": scan.frame_id, "intensity": intensity}
            builder.add_scan(points, pose, scan.stamp, scan.times, name, **keywords)
            added_count += 1
        if builder.failure_reason:
            break
    if not added_count:
        report.raise_errors()
        if association:
            raise association.make_no_pose_error()
        raise InputError(f"{args.source} holds no scan")
    result = builder.finish_map(show_progress)
    if unposed_count:
        logger.warning("%d of %d scans have no pose and are skipped", unposed_count, len(recording))
    return result


def _transform_to_sensor(points: Floats, world_from_sensor: Floats) -> Floats:
    """Return all (N, 3) rows, with NaN for invalid returns, so that other fields stay aligned."""
    world_points = np.where(is_valid_return(points)[:, None], points.astype(float), np.nan)
    return transform_points(np.linalg.inv(world_from_sensor), world_points)


def _print_slam_summary(args: Namespace, result: "MappingResult") -> None:
    length, loop_count = result.path_length, result.loop_count
    if args.json:
        summary = {"output": str(args.output), "keyframes": len(result.map), "path_length": length}
        summary |= {"loops": loop_count, "loop_error": result.loop_error}
        summary |= {"scans": len(result.stamps), "segments": result.segment_count}
        summary["omitted"] = [omission._asdict() for omission in result.omissions]
        print(json.dumps(summary | ({"max_shift": result.max_shift} if args.extend else {})))
        return
    print_written(args, args.output, keyframes=len(result.map))
    segments = f" in {result.segment_count} joined segments" * (result.segment_count > 1)
    residual = f", with a residual of {result.loop_error:.2f} m" if loop_count else ""
    print(f"{length:.0f} m of path{segments} with {loop_count} loops closed{residual}")
    if args.extend:
        print(f"the keyframes of {args.extend} moved by at most {result.max_shift:.2f} m")


def _parse_mount(values: list[float] | None) -> Floats | None:
    from scipy.spatial.transform import Rotation

    if not values:
        return None
    if not np.isfinite(values).all():
        raise InputError(f"--mount must be six finite numbers, got {values}")
    return make_poses(values[:3], Rotation.from_euler("xyz", values[3:]).as_quat())


def _should_read_poses(args: Namespace, recording: Recording) -> bool:
    from usip_core.datasets.kitti_odometry import find_accompanying_poses
    from usip_core.io.recordings import bag_poses, bags

    has_pose_flag = args.poses or args.odometry_topic or args.poses_are
    if args.use_poses == "none" and has_pose_flag:
        raise InputError(
            "--use-poses none conflicts with --poses, --odometry-topic and --poses-are"
        )
    if args.use_poses != "exact" or has_pose_flag:
        return args.use_poses != "none"
    if isinstance(recording, bags.BagRecording):
        return bag_poses.has_odometry(recording)
    return bool(find_accompanying_poses(args.source))


def _read_poses(args: Namespace, recording: Recording, mount: Any) -> tuple[Path, Any, Any]:
    """Return the poses' path, their Trajectory, and the (4, 4) mount or None."""
    from usip_core.datasets.kitti_odometry import find_accompanying_poses
    from usip_core.io.recordings import bag_poses, bags
    from usip_core.io.recordings.poses import read_trajectory

    convention = args.poses_are
    is_unchanged = convention in (None, "lidar", "applied")
    convert_poses = np.asarray if is_unchanged else POSE_CONVENTIONS[convention].convert_poses
    if isinstance(recording, bags.BagRecording) and not args.poses:
        trajectory, body_frame = bag_poses.read_odometry(recording, args.odometry_topic)
        if mount is None and convention not in ("lidar", "camera", "applied"):
            mount = bag_poses.read_sensor_extrinsics(recording, body_frame)
        return args.source, trajectory._replace(poses=convert_poses(trajectory.poses)), mount
    if not (path := args.poses or find_accompanying_poses(args.source)):
        raise InputError(f"{args.source} has no poses.txt; name the poses with --poses")
    if convention in ("camera", "lidar"):
        return path, read_trajectory(path, args.source, convention), mount
    body_frame = "" if mount is None else "robot"
    return path, read_trajectory(path, args.source, body_frame, convert_poses), mount
