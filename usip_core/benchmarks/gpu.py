"""The GPU pipelines against the CPU, and each of their kernels against the plain torch backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cuda_ext
from cuda_ext import plain
from usip_core import Completer, Detector, ShapeCompleter
from usip_core.arrays import Floats
from usip_core.benchmarks.inputs import describe_size, make_example_shapes
from usip_core.benchmarks.timing import Method, compare_times
from usip_core.errors import format_error, warn_once
from usip_core.evaluation.tables import Table
from usip_core.ops.dispatch import enable_fixed_shapes
from usip_core.runtime.cuda_graphs import capture_graph

_REPEAT_COUNT = 4
# Destroying a CUDA graph could free memory that the others use; see `runtime.cuda_graphs`.
_live_graphs: list[object] = []


class KernelRecorder:
    """A proxy for a kernel backend that records one call for each kernel and input shape."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.calls: dict[str, tuple[str, tuple[Any, ...]]] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def record_call(*arguments: Any) -> Any:
            copies = tuple(a.clone() if torch.is_tensor(a) else a for a in arguments)
            sizes = ["x".join(map(str, a.shape)) if torch.is_tensor(a) else a for a in copies[:3]]
            self.calls.setdefault(f"{name}({', '.join(map(str, sizes))})", (name, copies))
            return getattr(self._backend, name)(*arguments)

        return record_call


def benchmark_gpu(scans: Sequence[Floats]) -> dict[str, Table]:
    """Return tables of times in ms on the (N, 3) `scans`, including host-device transfers."""
    tables, recorder = {}, KernelRecorder(cuda_ext.get_backend())
    tasks: dict[str, tuple[Callable[..., Any], Sequence[Floats]]] = {
        "street keypoints": (functools.partial(Detector, model="street"), scans),
        "local keypoints": (functools.partial(Detector, model="local"), scans),
        "completed objects": (Completer, scans),
        "one shape": (ShapeCompleter, make_example_shapes()),
    }
    for task, (create_model, inputs) in tasks.items():
        model = create_model(device="cuda")
        methods: dict[str, Method] = {"GPU": model, "CPU": create_model(device="cpu")}
        rows = tables[f"{task}, {describe_size(inputs)}"] = compare_times(methods, inputs)
        rows["GPU"] |= _profile_device(model, inputs[0])
        # A new backend gets new CUDA graphs, and capturing them calls every kernel.
        with cuda_ext.select_backend(recorder):
            model(inputs[0])
    try:
        with torch.inference_mode(), enable_fixed_shapes():
            tables["kernels"] = time_kernels(recorder, _capture_method)
    except RuntimeError as error:  # plain torch can exhaust a small GPU's memory
        warn_once(f"the kernels are not timed: {format_error(error)}")
    return tables


def _profile_device(model: Method, points: Floats) -> dict[str, float]:
    """Return the count and the total duration of one call's kernels and copies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        model(points)
    events = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    return {"launches": len(events), "device ms": sum(e.device_time for e in events) / 1000}


def time_kernels(recorder: KernelRecorder, wrap: Callable[[Callable[[], Any]], Method]) -> Table:
    """Return each recorded call's median ms on both backends. `wrap` makes a call a Method."""
    table, backends = {}, {"ms": cuda_ext.get_backend(), "plain torch ms": plain}
    for label, (name, arguments) in recorder.calls.items():
        methods = {
            column: wrap(functools.partial(getattr(backend, name), *arguments))
            for column, backend in backends.items()
        }
        rows = compare_times(methods, range(_REPEAT_COUNT))
        times = {column: row["median ms"] for column, row in rows.items()}
        table[label] = times | {"speed-up": rows["ms"]["speed-up"]}
    return table


def _capture_method(function: Callable[[], Any]) -> Method:
    """The pipelines replay CUDA graphs, so Python's launch overhead is excluded here too."""
    replay_graph, _ = capture_graph(function)
    _live_graphs.append(replay_graph)

    def replay_and_synchronize(_: object) -> None:
        replay_graph()
        torch.cuda.synchronize()

    return replay_and_synchronize
