"""`usip eval mapping`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from usip_core.arrays import Floats
from usip_core.cli import arguments
from usip_core.cli.console import print_tables
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.io.recordings.scans import Recording
from usip_core.mapping.config import MapOptions

_DRIVE_COUNT = 200
_FIRST_SEED = 918_000


def add_commands(models: Any) -> None:
    """Add `mapping` to `usip eval`."""
    summary = "SLAM trajectories, odometry and pose tracking, beside KISS-SLAM and rko-lio."
    parser = arguments.add_command(models, "mapping", summary, _evaluate_mapping)
    text = "Recordings with ground-truth poses: their own, or NAME.poses.tsv beside them."
    parser.add_argument("sources", type=Path, nargs="*", help=text)
    parser.add_argument("--poses", type=Path, help="The ground truth of a single recording.")
    text = "The frame that a bag's --poses describe, in its static TF. Default: the LiDAR's."
    parser.add_argument("--body-frame", default="", help=text)
    text = f"The number of simulated drives: for pose tracking, or for --faults ({_DRIVE_COUNT})."
    parser.add_argument("--drives", type=int, default=0, help=text)
    text = "Score odometry and localization on simulated drives with injected faults."
    parser.add_argument("--faults", action="store_true", help=text)
    text = "The number of simulated handheld walks, at 300 deg/s, on which to score odometry."
    parser.add_argument("--walks", type=int, default=0, help=text)
    text = "The number of simulated drives of 4 km, on which to score the map's height."
    parser.add_argument("--long-drives", type=int, default=0, help=text)
    text = "Map each source whole, and as two halves joined by --extend; also give its tilt."
    parser.add_argument("--halves", action="store_true", help=text)
    text = "The first seed of the simulations. Tune on seeds below 100000."
    parser.add_argument("--first-seed", type=int, default=_FIRST_SEED, help=text)
    text = "Also map simulated scenes with perceptual aliasing."
    parser.add_argument("--traps", action="store_true", help=text)
    parser.add_argument("--no-peers", action="store_true", help="Skip KISS-SLAM and rko-lio.")
    arguments.add_source_flags(parser, has_imu=True)
    arguments.add_option_flags(parser, ModelOptions(), MapOptions())


def _validate_arguments(args: Namespace) -> None:
    if min(args.drives, args.long_drives, args.walks, args.first_seed) < 0:
        raise InputError("--drives, --long-drives, --walks and --first-seed must not be negative")
    if not (
        args.sources or args.drives or args.long_drives or args.faults or args.walks or args.traps
    ):
        raise InputError(
            "name a recording, or pass --drives, --long-drives, --faults, --walks or --traps"
        )
    if args.poses and len(args.sources) != 1:
        raise InputError(f"--poses needs exactly one recording, not {len(args.sources)}")
    if args.body_frame and not args.poses:
        raise InputError("--body-frame needs --poses")


def _evaluate_mapping(args: Namespace) -> None:
    _validate_arguments(args)
    from usip_core.evaluation.fault_campaign import score_fault_campaign
    from usip_core.evaluation.handheld import score_handheld_walks
    from usip_core.evaluation.maps import score_extension, score_height_drift
    from usip_core.evaluation.pose_tracking import score_aliased_loop_closure, score_pose_tracking
    from usip_core.evaluation.trajectories import score_trajectory

    keywords, tables = arguments.get_model_keywords(MapOptions(), args), {}
    for source in args.sources:
        recording = arguments.open_source(args, source)
        poses = _read_ground_truth(source, recording, args.poses, args.body_frame)
        name = source.resolve().name
        if args.halves:
            tables[name] = score_extension(recording, poses, keywords)
        else:
            tables[name] = score_trajectory(recording, poses, keywords, not args.no_peers)
    if args.faults:
        seeds = range(args.first_seed, args.first_seed + (args.drives or _DRIVE_COUNT))
        tables |= score_fault_campaign(seeds, keywords)
    elif args.drives:
        tables["following"] = score_pose_tracking(args.drives, keywords)
    if args.walks:
        seeds = range(args.first_seed, args.first_seed + args.walks)
        tables["handheld walks"] = score_handheld_walks(seeds, not args.no_peers)
    if args.long_drives:
        seeds = range(args.first_seed, args.first_seed + args.long_drives)
        tables["height errors"] = score_height_drift(seeds, keywords)
    if args.traps:
        tables["repeating places"] = score_aliased_loop_closure(keywords)
    print_tables(args, tables, digits=2)


def _read_ground_truth(
    source: Path, recording: Recording, pose_path: Path | None, body_frame: str
) -> dict[int, Floats]:
    """Return the (4, 4) world_from_sensor poses by scan stamp."""
    from usip_core.datasets.kitti_odometry import find_accompanying_poses
    from usip_core.io.recordings import bag_poses, bags
    from usip_core.io.recordings.pose_association import PoseAssociation
    from usip_core.io.recordings.poses import read_trajectory

    sidecar = source.resolve().with_name(f"{source.resolve().name}.poses.tsv")
    if path := pose_path or (sidecar if sidecar.is_file() else find_accompanying_poses(source)):
        trajectory = read_trajectory(path, source)
    elif isinstance(recording, bags.BagRecording):
        trajectory, body_frame = bag_poses.read_odometry(recording, "")
    else:
        raise InputError(f"{source} has no poses, and there is no {sidecar.name} beside it")
    if body_frame:
        if not isinstance(recording, bags.BagRecording):
            raise InputError(f"--body-frame needs a bag's static TF, and {source} is not a bag")
        mount = bag_poses.read_sensor_extrinsics(recording, body_frame)
        trajectory = trajectory._replace(poses=trajectory.poses @ mount)
    association = PoseAssociation(recording, trajectory)
    stamps = getattr(recording, "stamps", None) or [scan.stamp for scan in recording]
    poses = {stamp: association.get_pose(index, stamp) for index, stamp in enumerate(stamps)}
    return {stamp: pose for stamp, pose in poses.items() if pose is not None}
