"""A map's occupancy grid and exported cloud."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from usip_core import InputError, read_fields
from usip_core.evaluation.grids import count_cells
from usip_core.geometry import make_poses, make_yaw_pose, transform_points
from usip_core.grids import FREE, OCCUPIED, UNKNOWN
from usip_core.io.formats.grid_files import read_grid
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.mapping.grid_config import GridOptions
from usip_core.mapping.map_cloud import build_map_cloud
from usip_core.mapping.map_file import KeyframeRecord, read_map
from usip_core.mapping.occupancy_grid import build_occupancy_grid
from usip_core.mapping.scan_records import RecordBuilder
from usip_core.simulation.meshes import block, merge, sheet
from usip_core.simulation.navigation import make_building_site, make_ramp_site
from usip_core.simulation.path_planning import compute_clearance, plan_path
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Sensor, fan
from usip_core.simulation.world import Label, Part, World

SENSOR = Sensor(fan(15, -15, 16), 900)
# In a closed room of 16 x 10 x 3 m.
LOW_BOX, TABLE_TOP, OVERHANG, PERSON = (3, 2.5), (-3, -2.5), (3, -2.5), (-2, 2.5)


def replace_records(keypoint_map, scans_with_poses, scans_per_record):
    records, builder = [], RecordBuilder()
    for index, (points, pose) in enumerate(scans_with_poses):
        builder.add_scan(points, np.full(len(points), 7, "f4"), pose)
        if (index + 1) % scans_per_record == 0:
            records.append(KeyframeRecord(pose, builder.finish_record(pose)))
    return replace(keypoint_map, records=records, poses=np.array([r.pose for r in records]))


def transform_map(keypoint_map, pose):
    records = [record._replace(pose=pose @ record.pose) for record in keypoint_map.records]
    return replace(keypoint_map, records=records, poses=pose @ keypoint_map.poses)


def get_max_value(grid, center, radius=0.3):
    offsets = np.mgrid[-radius:radius:0.04, -radius:radius:0.04].reshape(2, -1).T
    return grid.get_values(center + offsets).max()


@pytest.fixture(scope="module")
def room_map(street_map):
    """A person is in the room for the first 4 of 24 scans."""
    meshes = [block(16, 10, 3), block(0.5, 0.5, 0.35).placed((*LOW_BOX, 0))]
    meshes.append(block(1.5, 0.8, 0.05).placed((*TABLE_TOP, 0.95)))
    meshes.append(block(1.5, 1.5, 0.3).placed((*OVERHANG, 2.3)))
    person, rng = block(0.4, 0.4, 1.7).placed((*PERSON, 0)), np.random.default_rng(0)
    scanners = [Scanner(World([Part(merge(m), Label.OTHER)])) for m in (meshes, [*meshes, person])]
    poses = [make_yaw_pose(0.1 * index, (0.5 * index - 6, 0, 0.6)) for index in range(24)]
    scans = [(scanners[i < 4].scan(SENSOR, p, rng).points, p) for i, p in enumerate(poses)]
    return replace_records(read_map(street_map[0]), scans, 4)


@pytest.mark.parametrize(
    "map_from_room",
    [
        np.eye(4),
        make_yaw_pose(0.7, (5e5, 4e6, 303.9)),
        make_poses((0, 0, 0), (1, 0, 0, 0)),
        make_poses((0, 0, 0), (0.04, 0.03, 0, 1)),
    ],
    ids=["level", "utm", "z_down", "tilted"],
)
def test_cells_follow_the_height_above_the_ground(room_map, map_from_room):
    grid = build_occupancy_grid(transform_map(room_map, map_from_room))
    expected = {LOW_BOX: OCCUPIED, TABLE_TOP: OCCUPIED, (0, 5): OCCUPIED, (0, 6): UNKNOWN}
    expected |= {OVERHANG: FREE, PERSON: FREE, (0, 0): FREE}
    centers = transform_points(map_from_room, np.array([(*xy, 0.5) for xy in expected]))[:, :2]
    assert [get_max_value(grid, center) for center in centers] == list(expected.values())


def test_options_select_heights_and_floors(room_map):
    grid = build_occupancy_grid(room_map, GridOptions(0.1, min_height=0.5, max_height=2.7))
    assert (get_max_value(grid, LOW_BOX), get_max_value(grid, OVERHANG, 0.9)) == (FREE, OCCUPIED)
    upper = transform_map(room_map, make_yaw_pose(0, (0, 2.5, 3.2)))
    records, poses = [*room_map.records, *upper.records], np.r_[room_map.poses, upper.poses]
    building = replace(room_map, records=records, poses=poses)
    assert get_max_value(build_occupancy_grid(building), (0, 5)) == OCCUPIED
    assert get_max_value(build_occupancy_grid(building, GridOptions(min_z=2.0)), (0, 5)) == FREE
    with pytest.raises(InputError, match="no keyframe lies between"):
        build_occupancy_grid(building, GridOptions(min_z=9.0))


def test_sideways_and_oversized_maps_are_refused(room_map):
    with pytest.raises(InputError, match="90 degrees from vertical"):
        build_occupancy_grid(transform_map(room_map, make_poses((0, 0, 0), (1, 0, 0, 1))))
    poses = np.r_[room_map.poses, [make_yaw_pose(0, (5000, 5000, 0))]]
    with pytest.raises(InputError, match=r"set it to 0\.25 or more"):
        build_occupancy_grid(replace(room_map, poses=poses))


def test_cloud_keeps_intensity_and_omits_what_moved(room_map):
    cloud = build_map_cloud(room_map)
    assert set(cloud["intensity"]) == {7}
    tree = KDTree(cloud["xyz"])
    assert tree.query((*PERSON, 1.0))[0] > 0.5
    assert tree.query((*LOW_BOX, 0.3))[0] < 0.3


def test_robot_body_on_a_short_path_is_removed_and_a_pillar_beside_it_stays(room_map):
    static, scans = [block(16, 10, 3), block(0.3, 0.3, 3).placed((0, 1.2, 0))], []
    poses = [make_yaw_pose(0, (x, 0, 0.6)) for x in (0.0, 0.5, 1.0)]
    for pose in poses:
        body = block(0.6, 0.6, 0.9).placed((pose[0, 3] - 1.0, 0, 0))
        scanner = Scanner(World([Part(merge([*static, body]), Label.OTHER)]))
        scans.append((scanner.scan(SENSOR, pose, np.random.default_rng(0)).points, pose))
    keypoint_map = replace(replace_records(room_map, scans, 3), path=np.array(poses)[:, :3, 3])
    grid = build_occupancy_grid(keypoint_map)
    assert (get_max_value(grid, (0.3, 0)), get_max_value(grid, (0, 1.2))) == (FREE, OCCUPIED)


def test_merged_cloud_is_free_across_the_seam_of_its_tiles(room_map):
    builder, rng, records = RecordBuilder(), np.random.default_rng(0), []
    for x in (-16, 16):
        # The tile's virtual sensor is off center.
        pose = make_yaw_pose(0, (x + 10, 10, 1.7))
        ground = rng.uniform((x - 16, -16, 0), (x + 16, 16, 0), (60_000, 3)) - pose[:3, 3]
        builder.add_cloud(ground.astype("f4"), None, pose)
        records.append(KeyframeRecord(pose, builder.finish_record(pose)))
    poses = np.array([record.pose for record in records])
    grid = build_occupancy_grid(replace(room_map, records=records, poses=poses))
    assert (
        grid.get_values(np.mgrid[-31:31:0.1, -15:15:0.1].reshape(2, -1).T) == FREE
    ).mean() > 0.999


def test_ramp_is_free_and_a_box_on_it_is_occupied(room_map):
    x, y = np.meshgrid([-40, 0, 10, 40], [-40, 40])
    ground = sheet(np.stack([x, y, 0.1 * x.clip(0, 10)], axis=-1))
    scanner = Scanner(
        World([Part(merge([ground, block(1, 1, 0.8).placed((5, 3, 0))]), Label.OTHER)])
    )
    poses = [make_yaw_pose(0, (x, 0, 0.7 + np.clip(0.1 * x, 0, 1))) for x in range(-6, 18)]
    scans = [(scanner.scan(SENSOR, pose, np.random.default_rng(0)).points, pose) for pose in poses]
    grid = build_occupancy_grid(replace_records(room_map, scans, 4))
    assert get_max_value(grid, (5, 3), 0.6) == OCCUPIED
    assert (grid.get_values(np.mgrid[-5:15:0.05, -8:2:0.05].reshape(2, -1).T) == FREE).all()


@pytest.mark.slow
def test_street_with_a_ramp_and_traffic_matches_its_geometry(street_map):
    site = make_ramp_site(1)
    site = replace(site, route=site.route[200:1000], speed=10.0)
    scans = [(scan.points, pose) for scan, pose in site.simulate_drive(SENSOR, 0.7, False)]
    grid = build_occupancy_grid(replace_records(read_map(street_map[0]), scans, 4))
    matches, totals = count_cells(site, grid, np.eye(4))
    walls, blocked, free = matches / totals
    assert (walls > 0.9, blocked < 0.002, free > 0.98) == (True, True, True), matches / totals


def check_planned_path(grid, driven, radius, max_deviation):
    """The robot's own trajectory is passable, and the planned path stays near it."""
    assert (grid.get_values(driven) == FREE).all()
    assert compute_clearance(grid)[grid.compute_indices(driven)].min() > radius
    path = plan_path(grid, radius, driven[0], driven[-1])
    fractions = np.linspace(0, 1, 20)[:, None, None]
    samples = (driven[:-1] + fractions * np.diff(driven, axis=0)).reshape(-1, 3)
    assert KDTree(samples[:, :2]).query(path)[0].max() < max_deviation


