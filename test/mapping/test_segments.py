"""Recordings with gaps and lost stretches, and maps that a second recording extends."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from posed_scans import STREET_SENSOR, compute_map_from_world, simulate_street_scan

from usip_core import InputError, Localizer, Scan, build_map
from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose
from usip_core.mapping import omissions
from usip_core.mapping.map_builder import IncompleteMapError, MapBuilder
from usip_core.mapping.map_file import read_map
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.street import Street
from usip_core.simulation.traps import trap_scans

pytest.importorskip("gtsam")

simulate_scan = functools.cache(simulate_street_scan)


@functools.cache
def simulate_other_street():
    scanner, rng = Scanner(Street(4)), np.random.default_rng(0)
    return [
        scanner.scan(STREET_SENSOR, make_yaw_pose(0, (x, 0, 1.8)), rng).points for x in range(4)
    ]


def list_clouds(positions):
    return [simulate_scan(x)[0] for x in positions]


def list_true_poses(positions):
    return np.array([simulate_scan(x)[1] for x in positions])


def make_scans(clouds):
    return [Scan(points, index * 10**8) for index, points in enumerate(clouds)]


def run_slam(clouds, gap_index=np.inf, guesses=None, **keywords):
    """The scans are 0.1 s apart, with a gap of 20 s before `gap_index`."""
    builder = MapBuilder(estimate_poses=True, **keywords)
    for index, points in enumerate(clouds):
        stamp = (index + 200 * (index >= gap_index)) * 10**8
        builder.add_scan(
            points, None if guesses is None else guesses[index], stamp, name=str(index)
        )
    return builder.finish_map()


def write_clouds(directory, clouds):
    directory.mkdir()
    for index, points in enumerate(clouds):
        np.save(directory / f"{index}.npy", points)
    return directory


@pytest.fixture(scope="module")
def site_map():
    """The street from 0 to 12 m."""
    return build_map(make_scans(list_clouds(range(13))))


def test_segments_are_joined_where_the_second_returns_to_the_first():
    positions = [*range(6), *np.arange(50, 5, -2.5)]
    result = run_slam(list_clouds(positions), gap_index=6)
    truth = list_true_poses(positions)
    assert (result.segment_count, result.omissions) == (2, ())
    np.testing.assert_allclose(result.poses, compute_map_from_world(truth[0]) @ truth, atol=0.15)
    assert result.map.path_starts.tolist() == [6]
    assert result.path_length == pytest.approx(5 + 42.5, abs=0.3)


def test_unjoined_segment_is_reported_and_the_rest_is_written(usip, tmp_path, caplog):
    clouds = simulate_other_street() + list_clouds(range(7))
    clouds.insert(8, clouds[0][:20])
    command = "map", write_clouds(tmp_path / "drive", clouds), tmp_path / "site.map"
    error = usip(*command, "--trajectory", tmp_path / "path.txt", status=1)
    assert f"4 of 12 scans are omitted (0 to 3): {omissions.UNJOINED}" in error
    assert f"1 of 12 scans are omitted (8): {omissions.EMPTY}" in error
    assert "lacks 5 of 12 scans" in error
    assert len(np.loadtxt(tmp_path / "path.txt")) == len(read_map(command[2]).path) == 7


def test_lost_scans_at_the_end_raise_with_the_rest_of_the_map():
    with pytest.raises(IncompleteMapError, match="lacks 2 of 7 scans") as error:
        build_map(make_scans(list_clouds(range(5)) + simulate_other_street()[:2]))
    assert len(error.value.map.path) == 5


def test_single_unregistered_scan_is_counted():
    clouds = list_clouds(range(6))
    clouds[3] = simulate_other_street()[0]
    result = run_slam(clouds)
    assert result.omissions == (("3", "3", 1, omissions.UNREGISTERED),)
    assert not omissions.is_incomplete(result.omissions)


@pytest.mark.slow
def test_gap_in_repeated_structure_is_bridged_only_by_the_robots_odometry():
    scans = trap_scans("terrace", 1, STREET_SENSOR, np.r_[0:0.5:0.1, 1.5:1.8:0.1])
    clouds, truth = [scan.points for scan in scans], np.array([scan.pose for scan in scans])
    result = run_slam(clouds, gap_index=5, guesses=truth)
    np.testing.assert_allclose(result.poses, truth, atol=0.2)
    result = run_slam(clouds, gap_index=5)
    assert omissions.is_incomplete(result.omissions)
    assert max(result.stamps) - min(result.stamps) < 10**9


def test_robot_odometry_that_restarts_in_a_gap_does_not_bend_the_map():
    positions = [*range(6), *range(9, 13)]
    truth = list_true_poses(positions)
    guesses = np.r_[truth[:6], make_yaw_pose(2.0) @ np.linalg.inv(truth[6]) @ truth[6:]]
    result = run_slam(list_clouds(positions), gap_index=6, guesses=guesses)
    np.testing.assert_allclose(result.poses, truth, atol=0.1)


def test_extension_keeps_the_frame_and_can_be_extended_again(usip, site_map, tmp_path):
    site_map.save(tmp_path / "site.map")
    map_from_world = compute_map_from_world(simulate_scan(0)[1])
    positions = np.arange(30, 9, -2.5)
    source = write_clouds(tmp_path / "second", list_clouds(positions))
    flags = "--extend", tmp_path / "site.map", "--trajectory", tmp_path / "path.txt", "--json"
    summary = json.loads(usip("map", source, tmp_path / "new.map", *flags))
    assert summary["max_shift"] < 0.05
    rows, extended = np.loadtxt(tmp_path / "path.txt"), read_map(tmp_path / "new.map")
    expected = map_from_world @ list_true_poses(positions)
    np.testing.assert_allclose(make_poses(rows[:, 1:4], rows[:, 4:]), expected, atol=0.12)
    np.testing.assert_allclose(extended.poses[: len(site_map)], site_map.poses, atol=0.05)
    assert len(extended.path) == 13 + len(positions)
    assert len(extended.records) == len(extended.graph) > len(site_map.records)

    extended = build_map(make_scans(list_clouds(np.arange(30, 43, 2.5))), extend=extended)
    points, pose = simulate_scan(41)
    assert compute_pose_error(Localizer(extended)(points).transform, map_from_world @ pose)[0] < 0.2


def test_extension_of_a_map_from_poses_keeps_its_keyframes_and_mount():
    # A georeferenced frame whose z is not up.
    map_from_world = make_poses((5e5, 5e6, 80), (0.5, -0.5, 0.5, 0.5))
    mount, poses = make_yaw_pose(0.5, (1, 0, 1.5)), map_from_world @ list_true_poses((0, 5, 10))
    pairs = zip(list_clouds((0, 5, 10)), poses @ np.linalg.inv(mount), strict=True)
    base, positions = build_map(pairs, mount, check_poses=False), np.arange(10, 26, 2.5)
    result = run_slam(list_clouds(positions), extend=base)
    np.testing.assert_array_equal(result.map.poses[:3], base.poses)
    np.testing.assert_array_equal(result.map.mount, mount)
    expected = map_from_world @ list_true_poses(positions)
    np.testing.assert_allclose(result.poses @ mount, expected, atol=0.12, rtol=0)


def test_extension_is_refused_without_a_unique_registration(site_map):
    with pytest.raises(InputError, match="no keyframe of the recording"):
        build_map(make_scans(simulate_other_street()), extend=site_map)
    clouds, poses = list_clouds((0, 5)), list_true_poses((0, 5))
    poses = np.r_[poses, make_yaw_pose(0, (0, 300, 0)) @ poses]
    twin_map = build_map(zip(2 * clouds, poses, strict=True), check_poses=False)
    with pytest.raises(InputError, match="no keyframe of the recording"):
        build_map(make_scans(list_clouds(range(1, 7))), extend=twin_map)


def test_released_maps_are_extended_or_name_the_remedy(usip, releases, lidar_data, tmp_path):
    source, outcomes = lidar_data / "kitti_odometry/sequences/00/velodyne/000019.bin", set()
    for release in releases:
        base = read_map(path := next(release.glob("*.map")))
        command = "map", source, tmp_path / f"{release.name}.map", "--extend", path
        outcomes.add(has_surfaces := bool(len(base.surfaces)))
        if has_surfaces:
            usip(*command)
            np.testing.assert_array_equal(read_map(command[2]).poses[: len(base)], base.poses)
        else:
            assert "format 1" in usip(*command, status=1)
    assert outcomes == {False, True}


def test_damaged_pose_graph_is_named(site_map, tmp_path):
    nodes = site_map.keyframe_nodes + len(site_map.graph)
    dataclasses.replace(site_map, keyframe_nodes=nodes).save(tmp_path / "site.map")
    with pytest.raises(InputError, match="damaged map .graph.ends and keyframe_nodes"):
        read_map(tmp_path / "site.map")


@pytest.mark.parametrize("flag", [None, "--trajectory"])
def test_output_paths_are_checked_before_the_source_is_opened(usip, tmp_path, flag):
    (tmp_path / "file").touch()
    outputs = [tmp_path / "site.map", flag] * bool(flag) + [tmp_path / "file/output"]
    assert "cannot be written" in usip("map", tmp_path / "missing.bag", *outputs, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
