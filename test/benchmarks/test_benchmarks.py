import json

import numpy as np
import pytest

from usip_core.benchmarks import inputs, interfaces, stream, timing
from usip_core.benchmarks.features import FEATURES


@pytest.fixture(autouse=True)
def _reduce_repetitions(monkeypatch):
    monkeypatch.setattr(interfaces, "_ROUND_COUNT", 1)
    monkeypatch.setattr(timing, "_ROUND_COUNT", 1)
    monkeypatch.setattr(inputs, "SCAN_COUNT", 2)


def test_every_feature_is_timed_as_library_call(usip):
    tables = json.loads(usip("bench", "--only", "library", "--inputs", "16-beam", "--json"))
    assert list(tables) == list(FEATURES)
    assert all(tables.values())
    assert all(row["median ms"] > 0 for table in tables.values() for row in table.values())


def test_large_inputs_have_expected_size(drive):
    user_scans = [drive[0].points]
    assert len(inputs.make_benchmark_scans("tenfold", user_scans)[0]) == 10 * len(user_scans[0])
    depth = inputs.make_benchmark_scans("depth", user_scans)[0]
    assert len(depth) > 200_000
    assert np.all(np.abs(depth[:, 1]) < depth[:, 0])


def test_bench_reports_speed_up_over_baseline(usip, drive, tmp_path):
    np.save(tmp_path / "scan.npy", drive[0].points[::8])
    tables = json.loads(usip("bench", tmp_path / "scan.npy", "--only", "peers", "--json"))
    assert len(tables) == 7
    for candidate, *_, baseline in (table.values() for table in tables.values()):
        assert candidate["speed-up"] == pytest.approx(
            baseline["median ms"] / candidate["median ms"]
        )


def test_stream_is_traced_by_stage(usip, monkeypatch, tmp_path, sequence):
    monkeypatch.setattr(stream, "SCAN_COUNT", 2)
    monkeypatch.setattr(stream, "_FREQUENCIES", (20,))
    arguments = "bench", sequence, "--only", "stream", "--trace", tmp_path / "trace.json", "--json"
    (table,) = json.loads(usip(*arguments)).values()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"] for event in events}
    assert names == set(table) - {"all stages"} >= {"keypoints", "objects", "tracks", "pose"}
    assert table["all stages"]["scans"] >= 1
    assert "--overwrite" in usip(*arguments, status=1)


def test_busy_cores_count_overlap_but_not_idle_time():
    spans = [
        stream.Span("a", 0, 0, 2, 2),
        stream.Span("b", 0, 1, 2, 1),
        stream.Span("a", 1, 9, 10, 1),
    ]
    assert stream.summarize_spans(spans)["all stages"]["busy cores"] == pytest.approx(4 / 3)
