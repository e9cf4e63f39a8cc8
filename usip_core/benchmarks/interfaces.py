"""Each feature's time as a library call, a command and a node."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from usip_core.arrays import Floats
from usip_core.benchmarks.features import FEATURES, OUTPUT_PLACEHOLDER, BenchmarkData, Feature
from usip_core.benchmarks.inputs import describe_size
from usip_core.benchmarks.timing import summarize_times, time_call, time_methods
from usip_core.errors import InputError, format_error, warn_once
from usip_core.evaluation.tables import Table
from usip_core.progress import show_progress

_ROUND_COUNT = 3
_NODE_SCAN_COUNT = 25
_COMMAND_RUN_COUNT = 3


def benchmark_interfaces(
    name: str, clouds: Sequence[Floats], features: Sequence[str], interfaces: Collection[str]
) -> dict[str, Table]:
    """Return CPU times in ms by feature. `interfaces` are among library, command and node."""
    tables: dict[str, Table] = {}
    with tempfile.TemporaryDirectory() as directory:
        data, label = BenchmarkData(clouds, Path(directory)), f"{name}, {describe_size(clouds)}"
        for feature in show_progress(features, name):
            try:
                rows = _time_feature(FEATURES[feature](data), interfaces)
            except InputError as error:
                # Mapping fails on some inputs, and the other features can still be timed.
                warn_once(f"{feature} is skipped for {name}: {error}")
            else:
                tables[feature] = {f"{label}: {interface}": row for interface, row in rows.items()}
    return tables


def _time_feature(feature: Feature, interfaces: Collection[str]) -> Table:
    rows: Table = {}
    if "library" in interfaces:
        rows |= time_methods({"library": feature.library}, feature.inputs, _ROUND_COUNT)
    if "command" in interfaces and feature.command:
        times = [_time_command(feature.command) for _ in range(_COMMAND_RUN_COUNT)]
        rows["command"] = summarize_times(times)
    if "node" in interfaces and feature.node:
        rows |= _time_node(feature)
    return rows


def _time_command(arguments: Sequence[object]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        arguments = [str(a).replace(OUTPUT_PLACEHOLDER, f"{directory}/output") for a in arguments]
        # Status 3 is a rejected registration, which has done the same work.
        return time_call(lambda _: _run_module("usip_core.cli", arguments, (0, 3)), None)


def _time_node(feature: Feature) -> Table:
    if not importlib.util.find_spec("rclpy"):
        warn_once("the nodes are skipped, since rclpy is not installed")
        return {}
    arguments = [*feature.node, "--scans", _NODE_SCAN_COUNT]
    times = json.loads(_run_module("usip_ros.harness.timing", arguments, (0,)).splitlines()[-1])
    rows = {interface: summarize_times(milliseconds) for interface, milliseconds in times.items()}
    library, node = rows.values()
    node["node adds"] = node["median ms"] - library["median ms"]
    return rows


def _run_module(module: str, arguments: Sequence[object], valid_statuses: tuple[int, ...]) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode not in valid_statuses:
        raise InputError(f"{module} {arguments[0]} failed: {format_error(process.stderr[-300:])}")
    return process.stdout
