"""Global localization in a large map of real sites, distractors and simulated streets."""

import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from usip_core import Detector, Localizer, Registrar
from usip_core.arrays import Floats
from usip_core.datasets.places import PlacePoses
from usip_core.errors import WarningLog
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.tables import Table
from usip_core.geometry import compute_pose_error, make_yaw_pose, transform_points
from usip_core.io.formats.clouds import read_cloud
from usip_core.localization.config import LocalizerOptions
from usip_core.mapping.map_file import Keyframe, KeypointMap, join_keyframes
from usip_core.preprocessing.preprocessed_scan import preprocess_cloud
from usip_core.progress import show_progress
from usip_core.registration.alignment import extract_features
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import sample_named_lidar
from usip_core.simulation.street import Street

type _PosedScans = Iterator[tuple[Floats, Floats]]

_REAL_SPACING = 8.0  # m between keyframes
_SIMULATED_SPACING = 5.0  # m
_KEYFRAMES_PER_STREET = 40
_QUERIES_PER_STREET = 2
_MAX_UNMAPPED_COUNT = 20  # simulated streets, and scans per real site
_FIRST_SEED = 500_000  # disjoint from training's seeds and from typical `usip simulate` seeds


class _Query(NamedTuple):
    row_name: str
    points: Floats
    pose: Floats | None  # None if the site is not in the map


