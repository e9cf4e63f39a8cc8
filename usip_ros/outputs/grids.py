"""A map's occupancy grid, for a costmap's static layer."""

import array
import threading
from collections.abc import Callable

from nav_msgs.msg import OccupancyGrid
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Header

from usip_core import grids
from usip_core.errors import InputError


class GridPublisher:
    """Builds the grid when its first subscriber appears, and publishes it once, latched."""

    def __init__(self, node: Node, map_frame: str) -> None:
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._publisher = node.create_publisher(OccupancyGrid, "usip/occupancy_grid", latched)
        self._node, self._map_frame = node, map_frame
        self.build_grid: Callable[[], grids.OccupancyGrid] | None = None
        self.error = ""  # why there is no grid
        self._grid: grids.OccupancyGrid | None = None

    def poll_subscribers(self) -> None:
        """Start or finish the work. Call it periodically, from the thread that spins the node."""
        if (build_grid := self.build_grid) and self._publisher.get_subscription_count():
            self.build_grid = None
            # A daemon, so that a large map does not delay the exit.
            threading.Thread(target=self._run_build, args=[build_grid], daemon=True).start()
        if grid := self._grid:
            self._grid, stamp = None, self._node.get_clock().now().to_msg()
            self._publisher.publish(
                make_grid_message(Header(stamp=stamp, frame_id=self._map_frame), grid)
            )
            height, width = grid.cells.shape
            text = f"published an occupancy grid of {width} x {height} cells of {grid.resolution} m"
            self._node.get_logger().info(text)

    def _run_build(self, build_grid: Callable[[], grids.OccupancyGrid]) -> None:
        try:
            self._grid = build_grid()
        except (InputError, MemoryError) as error:
            self.error = f"there is no occupancy grid: {str(error) or 'out of memory'}"


def make_grid_message(header: Header, grid: grids.OccupancyGrid) -> OccupancyGrid:
    """Return `grid` as a message, whose rows also start at the least y."""
    message = OccupancyGrid(header=header)
    info, position = message.info, message.info.origin.position
    info.map_load_time, info.resolution = header.stamp, grid.resolution
    (info.height, info.width), (position.x, position.y) = grid.cells.shape, grid.origin
    message.data = array.array("b", grid.cells.tobytes())
    return message
