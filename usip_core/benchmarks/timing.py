"""Wall-clock timing of several methods on the same inputs."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from usip_core.evaluation.tables import Table

type Method = Callable[[Any], object]

_ROUND_COUNT = 5


def compare_times(methods: Mapping[str, Method], inputs: Sequence[Any]) -> Table:
    """Return each method's times in ms and its speed-up over the last method, the baseline."""
    rows = time_methods(methods, inputs, _ROUND_COUNT)
    *candidates, baseline = rows.values()
    for row in candidates:
        row["speed-up"] = baseline["median ms"] / row["median ms"]
    return rows


def time_methods(methods: Mapping[str, Method], inputs: Sequence[Any], round_count: int) -> Table:
    """Return each method's times in ms. Rounds interleave them, so load changes affect all."""
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(round_count):
        for name, method in methods.items():
            # An untimed call compiles, and lets the previous method's spinning threads go idle.
            method(inputs[0])
            times[name] += [time_call(method, item) for item in inputs]
    return {name: summarize_times(milliseconds) for name, milliseconds in times.items()}


def time_call(method: Method, argument: Any) -> float:
    """Return the duration of `method(argument)` in ms."""
    start = time.perf_counter()
    method(argument)
    return 1000 * (time.perf_counter() - start)


def summarize_times(milliseconds: Sequence[float]) -> dict[str, float]:
    """Return the median and the 99th percentile, by column title."""
    median, p99 = np.percentile(milliseconds, (50, 99)).tolist()
    return {"median ms": median, "p99 ms": p99}
