"""The stage graph, and `Pipeline`, which builds one from models."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from numpy.typing import ArrayLike

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.io.recordings.scans import Scan
from usip_core.pipeline.executors import StageExecutor
from usip_core.pipeline.stage import Inputs, Stage
from usip_core.pipeline.stages import Model, create_stages
from usip_core.pipeline.stream import Stream, StreamContext
from usip_core.preprocessing.config import FrameOptions
from usip_core.runtime.example_scan import make_example_scan


class StageGraph:
    """Runs one stream's `stages`, given in topological order. Call it from one thread at a time.

    is_stream: false for unrelated clouds, so that no state is kept between them.
    """

    def __init__(self, stages: Iterable[Stage[Any]], is_stream: bool = True) -> None:
        self.stages: dict[str, Stage[Any]] = {}
        self.thread_counts: dict[str, int] = {}  # torch's, by output name
        self.paused_names: set[str] = set()  # stages that `submit_scan` omits; none may be an input
        self._stream = Stream(is_stream)
        self._executors: dict[str, StageExecutor] = {}
        self._callbacks: dict[str, list[Callable[[Scan, Any], None]]] = defaultdict(list)
        # For each stateful stage: its last scan's number, its reset count then, and its result.
        self._last_results: dict[str, tuple[int, int, Any]] = {}
        self.set_stages(stages)

    def set_stages(self, stages: Iterable[Stage[Any]]) -> None:
        """Reconfigure with `stages`. A running stateful stage stays, and takes the new options."""
        previous, self.stages = self.stages, {stage.output_name: stage for stage in stages}
        for name, stage in previous.items():
            if stage.is_stateful and name in self.stages:
                stage.options, self.stages[name] = self.stages[name].options, stage
        self._frame_options = {
            name: stage.options.select_fields(FrameOptions)
            for name, stage in self.stages.items()
            if "request" not in stage.input_names
        }

    def add_result_callback(self, output_name: str, callback: Callable[[Scan, Any], None]) -> None:
        """Call `callback(scan, result)` in the stage's thread, as soon as it has each result."""
        if output_name not in self.stages:
            raise InputError(f"no stage has the output '{output_name}', only {list(self.stages)}")
        self._callbacks[output_name].append(callback)

    def submit_scan(
        self,
        scan: Scan,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        guess: Floats | None = None,
    ) -> dict[str, Future[Any]]:
        """Return a future for each output name. It is cancelled if its stage skips the scan.

        Blocks while the queue of a stage that needs every scan is full. The caller must not modify
        the scan's arrays afterwards. guess: 4x4 odom_from_scan by the robot's own odometry.
        """
        context = self._stream.add_scan(scan, up, origin, guess)
        scans = {options: Future[Any]() for options in self._frame_options.values()}
        for options, future in scans.items():
            try:
                future.set_result(self._stream.preprocess_scan(context, options))
            except Exception as error:
                future.set_exception(error)
        futures: dict[str, Future[Any]] = {}
        for name, options in self._frame_options.items():
            if name in self.paused_names:
                continue
            stage = self.stages[name]
            inputs = {key: futures[key] for key in stage.input_names if key in futures}
            if name not in self._executors:
                can_skip = not stage.is_stateful or any(self._executors[k].can_skip for k in inputs)
                self._executors[name] = StageExecutor(name, can_skip)
            run, inputs["scan"] = functools.partial(self._run_stage, stage, context), scans[options]
            futures[name] = self._executors[name].submit_task(run, inputs)
        return futures

    def process_scan(
        self,
        scan: Scan,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        guess: Floats | None = None,
    ) -> dict[str, Any]:
        """Return each output by name, and the PreprocessedScan as "scan". It starts no thread."""
        self.wait_until_idle()
        context = self._stream.add_scan(scan, up, origin, guess)
        preprocess = functools.cache(functools.partial(self._stream.preprocess_scan, context))
        results: dict[str, Any] = {}
        for name, options in self._frame_options.items():
            results["scan"] = preprocess(options)
            results[name] = self._run_stage(self.stages[name], context, results)
        return results

    def wait_until_idle(self) -> None:
        """Block until every submitted scan is done."""
        for executor in self._executors.values():
            executor.wait_until_idle()

    def add_imu(
        self, stamp: int, angular_velocity: ArrayLike, linear_acceleration: ArrayLike
    ) -> None:
        """Add an IMU sample from any thread: ns, (3,) rad/s, and (3,) m/s² with gravity.

        Both vectors are in the scans' axes. Add a sweep's samples before its scan if possible.
        """
        self._stream.imu.add_sample(stamp, angular_velocity, linear_acceleration)

    def set_imu_position(self, position: ArrayLike) -> None:
        """Set the IMU's (3,) position in the scans' frame, in meters."""
        self._stream.imu.set_position(position)

    def hint(self, body_pose: Floats) -> None:
        """Search for the next scans near this approximate 4x4 map_from_body, in meters."""
        self._stream.reset_pose(body_pose)

    def relocalize(self) -> None:
        """Search the whole map for the next scan."""
        self._stream.reset_pose()

    def _get_tracks(self, context: StreamContext) -> tuple[int, Any] | None:
        scan_number, reset_count, tracks = self._last_results.get("tracks", (0, -1, None))
        is_current = reset_count == context.reset_counts["tracks"]
        return (context.scan_number - scan_number, tracks) if is_current else None

    def _run_stage(self, stage: Stage[Any], context: StreamContext, inputs: Inputs) -> Any:
        name = stage.output_name
        # torch keeps a thread count for each thread that calls it.
        if (count := self.thread_counts.get(name)) and count != torch.get_num_threads():
            torch.set_num_threads(count)
        scan_number, reset_count, result = self._last_results.get(name, (0, 0, None))
        if reset_count != context.reset_counts[name]:
            stage.reset_state()
        # A repeated scan is no new measurement, so a stateful stage repeats its result.
        if (scan_number, reset_count) != (context.scan_number, context.reset_counts[name]):
            inputs = {**inputs, "context": context, "latest_tracks": self._get_tracks(context)}
            result = stage.process_scan(inputs)
            if getattr(result, "needs_global_registration", False):
                response = self.stages["global_registration"].process_scan({"request": result})
                result = stage.process_scan({**inputs, "global_registration": response})
        if stage.is_stateful:
            self._last_results[name] = context.scan_number, context.reset_counts[name], result
        for callback in self._callbacks[name]:
            callback(context.scan, result)
        return result