def test_path_planned_on_the_grid_of_a_bag_follows_the_recorded_drive(usip, tmp_path):
    site = replace(make_building_site(0), speed=1.5)
    write_bag(
        tmp_path / "bag", (scan for scan, _ in site.simulate_drive(SENSOR, 0.7)), "/points", "mcap"
    )
    usip("map", tmp_path / "bag", tmp_path / "site.map")
    usip("convert", tmp_path / "site.map", tmp_path / "grid.yaml")
    grid, driven = read_grid(tmp_path / "grid.yaml"), read_map(tmp_path / "site.map").path
    assert (grid.get_values(np.linspace(driven[0], driven[-1], 200)) == OCCUPIED).any()
    check_planned_path(grid, driven, radius=0.3, max_deviation=0.5)
    assert "--overwrite" in usip("convert", tmp_path / "site.map", tmp_path / "grid.yaml", status=1)
    assert "needs a map" in usip("convert", tmp_path / "bag", tmp_path / "other.yaml", status=1)
    usip("view", tmp_path / "grid.yaml", tmp_path / "grid.png")


def test_path_planned_on_a_real_street_follows_the_recorded_drive(usip, lidar_data, tmp_path):
    (tmp_path / "scans").mkdir()
    for path in lidar_data.glob("kitti_odometry/sequences/00/velodyne/00000?.bin"):
        (tmp_path / "scans" / path.name).symlink_to(path)
    usip("map", tmp_path / "scans", tmp_path / "site.map", "--min-range", 3.0)
    usip("convert", tmp_path / "site.map", tmp_path / "grid.yaml")
    usip("convert", tmp_path / "site.map", tmp_path / "cloud.pcd")
    driven = read_map(tmp_path / "site.map").path
    check_planned_path(read_grid(tmp_path / "grid.yaml"), driven, radius=0.9, max_deviation=0.5)
    assert np.ptp(read_fields(tmp_path / "cloud.pcd").columns[:, 3]) > 0.9


def test_released_maps_give_a_coarse_grid_or_a_reason(releases, caplog):
    maps = {path.name: read_map(path / "kitti_00.map") for path in releases}
    with pytest.raises(InputError, match="format 1 holds only keypoints"):
        build_occupancy_grid(maps["da4cb4c"])
    grid = build_occupancy_grid(maps["49cdd8d"])
    assert "rebuild the map" in caplog.text
    assert (grid.get_values(maps["49cdd8d"].poses[:, :3, 3]) == FREE).all()
    assert 0.03 < (grid.cells == OCCUPIED).sum() / (grid.cells != UNKNOWN).sum() < 0.4
