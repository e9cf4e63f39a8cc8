"""`usip bench`."""

import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

from usip_core.arrays import Floats, drop_invalid_returns
from usip_core.cli import arguments
from usip_core.cli.console import print_tables
from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path

_GPU_EXAMPLE_SHAPE = 128, 1280  # beams and columns: about 120,000 points
_PARTS = ("peers", "library", "command", "node", "stream")
_SCAN_FEATURES = (
    *("read", "detect", "complete", "register", "odometry", "track", "smooth", "obstacles"),
    *("map", "locate", "pose", "grid"),
)
_INPUTS = ("16-beam", "64-beam", "128-beam", "depth", "tenfold")


def add_commands(commands: Any) -> None:
    """Add `bench`."""
    summary = "Time each feature against a baseline, and as a library call, a command and a node."
    parser = arguments.add_command(commands, "bench", summary, _run_bench)
    text = "Consecutive scans that replace the simulated 64-beam ones."
    parser.add_argument("source", type=Path, nargs="?", help=text)
    for flag, choices, text in (
        ("--only", _PARTS, "The parts to time. Default: all, which takes about 20 minutes."),
        ("--features", (*_SCAN_FEATURES, "shape"), "Default: all."),
        ("--inputs", _INPUTS, "The sensors; tenfold is 64-beam with 10x the points. Default: all."),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help=text)
    text = "Time the GPU against the CPU, and its kernels against plain torch. Needs no Open3D."
    parser.add_argument("--gpu", action="store_true", help=text)
    text = "Write the stream's timeline to this .json file, which Perfetto opens."
    parser.add_argument("--trace", type=Path, help=text)
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing trace.")
    arguments.add_source_flags(parser)


def _run_bench(args: Namespace) -> None:
    from usip_core.benchmarks import stream
    from usip_core.benchmarks.gpu import benchmark_gpu
    from usip_core.benchmarks.inputs import SCAN_COUNT, make_benchmark_scans
    from usip_core.datasets.splits import iterate_readable_scans
    from usip_core.runtime.device import check_device
    from usip_core.runtime.example_scan import make_example_scan

    check_device("cuda" if args.gpu else "cpu")
    if args.trace:
        if args.gpu or "stream" not in args.only:
            raise InputError("--trace needs the part `stream`, which --only or --gpu omits")
        check_output_path(args.trace, args.overwrite)
    scans = iterate_readable_scans(arguments.open_source(args)) if args.source else ()
    count = stream.SCAN_COUNT if "stream" in args.only else SCAN_COUNT
    clouds = [drop_invalid_returns(scan.points) for scan in itertools.islice(scans, count)]
    if args.gpu:
        examples = [make_example_scan(*_GPU_EXAMPLE_SHAPE)] * SCAN_COUNT
        tables = benchmark_gpu(clouds[:SCAN_COUNT] or examples)
    else:
        tables = _run_cpu_benchmarks(args, clouds[:SCAN_COUNT])
        if "stream" in args.only:
            clouds = clouds if clouds[1:] else list(make_benchmark_scans("64-beam", clouds))
            tables |= stream.benchmark_stream(clouds, args.trace)
    print_tables(args, {title: rows for title, rows in tables.items() if rows}, digits=2)


def _run_cpu_benchmarks(args: Namespace, user_scans: list[Floats]) -> dict[str, Any]:
    from usip_core.benchmarks.cpu import benchmark_cpu
    from usip_core.benchmarks.inputs import make_benchmark_scans, make_example_shapes
    from usip_core.benchmarks.interfaces import benchmark_interfaces

    tables = {}
    if "peers" in args.only:
        tables = benchmark_cpu(make_benchmark_scans("64-beam", user_scans), args.features)
    if set(args.only) <= {"peers", "stream"}:
        return tables
    features = [feature for feature in args.features if feature != "shape"]
    for name in args.inputs if features else ():
        label = "your scans" if user_scans and name == "64-beam" else name
        scans = make_benchmark_scans(name, user_scans)
        for title, rows in benchmark_interfaces(label, scans, features, args.only).items():
            tables.setdefault(title, {}).update(rows)
    if "shape" in args.features:
        tables |= benchmark_interfaces("a ball", make_example_shapes(), ["shape"], args.only)
    return tables
