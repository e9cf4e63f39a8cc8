"""`usip convert` and `usip simulate`."""

import dataclasses
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from usip_core.cli import arguments
from usip_core.cli.console import print_written
from usip_core.cli.scan_report import ScanReport
from usip_core.config import Config, option
from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path
from usip_core.io.formats.clouds import CLOUD_WRITERS, write_cloud
from usip_core.io.formats.grid_files import GRID_SUFFIXES, check_grid_paths, write_grid
from usip_core.mapping.grid_config import CloudOptions, GridOptions
from usip_core.progress import show_progress
from usip_core.simulation.sensors import SENSORS

_SCAN_PERIOD = 0.1  # s
_TOPIC_NAME = re.compile(r"/?[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class SimulateOptions(Config):
    seed: int = option(0, "The seed of the procedural street.", (0, 2**31))
    scans: int = option(20, "The number of scans, at 10 Hz.", (1, 5000))
    speed: float = option(8.0, "The sensor's speed (m/s).", (0.0, 40.0))
    sensor: str = option("hdl64", "The simulated beam pattern.", choices=tuple(SENSORS))


def add_commands(commands: Any) -> None:
    """Add `convert` and `simulate`."""
    summary = "Write scans as a ROS 2 bag, or a map as an occupancy grid or a cloud."
    parser = arguments.add_command(commands, "convert", summary, _run_convert)
    parser.add_argument("source", type=Path, help="A directory of clouds, a bag or a map.")
    text = "The bag's directory. For a map: a .yaml for map_server, or a .pcd, .ply or .npz cloud."
    parser.add_argument("output", type=Path, help=text)
    arguments.add_storage_flag(parser)
    parser.add_argument("--topic", default="/points", help="The topic to write. Default: /points.")
    parser.add_argument("--frame-id", help="The scans' frame. Default: the source bag's, or lidar.")
    arguments.add_source_flags(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a grid or a cloud.")
    arguments.add_option_flags(parser.add_argument_group("a map's grid"), GridOptions())
    arguments.add_option_flags(parser.add_argument_group("a map's cloud"), CloudOptions())

    summary = "Ray-cast a procedural street into a KITTI sequence, with poses and labels."
    parser = arguments.add_command(commands, "simulate", summary, _run_simulate)
    parser.add_argument("output", type=Path, help="The directory to create.")
    arguments.add_option_flags(parser, SimulateOptions())


def _run_convert(args: Namespace) -> None:
    from usip_core.io.recordings.bag_writer import write_bag
    from usip_core.io.recordings.bags import BagRecording

    if arguments.is_map_file(args.source):
        _export_map(args)
        return
    if args.output.suffix.lower() in GRID_SUFFIXES:
        raise InputError(
            f"a grid needs a map, and {args.source} is none; build one with `usip map`"
        )
    del args.overwrite  # A bag is never replaced, so no error may advise that flag.
    if not _TOPIC_NAME.fullmatch(args.topic):
        raise InputError(f"--topic '{args.topic}' is not a ROS topic name, such as /lidar/points")
    recording = arguments.open_source(args)
    recording.keeps_all_fields, report = True, ScanReport(len(recording))
    source = None
    if isinstance(recording, BagRecording):
        source = recording.select_source_topics(args.frame_id)
    scans = (
        dataclasses.replace(scan, frame_id=args.frame_id or scan.frame_id)
        for _, _, scan in show_progress(report.read_scans(recording), total=len(recording))
    )
    if scan_count := write_bag(args.output, scans, args.topic, args.storage, source=source):
        print_written(args, args.output, scans=scan_count)
    report.raise_errors()


def _export_map(args: Namespace) -> None:
    is_grid = args.output.suffix.lower() in GRID_SUFFIXES
    if not is_grid and args.output.suffix.lower() not in CLOUD_WRITERS:
        suffixes = ", ".join([GRID_SUFFIXES[0], *CLOUD_WRITERS])
        raise InputError(f"{args.output}: the name must end in one of {suffixes}")
    if args.output.exists() and args.output.samefile(args.source):
        raise InputError(f"{args.output} would replace the input; choose another name")
    (check_grid_paths if is_grid else check_output_path)(args.output, args.overwrite)
    grid_options = arguments.apply_flags(GridOptions(), args)
    cloud_options = arguments.apply_flags(CloudOptions(), args)

    from usip_core.mapping.map_cloud import build_map_cloud
    from usip_core.mapping.map_file import read_map
    from usip_core.mapping.occupancy_grid import build_occupancy_grid

    if is_grid:
        grid = build_occupancy_grid(read_map(args.source), grid_options)
        write_grid(args.output, grid, args.overwrite)
        print_written(args, args.output, cells=grid.cells.size)
    else:
        cloud = build_map_cloud(read_map(args.source), cloud_options)
        write_cloud(args.output, cloud, args.overwrite)
        print_written(args, args.output, points=len(cloud["xyz"]))


def _run_simulate(args: Namespace) -> None:
    from usip_core.simulation.drives import steady_drive
    from usip_core.simulation.export import write_sequence

    options = arguments.apply_flags(SimulateOptions(), args)
    step = options.speed * _SCAN_PERIOD
    scans = steady_drive(options.seed, SENSORS[options.sensor], options.scans, step)
    write_sequence(args.output, show_progress(scans, total=options.scans), _SCAN_PERIOD)
    print_written(args, args.output, scans=options.scans)
