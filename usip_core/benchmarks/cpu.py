"""Each feature on the CPU, against a baseline from another library."""

import importlib.util
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from usip_core import Completer, Detector, Registrar, ShapeCompleter, read_cloud
from usip_core.arrays import Floats
from usip_core.benchmarks.inputs import describe_size, make_example_shapes
from usip_core.benchmarks.timing import Method, compare_times
from usip_core.evaluation import baselines
from usip_core.evaluation.tables import Table
from usip_core.io.formats.clouds import write_cloud

_REGISTRATION_PAIR_COUNT = 2  # the baselines take seconds per pair


def benchmark_cpu(scans: Sequence[Floats], features: Collection[str]) -> dict[str, Table]:
    """Return tables of times in ms, by title, for `features` on the (N, 3) `scans`."""
    size, tables = describe_size(scans), {}
    methods: dict[str, Method]
    if "detect" in features:
        methods = {
            "usip": Detector(device="cpu"),
            "usip, float32": Detector(device="cpu", precision="float32"),
            "Open3D ISS": baselines.detect_iss_keypoints,
        }
        tables[f"keypoints, {size}"] = compare_times(methods, scans)
    if "complete" in features:
        methods = {"usip": Completer(device="cpu")}
        methods["Open3D plane and DBSCAN"] = baselines.cluster_non_ground
        tables[f"vehicles, {size}"] = compare_times(methods, scans)
    if "register" in features:
        tables[f"registration, {size}"] = _benchmark_registration(scans)
    if "read" in features:
        tables |= _benchmark_readers(scans[0])
    if "shape" in features:
        shapes, pfnet = make_example_shapes(), baselines.build_published_pfnet()
        methods = {"usip": ShapeCompleter(device="cpu"), "PF-Net": pfnet}
        tables[f"one shape, {describe_size(shapes)}"] = compare_times(methods, shapes)
    return tables


def _benchmark_registration(scans: Sequence[Floats]) -> Table:
    registrar = Registrar(device="cpu")
    name, baseline = "Open3D FPFH and RANSAC", baselines.register_with_fpfh
    if importlib.util.find_spec("kiss_matcher"):
        name, baseline = "KISS-Matcher", baselines.register_with_kiss_matcher
    methods: dict[str, Method] = {
        "usip": lambda scan: registrar(scan, scans[0]),
        name: lambda scan: baseline(scan, scans[0]),
    }
    return compare_times(methods, scans[-_REGISTRATION_PAIR_COUNT:])


def _benchmark_readers(scan: Floats) -> dict[str, Table]:
    methods: dict[str, Method] = {"usip": read_cloud, "Open3D": baselines.read_with_open3d}
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / f"scan.{suffix}" for suffix in ("pcd", "ply", "xyz")]
        for path in paths[:2]:
            write_cloud(path, {"xyz": scan})
        np.savetxt(paths[2], scan, "%.4f")
        size = describe_size([scan])
        return {f"reading {path.suffix}, {size}": compare_times(methods, [path]) for path in paths}
