"""The topics that Nav2 reads, over real DDS and without TF."""

import numpy as np
from exchange import exchange_scan, make_scan_message
from nav_msgs.msg import OccupancyGrid, Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import PointCloud2

from usip_core import ops
from usip_core.geometry import transform_points
from usip_core.io.formats.pointcloud2 import decode_fields
from usip_core.mapping.map_file import read_map
from usip_core.mapping.occupancy_grid import build_occupancy_grid
from usip_core.simulation.world import Label
from usip_ros.outputs.messages import make_cloud_message


def test_grid_obstacles_odometry_and_tracks_in_the_map(graph, drive, street_map):
    expected = build_occupancy_grid(read_map(street_map[0]))
    parameters = {"map": str(street_map[0]), "map_frame": "site", "tracks_frame": "site"}
    graph.start_node("tracker localizer", parameters)
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    grids = graph.collect_messages(OccupancyGrid, "usip/occupancy_grid", latched)
    names = "obstacles", "clearing", "tracks"
    outputs = [graph.collect_messages(PointCloud2, f"usip/{name}") for name in names]
    outputs.append(graph.collect_messages(Odometry, "usip/base_odometry"))
    publisher = graph.create_scan_publisher()
    for second, scan in enumerate(drive[:3], 1):
        # These generated points hover above the lane.
        rows = np.r_[np.c_[scan.points, np.zeros(len(scan.points))], [(3, 0, 0, 1)] * 50]
        header = make_scan_message(scan.points[:1], second).header
        message = make_cloud_message(header, ("x", "y", "z", "generated"), rows.astype("f4"))
        obstacles, clearing, tracks, odometry = exchange_scan(graph, publisher, message, *outputs)

    points = decode_fields(obstacles).measured
    assert obstacles.header == header
    nearest = ops.find_nearest(points, scan.points)
    assert np.array_equal(scan.points[nearest], points)
    assert (scan.labels[nearest] == Label.GROUND).mean() < 0.05
    assert 1000 < len(points) < (scan.labels != Label.GROUND).sum()
    assert 1000 < clearing.width < 1030

    assert tracks.header.frame_id == "site"
    vehicle_points = transform_points(scan.pose, scan.points[scan.labels == Label.VEHICLE])
    distances = ops.compute_nearest_distances(decode_fields(tracks).measured, vehicle_points)
    assert np.median(distances) < 1.0

    assert (odometry.header.frame_id, odometry.child_frame_id) == ("usip_base_odom", "os_lidar")
    travel = np.linalg.norm(scan.pose[:3, 3] - drive[0].pose[:3, 3])
    assert abs(odometry.pose.pose.position.x - travel) < 0.1

    (grid,) = graph.wait_until(lambda: grids)
    info, position = grid.info, grid.info.origin.position
    assert (grid.header.frame_id, (position.x, position.y)) == ("site", expected.origin)
    assert np.array_equal(np.reshape(grid.data, (info.height, info.width)), expected.cells)
    late_grids = graph.collect_messages(OccupancyGrid, "usip/occupancy_grid", latched)
    assert graph.wait_until(lambda: late_grids)[0].info == info
