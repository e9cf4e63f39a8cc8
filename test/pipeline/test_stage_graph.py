"""Scheduling, on stages that the test blocks and releases. The timeout only ends a deadlock."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from usip_core import InputError, Scan
from usip_core.pipeline.executors import (
    MAX_BACKLOG_AGE,
    MAX_BACKLOG_COUNT,
    MAX_PENDING_COUNT,
    RECOVERY_COUNT,
    StageExecutor,
)
from usip_core.pipeline.graph import StageGraph
from usip_core.pipeline.stage import Stage
from usip_core.runtime.example_scan import make_example_scan

TIMEOUT = 60


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The executors' time, which advances only when a test sets `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("usip_core.pipeline.executors.time", clock)
    return clock


class RecordingStage(Stage):
    """Returns each scan's stamp, while `gate` is set."""

    def __init__(self, output_name, *input_names, is_stateful=False):
        self.output_name, self.input_names, self.is_stateful = output_name, input_names, is_stateful
        self.gate, self.has_started = threading.Event(), threading.Event()
        self.calls, self.failing_stamp = [], None
        self.gate.set()

    def process_scan(self, inputs):
        stamp = inputs["context"].scan.stamp
        self.has_started.set()
        assert self.gate.wait(TIMEOUT)
        assert all(inputs[name] == stamp for name in self.input_names)
        if stamp == self.failing_stamp:
            raise RuntimeError("injected")
        self.calls.append(stamp)
        return stamp

    def reset_state(self):
        self.calls.append("reset")


@pytest.fixture
def graph():
    graph = StageGraph(
        [
            RecordingStage("odometry", is_stateful=True),
            RecordingStage("pose", "odometry", is_stateful=True),
            RecordingStage("objects"),
            RecordingStage("tracks", "objects", "odometry", is_stateful=True),
        ]
    )
    yield graph
    for stage in graph.stages.values():
        stage.gate.set()


def make_scan(stamp, frame_id="lidar"):
    return Scan(make_example_scan(), stamp, frame_id)


def test_pose_sees_every_scan_while_objects_are_blocked_and_skip(graph):
    stages, published, futures = graph.stages, [], []
    graph.add_result_callback("pose", lambda scan, pose: published.append((scan.stamp, pose)))
    stages["objects"].gate.clear()
    for stamp in range(20):
        futures.append(graph.submit_scan(make_scan(stamp)))
        assert futures[-1]["pose"].result(TIMEOUT) == stamp
        assert stages["objects"].has_started.wait(TIMEOUT)
    assert published == [(stamp, stamp) for stamp in range(20)]
    assert stages["objects"].calls == []

    stages["objects"].gate.set()
    assert not wait([future["tracks"] for future in futures], TIMEOUT).not_done
    assert stages["objects"].calls == [0, 19]
    tracked = [stamp for stamp, future in enumerate(futures) if not future["tracks"].cancelled()]
    assert stages["tracks"].calls == tracked
    assert {19} <= set(tracked) <= {0, 19}


def test_full_odometry_queue_blocks_submission_and_loses_no_scan(graph):
    odometry, scan_count = graph.stages["odometry"], MAX_PENDING_COUNT + 3
    odometry.gate.clear()
    with ThreadPoolExecutor(1) as caller:
        submissions = [caller.submit(graph.submit_scan, make_scan(i)) for i in range(scan_count)]
        assert submissions[MAX_PENDING_COUNT - 1].result(TIMEOUT)["objects"].result(TIMEOUT)
        assert not submissions[-1].done()
        odometry.gate.set()
    graph.wait_until_idle()
    assert odometry.calls == graph.stages["pose"].calls == list(range(scan_count))


def test_exception_fails_only_its_stage_and_dependents_for_one_scan(graph):
    graph.stages["objects"].failing_stamp = 1
    first, second = (graph.submit_scan(make_scan(stamp)) for stamp in (1, 2))
    failed = {name for name, future in first.items() if future.exception(TIMEOUT)}
    assert failed == {"objects", "tracks"}
    assert [future.result(TIMEOUT) for future in second.values()] == [2] * 4


