"""For `usip bench`: prints a node's latencies, from a scan's publication to its result, as JSON.

After each result the library processes the same scan, so that load changes affect both equally.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import usip_core
from usip_core.runtime.memory import freeze_allocations

# By node: the library class and the topic. The localizer publishes markers even without a pose.
_NODES = {
    "detector": ("Detector", "usip/keypoints"),
    "completion": ("Completer", "usip/completed"),
    "tracker": ("Tracker", "usip/tracks"),
    "localizer": ("Localizer", "usip/match_markers"),
}
_KITTI_POINT_COUNT = 125_000
_KITTI_FREQUENCY = 5.0  # Hz; at that size, leaves time for both the node and the library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node", choices=tuple(_NODES))
    parser.add_argument("source", type=Path)
    parser.add_argument("--scans", type=int, required=True)
    parser.add_argument("--map")
    args = parser.parse_args()
    (class_name, topic), map_parameter = _NODES[args.node], {"map": args.map} if args.map else {}
    with freeze_allocations():
        import torch

        from usip_core.benchmarks.timing import time_call
        from usip_core.pipeline import Pipeline
        from usip_ros.harness.replay import replay_recording
        from usip_ros.host.config import NodeOptions

        torch.set_num_threads(NodeOptions.threads)
        model: Any = getattr(usip_core, class_name)(*map_parameter.values(), device="cpu")
        model.warm_up()
    pipeline, scans, library_times = (
        Pipeline(model),
        list(usip_core.open_recording(args.source)),
        [],
    )
    frequency = _KITTI_FREQUENCY / max(len(scans[0].points) / _KITTI_POINT_COUNT, 1) ** 0.6

    def time_library(index: int) -> None:
        scan = replace(scans[index % len(scans)], stamp=round(index / frequency * 1e9))
        library_times.append(time_call(lambda scan: next(pipeline(scan)), scan))

    # A directory without stamps is played at 10 Hz times `rate`.
    player = {"input": str(args.source), "rate": frequency / 10}
    parameters = {"device": "cpu", **map_parameter}
    result = replay_recording(
        args.scans, player, args.node, parameters, [topic], on_result=time_library
    )
    if not (latencies := result.compute_latencies([topic])):
        sys.exit(f"the node published nothing on {topic}")
    print(json.dumps({"library, one thread": library_times[: args.scans], "node": latencies}))


if __name__ == "__main__":
    main()
