import pytest

from usip_core.benchmarks import interfaces


@pytest.mark.usefixtures("_ros")
@pytest.mark.slow
def test_node_is_timed_against_library(drive, monkeypatch):
    monkeypatch.setattr(interfaces, "_COMMAND_RUN_COUNT", 1)
    monkeypatch.setattr(interfaces, "_NODE_SCAN_COUNT", 3)
    scans = [scan.points[::4] for scan in drive[:2]]
    tables = interfaces.benchmark_interfaces("few", scans, ["track"], ["command", "node"])
    rows = {name.partition(": ")[2]: row for name, row in tables["track"].items()}
    assert list(rows) == ["command", "library, one thread", "node"]
    assert all(0 < row["median ms"] <= row["p99 ms"] for row in rows.values())
    assert "node adds" in rows["node"]