class Pipeline(StageGraph):
    """The stage graph of at most one Detector, Completer or ObjectDetector, Tracker and Localizer.

    odometry: also yield the sensor's motion.
    weights: "simulated" or "default", for the odometry's keypoints; by default as in `models`.
    deskew: "auto", "on" or "off", for the odometry; by default as in `models`.
    """

    def __init__(
        self,
        *models: Model,
        is_stream: bool = True,
        odometry: bool = False,
        weights: str = "",
        deskew: str = "",
    ) -> None:
        super().__init__(create_stages(models, is_stream, odometry, weights), is_stream)
        if deskew and (stage := self.stages.get("odometry")):
            stage.options = stage.options.replace_fields({"deskew": deskew})
        if len(set(self._frame_options.values())) > 1:
            raise InputError("a pipeline's stages must agree on the ranges, up, unit and origin")
        names = "keypoints", "objects", *["odometry"] * odometry, "tracks", "pose"
        self._output_names = [name for name in names if name in self.stages]

    def __call__(
        self,
        scan: Scan,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        guess: Floats | None = None,
    ) -> Iterator[Any]:
        """Yield keypoints, objects, odometry, tracks and the pose, each if it has that stage."""
        return map(self.process_scan(scan, up, origin, guess).get, self._output_names)


def warm_up_stages(stages: list[Stage[Any]]) -> None:
    """Load and compile every kernel, also those of a second and third scan. Discard `stages`."""
    for stage in stages:
        stage.warm_up()
    graph = StageGraph(stages)
    for index in range(3 * any(stage.is_stateful for stage in stages)):
        points = transform_points(make_yaw_pose(0, (-2.0 * index, 0, 0)), make_example_scan())
        graph.process_scan(Scan(points, index * NANOSECONDS_PER_SECOND // 2, ""), origin=(0, 0, 0))
