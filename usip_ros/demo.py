"""Runs the nodes over DDS, prints their rate and latency, and draws what they published."""

import itertools
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
from rclpy.serialization import deserialize_message

import usip_core
from usip_core.arrays import as_cloud
from usip_core.cli.arguments import add_source_flags, open_source
from usip_core.cli.console import INTERRUPTED_STATUS, print_table, run_command
from usip_core.cli.scan_report import ScanReport
from usip_core.errors import InputError
from usip_core.io.atomic import open_atomic_output
from usip_core.io.formats.pointcloud2 import decode_named_fields
from usip_core.io.paths import expand_user_path
from usip_core.io.recordings.scans import NO_IMU, Recording
from usip_core.labels import LABELS
from usip_core.objects.table import OBJECT_FIELDS, OBJECT_POINT_FIELDS, compute_table_corners
from usip_ros.harness.replay import OUTPUT_TYPES, ReplayResult, replay_recording
from usip_ros.host.config import RELIABILITIES
from usip_ros.outputs.messages import decode_pose_message

_SIMULATED_SCAN_COUNT = 25
_LOCALIZER_TOPICS = ("usip/pose", "usip/match_markers")


def main(arguments: list[str] | None = None) -> int:
    """Run the demo and return its exit status."""
    parser = ArgumentParser(prog="python -m usip_ros.demo", description=__doc__)
    parser.set_defaults(run=_run_demo)
    parser.register("type", Path, expand_user_path)
    parser.add_argument("input", type=Path, nargs="?", help="A recording. Default: a simulation.")
    text = "The image to write or replace. Default: demo.png."
    parser.add_argument("--picture", type=Path, default=Path("demo.png"), help=text)
    text = "Also map the scans without poses, run the localizer, and draw its poses to this file."
    parser.add_argument("--map-picture", type=Path, help=text)
    parser.add_argument("--scans", type=int, default=100, help="The scan count. Playback loops.")
    parser.add_argument("--rate", type=float, default=1.0, help="The playback speed factor.")
    text = "Publish with default DDS settings, as a driver or `ros2 bag play` does."
    parser.add_argument("--stock-publisher", choices=RELIABILITIES, help=text)
    add_source_flags(parser, has_imu=True)
    args = parser.parse_args(arguments)
    if args.scans < 2:
        parser.error(f"--scans must be 2 or more, got {args.scans}")
    status = run_command(args, "demo")
    return 0 if status == INTERRUPTED_STATUS else status


def _run_demo(args: Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        source = args.input or _simulate_street(Path(directory) / "street")
        recording, nodes, parameters = open_source(args, source), "detector completion tracker", {}
        topics = [topic for topic in OUTPUT_TYPES if topic not in _LOCALIZER_TOPICS]
        if args.map_picture:
            (site_map := usip_core.build_map(recording)).save(Path(directory) / "site.map")
            nodes, parameters = f"{nodes} localizer", {"map": f"{directory}/site.map"}
            topics.append("usip/pose")
        bag_topic, *extra_topics = args.bag_topic or [""]
        player = {"input": str(source), "bag_topic": bag_topic, "layout": args.layout}
        # The demo restamps the scans, so at another rate they would contradict the IMU.
        imu_topic = (recording.imu_topic.strip("/") if args.rate == 1 else "") or NO_IMU
        player |= {"extra_topics": ",".join(extra_topics), "imu_topic": imu_topic}
        parameters["imu_topic"] = imu_topic
        player |= {"rate": args.rate, "reliability": args.stock_publisher or "reliable"}
        is_stock = bool(args.stock_publisher)
        result = replay_recording(args.scans, player, nodes, parameters, topics, is_stock)
        print()
        print_table("node", result.summarize_nodes())
        _draw_sample(args.picture, recording, result)
    print(f"\nwrote {args.picture}")
    if args.map_picture:
        from usip_core.visualization.maps import draw_map

        messages = (deserialize_message(raw, OUTPUT_TYPES["usip/pose"]) for raw in result.poses)
        positions = [decode_pose_message(message.pose.pose)[:3, 3] for message in messages]
        with open_atomic_output(args.map_picture, overwrite=True) as temporary_path:
            draw_map(temporary_path, site_map, np.array(positions))
        print(f"wrote {args.map_picture}")


def _simulate_street(directory: Path) -> Path:
    from usip_core.simulation.drives import steady_drive
    from usip_core.simulation.export import write_sequence
    from usip_core.simulation.sensors import SENSORS

    write_sequence(directory, steady_drive(0, SENSORS["hdl64"], _SIMULATED_SCAN_COUNT), period=0.1)
    return directory


def _draw_sample(path: Path, recording: Recording, result: ReplayResult) -> None:
    from usip_core.preprocessing.config import ScanOptions
    from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
    from usip_core.visualization.scans import draw_scene
    from usip_core.visualization.scenes import build_scene

    if result.sample is None or result.sample_index is None:
        raise InputError("no scan has a result from every node; their errors are printed above")
    _, messages = result.sample

    def decode_topic(topic: str, fields: tuple[str, ...]) -> np.ndarray:
        message = deserialize_message(messages[topic], OUTPUT_TYPES[topic])
        return decode_named_fields(message, fields)

    # Like the player, this skips unreadable scans and loops.
    scans = (scan for _ in itertools.count() for *_, scan in ScanReport(1).read_scans(recording))
    points = next(itertools.islice(scans, result.sample_index, None)).points
    objects = decode_topic("usip/objects", OBJECT_FIELDS)
    scene = build_scene(
        estimate_sensor_frame(as_cloud(points), ScanOptions()),
        points,
        decode_topic("usip/keypoints", ("x", "y", "z", "sigma")),
        decode_topic("usip/completed", OBJECT_POINT_FIELDS),
        compute_table_corners(objects),
        [LABELS[int(index)] for index in objects[:, OBJECT_FIELDS.index("label")]],
    )
    with open_atomic_output(path, overwrite=True) as temporary_path:
        draw_scene(temporary_path, scene)


if __name__ == "__main__":
    sys.exit(main())
