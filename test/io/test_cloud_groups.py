"""The assignment of several LiDARs' clouds to scans."""

import numpy as np
import pytest

from usip_core.io.recordings.cloud_groups import Cloud, CloudGrouper

MILLISECOND = 10**6


def make_clouds(frame_id, stamps, topic="/points", latency=0):
    """`stamps` and `latency` are in milliseconds."""
    return [
        Cloud(topic, frame_id, stamp * MILLISECOND, None, (stamp + latency) * MILLISECOND)
        for stamp in stamps
    ]


def group_clouds(*streams, delays_first=True):
    grouper = CloudGrouper("/points", delays_first)
    clouds = sorted((cloud for stream in streams for cloud in stream), key=lambda c: c.receive_time)
    return [
        group for cloud in clouds for group in grouper.add_cloud(cloud)
    ] + grouper.flush_groups()


def list_stamps(groups, frame_id):
    return [c.stamp // MILLISECOND for g in groups for c in g.clouds if c.frame_id == frame_id]


@pytest.mark.parametrize("topic", ["/points", "/rear"])
@pytest.mark.parametrize("period", [50, 100, 200])
@pytest.mark.parametrize("phase", [1, 30, 50, 80])
def test_clouds_are_assigned_once_to_the_nearest_scan(topic, period, phase):
    jitter = np.random.default_rng(phase).integers(0, 4, 100)
    front = range(0, 2001, 100)
    rear = [stamp + int(jitter[i]) for i, stamp in enumerate(range(phase, 1990, period))]
    groups = group_clouds(make_clouds("front", front), make_clouds("rear", rear, topic, 5))
    assert {group.frame_id for group in groups} == {"front"}
    assert (list_stamps(groups, "front"), list_stamps(groups, "rear")) == (list(front), rear)
    # The first groups do not wait for a source whose period is still unknown.
    for group in groups[3:]:
        offsets = [cloud.stamp - group.clouds[0].stamp for cloud in group.clouds]
        assert max(map(abs, offsets)) <= 60 * MILLISECOND
        assert not group.warnings


def test_group_is_returned_as_soon_as_it_is_complete():
    grouper = CloudGrouper("/points")
    for cloud in make_clouds("front", [0, 100]):
        assert len(grouper.add_cloud(cloud)) == 1
    grouper.add_cloud(*make_clouds("rear", [110], "/rear"))
    assert not grouper.add_cloud(*make_clouds("front", [200]))
    (group,) = grouper.add_cloud(*make_clouds("rear", [210], "/rear"))
    assert (list_stamps([group], "rear")[-1], group.clouds[0].period) == (210, 0.1)


@pytest.mark.parametrize("delays_first", [False, True])
@pytest.mark.parametrize("count", [1, 2, 20])
def test_lasting_change_of_frame_is_not_merged(count, delays_first):
    stamps = range(0, 500 + 100 * count, 100)
    streams = make_clouds("old", stamps[:5]), make_clouds("new", stamps[5:])
    groups = group_clouds(*streams, delays_first=delays_first)
    assert [group.frame_id for group in groups] == ["old"] * 5 + ["new"] * count
    assert [[c.stamp // MILLISECOND for c in g.clouds] for g in groups] == [[s] for s in stamps]


@pytest.mark.parametrize("topic", ["/points", "/rear"])
@pytest.mark.parametrize("failed_frame", ["front", "rear"])
def test_scans_continue_in_their_frame_while_one_lidar_is_silent(topic, failed_frame):
    stamps = {"front": range(0, 4000, 100), "rear": range(20, 4000, 100)}
    stamps[failed_frame] = [stamp for stamp in stamps[failed_frame] if not 1000 <= stamp < 3000]
    streams = make_clouds("front", stamps["front"]), make_clouds("rear", stamps["rear"], topic)
    groups = group_clouds(*streams)
    assert [group.frame_id for group in groups] == ["front"] * 40
    assert all(list_stamps(groups, frame_id) == list(stamps[frame_id]) for frame_id in stamps)


@pytest.mark.parametrize("offset", [-37_000, 37_000])
def test_lidar_on_another_clock_is_reported_and_not_merged(offset):
    stamps = range(100_000, 102_000, 100)
    rear = make_clouds("rear", [stamp + offset for stamp in stamps], "/rear", 5 - offset)
    groups = group_clouds(make_clouds("front", stamps), rear)
    assert (list_stamps(groups, "front"), list_stamps(groups, "rear")) == (list(stamps), [])
    assert f"{offset / 1000:+.0f}" in groups[0].warnings["/rear", "rear"]


def test_frame_that_returns_after_a_timeout_is_merged():
    grouper, groups = CloudGrouper("/points"), []
    for index in range(10):
        (cloud,) = make_clouds(("front", "rear")[index % 2], [50 * index])
        groups += grouper.add_cloud(cloud) + grouper.flush_groups()
    assert len({group.frame_id for group in groups[1:]}) == 1
    assert {cloud.frame_id for cloud in groups[-1].clouds} == {"front", "rear"}