def score_localization(
    sites: Sequence[PlacePoses],
    distractors: Sequence[Sequence[Path]],
    keyframe_count: int,
    settings: Mapping[str, Any],
) -> dict[str, Table]:
    """Return outcomes for maps of 10 % and 100 % of `keyframe_count`. Sites are 1 km apart."""
    detector, seeds = Registrar(**settings).detector, itertools.count(_FIRST_SEED)
    offsets = (make_yaw_pose(0, (0, 1e3 * n, 0)) for n in itertools.count())
    real, queries, tables = [], [], {}
    for site, offset in zip(sites, offsets, strict=False):
        keyframe_scans, query_scans = _split_site(site, offset)
        real += _make_keyframes(detector, keyframe_scans)
        queries += [_Query("real", *scan) for scan in query_scans]
    paths = itertools.chain.from_iterable(distractors)
    others = _make_keyframes(detector, ((read_cloud(path), next(offsets)) for path in paths))
    unmapped = [
        _Query("simulated, unmapped", points, None)
        for seed in itertools.islice(seeds, min(_MAX_UNMAPPED_COUNT, keyframe_count // 100 + 1))
        for points, _ in _simulate_street(seed, 0, next(offsets))[1]
    ]
    unmapped_paths = [path for site in sites for path in list(site)[:_MAX_UNMAPPED_COUNT]]
    for map_size in (keyframe_count // 10, keyframe_count):
        missing_counts = range(map_size - len(real) - len(others), 0, -_KEYFRAMES_PER_STREET)
        for count in show_progress(missing_counts, "mapping streets"):
            count = min(count, _KEYFRAMES_PER_STREET)
            keyframe_scans, query_scans = _simulate_street(next(seeds), count, next(offsets))
            others += _make_keyframes(detector, keyframe_scans)
            queries += [_Query("simulated", *scan) for scan in query_scans]
        full_map = _build_map(detector, real + others)
        table = _run_queries(full_map, queries + unmapped, settings)
        if others:
            unmapped_real = [_Query("real, unmapped", read_cloud(p), None) for p in unmapped_paths]
            table |= _run_queries(_build_map(detector, others), unmapped_real, settings)
        kilobytes = _measure_file_size(full_map) / 1000 / len(full_map)
        tables[f"map of {len(full_map)} keyframes, {kilobytes:.1f} kB each"] = table
    return tables


def create_localizer(keypoint_map: KeypointMap, settings: Mapping[str, Any]) -> Localizer:
    """Return a Localizer with those of a Registrar's `settings` that a map does not determine."""
    names = {"device", *LocalizerOptions().to_dict()} & settings.keys()
    return Localizer(keypoint_map, **{name: settings[name] for name in names})


def _make_keyframes(detector: Detector, scans: _PosedScans) -> list[Keyframe]:
    model, keyframes = detector.get_model("street", 0.0), []
    for points, pose in scans:
        scan = preprocess_cloud(points, detector.options, WarningLog())
        features = extract_features(model, scan)
        keyframes.append(Keyframe.from_features(features, pose @ scan.frame.pose))
    return keyframes


def _build_map(detector: Detector, keyframes: list[Keyframe]) -> KeypointMap:
    non_empty = [keyframe for keyframe in keyframes if len(keyframe.xyz)]
    return join_keyframes(non_empty, np.eye(4), detector.get_model("street", 0.0).weight_files)


def _split_site(site: PlacePoses, offset: Floats) -> tuple[_PosedScans, _PosedScans]:
    """Return the keyframes, and as queries the scans that are far enough from all of them."""

    def is_beyond(path: Path, distance: float) -> bool:
        return all(compute_pose_error(site[path], site[key])[0] >= distance for key in keyframes)

    def read_scan(path: Path) -> tuple[Floats, Floats]:
        return read_cloud(path), offset @ site[path]

    keyframes: list[Path] = []
    for path in sorted(site):
        if is_beyond(path, _REAL_SPACING):
            keyframes.append(path)
    queries = [path for path in sorted(site) if is_beyond(path, THRESHOLDS.min_query_distance)]
    return map(read_scan, keyframes), map(read_scan, queries)


def _simulate_street(seed: int, count: int, offset: Floats) -> tuple[_PosedScans, _PosedScans]:
    """Return `count` keyframes, and queries midway between two of them with a lateral offset."""
    rng = np.random.default_rng(seed)
    street, sensor = Street(seed, max(count, 4) * _SIMULATED_SPACING), sample_named_lidar(rng)
    scanner = Scanner(street)

    def simulate_scan(step: float, lateral_offset: float = 0.0) -> tuple[Floats, Floats]:
        pose = street.sensor_pose(step * _SIMULATED_SPACING, sensor.height)
        pose = pose @ make_yaw_pose(0, (0, lateral_offset, 0))
        return scanner.scan(sensor, pose, rng).points, offset @ pose

    steps = rng.integers(max(count, 1), size=_QUERIES_PER_STREET) + 0.5
    lateral_offsets = rng.uniform(-0.8, 0.8, len(steps))
    return map(simulate_scan, range(count)), map(simulate_scan, steps, lateral_offsets)


def _measure_file_size(keypoint_map: KeypointMap) -> int:
    with tempfile.TemporaryDirectory() as directory:
        keypoint_map.save(Path(directory) / "map")
        return (Path(directory) / "map").stat().st_size


def _run_queries(
    keypoint_map: KeypointMap, queries: list[_Query], settings: Mapping[str, Any]
) -> Table:
    localizer, rng = create_localizer(keypoint_map, settings), np.random.default_rng(0)
    localizer.warm_up()
    table: Table = defaultdict(lambda: {"queries": 0, "right": 0, "wrong": 0, "refused": 0})
    seconds = defaultdict(list)
    for name, points, truth in queries:
        rotation = make_yaw_pose(rng.uniform(0, 2 * np.pi))
        points, start = transform_points(rotation, points), time.perf_counter()
        result = localizer(points)
        seconds[name].append(time.perf_counter() - start)
        error = np.inf if truth is None else compute_pose_error(result.transform @ rotation, truth)
        outcome = "right" if np.less(error, THRESHOLDS.loose_pose_error).all() else "wrong"
        table[name][outcome if result.success else "refused"] += 1
        table[name]["queries"] += 1
    return {n: row | {"median ms": 1000 * float(np.median(seconds[n]))} for n, row in table.items()}