def test_stage_that_skips_the_scan_with_a_reset_is_still_reset(graph):
    graph.process_scan(make_scan(50))
    objects = graph.stages["objects"]
    objects.gate.clear()
    objects.has_started.clear()
    graph.submit_scan(make_scan(51))
    assert objects.has_started.wait(TIMEOUT)
    futures = [graph.submit_scan(make_scan(stamp)) for stamp in range(MAX_BACKLOG_COUNT + 3)]
    objects.gate.set()
    graph.wait_until_idle()
    assert futures[0]["tracks"].cancelled()
    calls = graph.stages["tracks"].calls
    assert calls.count("reset") == 1
    assert calls[calls.index("reset") - 1] >= 50 > calls[calls.index("reset") + 1]


@pytest.mark.parametrize(
    ("scan", "expected"),
    [
        (make_scan(11), set()),
        (make_scan(9), set()),
        (make_scan(11, "other"), {"odometry", "pose", "tracks"}),
        (make_scan(3 * 10**9), {"pose"}),
        (Scan(make_example_scan()[1:], 10, "lidar"), {"tracks"}),
    ],
    ids=["next", "one earlier stamp", "new frame", "pause", "constant stamp"],
)
def test_discontinuity_resets_the_stages_that_depend_on_it(graph, scan, expected):
    graph.process_scan(make_scan(10))
    graph.process_scan(scan)
    assert {name for name, stage in graph.stages.items() if "reset" in stage.calls} == expected


@pytest.mark.parametrize(
    ("stamps", "reset_count"),
    [((10, 11, 12, 1, 2, 3), 1), ((10, 11, 99, 13, 14, 15), 0), ((10, 12, 11, 13, 0, 15), 0)],
    ids=["lasting jump", "late stamp", "swapped and zero stamps"],
)
def test_only_a_lasting_stamp_jump_resets_the_odometry(graph, stamps, reset_count):
    for stamp in stamps:
        graph.process_scan(make_scan(stamp))
    assert graph.stages["odometry"].calls.count("reset") == reset_count


def test_repeated_scan_reaches_a_stateful_stage_once(graph):
    assert [graph.process_scan(make_scan(7))["tracks"] for _ in range(2)] == [7, 7]
    assert (graph.stages["tracks"].calls, graph.stages["objects"].calls) == ([7], [7, 7])


def test_callback_needs_an_existing_output(graph):
    with pytest.raises(InputError, match="'poses'"):
        graph.add_result_callback("poses", print)


def test_executor_keeps_a_backlog_unless_it_is_full_or_old_or_was_just_before(clock):
    executor = StageExecutor("test", can_skip=True)

    def submit_task(interval):
        clock.now += interval
        return executor.submit_task(lambda _: None, {})

    def run_burst(count, interval=0.0):
        """Return the indices that run, of `count` tasks that arrive during another."""
        gate, has_started = threading.Event(), threading.Event()
        executor.submit_task(lambda _: (has_started.set(), gate.wait(TIMEOUT)), {})
        assert has_started.wait(TIMEOUT)
        futures = [submit_task(interval) for _ in range(count)]
        gate.set()
        executor.wait_until_idle()
        return [index for index, future in enumerate(futures) if not future.cancelled()]

    assert run_burst(MAX_BACKLOG_COUNT) == list(range(MAX_BACKLOG_COUNT))
    assert run_burst(MAX_BACKLOG_COUNT + 1) == [MAX_BACKLOG_COUNT]
    assert run_burst(3) == [2]
    assert [run_burst(1) for _ in range(RECOVERY_COUNT)] == [[0]] * RECOVERY_COUNT
    assert run_burst(3) == [0, 1, 2]
    assert run_burst(2, 0.9 * MAX_BACKLOG_AGE) == [0, 1]
    assert run_burst(3, 0.6 * MAX_BACKLOG_AGE) == [2]
