"""The flag `--trajectory`: a row in TUM format for each scan that has a pose."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path, open_atomic_output


def add_trajectory_flags(parser: ArgumentParser) -> None:
    """Add --trajectory and --overwrite."""
    text = "Also write the poses to this file, in TUM format: time x y z qx qy qz qw."
    parser.add_argument("--trajectory", type=Path, help=text)
    parser.add_argument("--overwrite", action="store_true", help="Replace existing files.")


def check_trajectory_path(args: Namespace, other_paths: Iterable[Path]) -> None:
    """Raise InputError if --trajectory exists, or is among the command's `other_paths`."""
    if args.trajectory:
        if args.trajectory.resolve() in {path.resolve() for path in other_paths}:
            raise InputError(f"--trajectory would replace {args.trajectory}; choose another name")
        check_output_path(args.trajectory, args.overwrite)


def flatten_pose(pose: Floats) -> list[float]:
    """Return [x, y, z, qx, qy, qz, qw] of a (4, 4) pose, with qw >= 0."""
    from scipy.spatial.transform import Rotation

    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat(canonical=True)
    return [*pose[:3, 3].tolist(), *quaternion.tolist()]


def write_trajectory(args: Namespace, stamped_poses: Iterable[tuple[int, Floats]]) -> None:
    """Write (stamp in ns, (4, 4) pose) pairs to --trajectory, if it was passed."""
    if not args.trajectory:
        return
    with open_atomic_output(args.trajectory, args.overwrite) as path, path.open("w") as file:
        for stamp, pose in stamped_poses:
            seconds, nanoseconds = divmod(abs(stamp), NANOSECONDS_PER_SECOND)
            time = f"{'-' * (stamp < 0)}{seconds}.{nanoseconds:09d}"
            print(time, *(f"{value:.7f}" for value in flatten_pose(pose)), file=file)
