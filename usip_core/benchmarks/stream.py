"""All stages on a paced stream, as the nodes run them: delays, CPU time, and a trace of overlap."""

import itertools
import json
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from usip_core import Completer, Detector, Localizer, Tracker, build_map
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.benchmarks.features import BenchmarkData
from usip_core.benchmarks.inputs import describe_size
from usip_core.benchmarks.timing import summarize_times
from usip_core.evaluation.tables import Table
from usip_core.io.atomic import open_atomic_output
from usip_core.io.recordings.scans import Scan
from usip_core.pipeline.graph import Pipeline, StageGraph, warm_up_stages
from usip_core.pipeline.stage import Inputs
from usip_core.pipeline.stages import create_stages

SCAN_COUNT = 100
_FREQUENCIES = (10, 20, 40)  # Hz
_RESULT = "result"


class Span(NamedTuple):
    """One stage's work on one scan. Times are in s since the first scan's submission."""

    stage: str
    stamp: int
    start: float
    end: float
    cpu_duration: float


def benchmark_stream(clouds: Sequence[Floats], trace_path: Path | None) -> dict[str, Table]:
    """Return a table of all four nodes' stages for each frequency, on consecutive (N, 3) clouds."""
    data = BenchmarkData(clouds, Path())
    scans = list(itertools.islice(data.iterate_stream(), SCAN_COUNT))
    localizer = Localizer(build_map(data.scans, device="cpu"), device="cpu")
    models = Detector(device="cpu"), Completer(device="cpu"), Tracker(device="cpu"), localizer
    warm_up_stages(create_stages(models))
    spans = {
        f"stream at {frequency} Hz, {describe_size(clouds)}": trace_stream(
            Pipeline(*models), scans, frequency
        )
        for frequency in _FREQUENCIES
    }
    if trace_path:
        write_trace(trace_path, spans)
    return {title: summarize_spans(stream_spans) for title, stream_spans in spans.items()}


def trace_stream(graph: StageGraph, scans: Sequence[Scan], frequency: float) -> list[Span]:
    """Submit `scans` at `frequency` (Hz) to a new `graph`, and return the spans of its stages.

    The span of a stage named "result" lasts from a scan's due time until all its outputs are done.
    """
    spans: list[Span] = []
    origin = time.perf_counter()

    def wrap_stage(name: str, process_scan: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
        def process_and_record(inputs: Inputs) -> Any:
            start, cpu_start = time.perf_counter() - origin, time.thread_time()
            result = process_scan(inputs)
            stamp = inputs["context"].scan.stamp if "context" in inputs else -1
            end, cpu_duration = time.perf_counter() - origin, time.thread_time() - cpu_start
            spans.append(Span(name, stamp, start, end, cpu_duration))
            return result

        return process_and_record

    for name, stage in graph.stages.items():
        stage.process_scan = wrap_stage(name, stage.process_scan)  # type: ignore[method-assign,assignment]
    graph.thread_counts = dict.fromkeys(graph.stages, 1)
    futures: list[dict[str, Future[Any]]] = []
    for index, scan in enumerate(scans):
        time.sleep(max(origin + index / frequency - time.perf_counter(), 0))
        futures.append(graph.submit_scan(scan))
    graph.wait_until_idle()
    for index, (scan, outputs) in enumerate(zip(scans, futures, strict=True)):
        if not any(future.cancelled() or future.exception() for future in outputs.values()):
            end = max(span.end for span in spans if span.stamp == scan.stamp)
            spans.append(Span(_RESULT, scan.stamp, index / frequency, end, 0.0))
    return spans


def summarize_spans(spans: Sequence[Span]) -> Table:
    """Return each stage's count of scans, wall-clock times and CPU ms, and the same for all."""
    table: Table = {}
    for name in dict.fromkeys(span.stage for span in spans if span.stage != _RESULT):
        selected = [span for span in spans if span.stage == name]
        cpu_duration = sum(span.cpu_duration for span in selected) / len(selected)
        table[name] = _summarize_durations(selected) | {"CPU ms": 1000 * cpu_duration}
    work = sorted((span.start, span.end) for span in spans if span.stage != _RESULT)
    busy_duration = latest_end = 0.0
    for start, end in work:
        busy_duration += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    table["all stages"] = _summarize_durations([span for span in spans if span.stage == _RESULT])
    table["all stages"]["busy cores"] = sum(span.cpu_duration for span in spans) / busy_duration
    return table


def write_trace(path: Path, spans_by_title: dict[str, list[Span]]) -> None:
    """Write the Trace Event Format, which Perfetto and chrome://tracing show as a timeline."""
    events = [
        {
            "ph": "X",
            "pid": title,
            "tid": span.stage,
            "name": f"{span.stamp / NANOSECONDS_PER_SECOND:.1f} s" * (span.stamp >= 0),
            "ts": 1e6 * span.start,
            "dur": 1e6 * (span.end - span.start),
        }
        for title, spans in spans_by_title.items()
        for span in spans
        if span.stage != _RESULT
    ]
    with open_atomic_output(path, overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps({"traceEvents": events}))


def _summarize_durations(spans: Sequence[Span]) -> dict[str, float]:
    durations = [1000 * (span.end - span.start) for span in spans]
    return {"scans": len(spans), **summarize_times(durations or [math.nan])}
