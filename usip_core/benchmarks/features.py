"""How each feature is invoked as a library call, a command and a node."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import usip_core
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.benchmarks.timing import Method
from usip_core.io.recordings.scans import Scan
from usip_core.mapping.map_file import read_map
from usip_core.mapping.occupancy_grid import build_occupancy_grid
from usip_core.pipeline.graph import Pipeline, StageGraph
from usip_core.pipeline.stages import ObstacleStage
from usip_core.preprocessing.config import FrameOptions, ObstacleOptions

OUTPUT_PLACEHOLDER = "<output>"  # in a command, replaced by a path that does not exist yet
_CPU = ("--device", "cpu")
_SCAN_PERIOD = NANOSECONDS_PER_SECOND // 10


class Feature(NamedTuple):
    library: Method  # called with each of `inputs`
    inputs: Sequence[Any]
    command: Sequence[object] = ()  # the arguments of `usip`
    node: Sequence[object] = ()  # the arguments of `usip_ros.harness.timing`


@dataclass(frozen=True)
class BenchmarkData:
    """Consecutive (N, 3) clouds. Their files and bag are written to `directory` on first use."""

    clouds: Sequence[Floats]
    directory: Path

    @property
    def scans(self) -> list[Scan]:
        return [Scan(cloud, i * _SCAN_PERIOD, "lidar") for i, cloud in enumerate(self.clouds)]

    @functools.cached_property
    def files(self) -> list[Path]:
        (self.directory / "scans").mkdir()
        clouds = _append_reversed(self.clouds)
        files = [self.directory / f"scans/{index}.npy" for index in range(len(clouds))]
        for file, cloud in zip(files, clouds, strict=True):
            np.save(file, cloud)
        return files

    @functools.cached_property
    def bag(self) -> Path:
        from usip_core.io.recordings.bag_writer import write_bag  # `--gpu` needs no bag library

        write_bag(self.directory / "bag", self.scans, "/points", "mcap")
        return self.directory / "bag"

    @functools.cached_property
    def map_path(self) -> Path:
        registrar, path = usip_core.Registrar(device="cpu"), self.directory / "benchmark.map"
        # Every scan is a keyframe, so that a query has as many candidates as in a large map.
        keyframes = [(cloud, registrar(cloud, self.clouds[0]).transform) for cloud in self.clouds]
        usip_core.build_map(keyframes, device="cpu", spacing=0.0, check_poses=False).save(path)
        return path

    def iterate_stream(self) -> Iterator[Scan]:
        """Yield the scans forward and backward without end, with increasing stamps."""
        for index, scan in enumerate(itertools.cycle(_append_reversed(self.scans))):
            yield replace(scan, stamp=index * _SCAN_PERIOD)

    def make_stream_method(self, pipeline: Pipeline) -> Method:
        """Return a method that passes the next scan of an endless stream to `pipeline`."""
        stream = self.iterate_stream()
        return lambda _: list(pipeline(next(stream)))


def _append_reversed[Item](items: Sequence[Item]) -> list[Item]:
    """Forward and then backward, so that looped playback has no jump in the pose."""
    return [*items, *items[-2:0:-1]]


def _prepare_read(data: BenchmarkData) -> Feature:
    scans = itertools.chain.from_iterable(map(usip_core.open_recording, itertools.repeat(data.bag)))
    return Feature(lambda _: next(scans), data.clouds, ["convert", data.bag, OUTPUT_PLACEHOLDER])


def _prepare_detect(data: BenchmarkData) -> Feature:
    command, node = ["detect", data.files[0], *_CPU], ["detector", data.files[0].parent]
    return Feature(usip_core.Detector(device="cpu"), data.clouds, command, node)


def _prepare_complete(data: BenchmarkData) -> Feature:
    command, node = ["complete", data.files[0], *_CPU], ["completion", data.files[0].parent]
    return Feature(usip_core.Completer(device="cpu"), data.clouds, command, node)


def _prepare_register(data: BenchmarkData) -> Feature:
    registrar = usip_core.Registrar(device="cpu")
    command = ["register", data.files[len(data.clouds) - 1], data.files[0], *_CPU]
    return Feature(lambda cloud: registrar(cloud, data.clouds[0]), data.clouds[-2:], command)


def _prepare_odometry(data: BenchmarkData) -> Feature:
    return Feature(data.make_stream_method(Pipeline(odometry=True)), data.clouds)


def _prepare_track(data: BenchmarkData) -> Feature:
    library = data.make_stream_method(Pipeline(usip_core.Tracker(device="cpu")))
    command, node = ["track", data.bag, *_CPU], ["tracker", data.files[0].parent]
    return Feature(library, data.clouds, command, node)


def _prepare_map(data: BenchmarkData) -> Feature:
    library = functools.partial(usip_core.build_map, device="cpu")
    return Feature(library, [data.scans], ["map", data.bag, OUTPUT_PLACEHOLDER, *_CPU])


def _prepare_locate(data: BenchmarkData) -> Feature:
    map_path = data.map_path
    command = ["locate", data.files[0], map_path, *_CPU]
    node = ["localizer", data.files[0].parent, "--map", map_path]
    return Feature(usip_core.Localizer(map_path, device="cpu"), data.clouds[:3], command, node)


def _prepare_pose(data: BenchmarkData) -> Feature:
    pipeline = Pipeline(usip_core.Localizer(data.map_path, device="cpu"))
    command = ["locate", data.bag, data.map_path, *_CPU]
    return Feature(data.make_stream_method(pipeline), data.clouds, command)


def _prepare_grid(data: BenchmarkData) -> Feature:
    command = ["convert", data.map_path, f"{OUTPUT_PLACEHOLDER}.yaml"]
    return Feature(build_occupancy_grid, [read_map(data.map_path)], command)


def _prepare_obstacles(data: BenchmarkData) -> Feature:
    graph = StageGraph([ObstacleStage(FrameOptions(), ObstacleOptions())])
    return Feature(graph.process_scan, data.scans)


def _prepare_smooth(data: BenchmarkData) -> Feature:
    tracker = usip_core.Tracker(device="cpu")
    results = [tracker(scan.points, scan.stamp) for scan in data.scans]
    command = ["track", data.bag, "--smooth", *_CPU]
    return Feature(lambda tracks: list(usip_core.smooth_tracks(tracks)), [results], command)


def _prepare_shape(data: BenchmarkData) -> Feature:
    command = ["complete", "--shape", data.files[0], *_CPU]
    return Feature(usip_core.ShapeCompleter(device="cpu"), data.clouds, command)


FEATURES: dict[str, Callable[[BenchmarkData], Feature]] = {
    "read": _prepare_read,
    "detect": _prepare_detect,
    "complete": _prepare_complete,
    "register": _prepare_register,
    "odometry": _prepare_odometry,
    "track": _prepare_track,
    "smooth": _prepare_smooth,
    "obstacles": _prepare_obstacles,
    "map": _prepare_map,
    "locate": _prepare_locate,
    "pose": _prepare_pose,
    "grid": _prepare_grid,
    "shape": _prepare_shape,
}
