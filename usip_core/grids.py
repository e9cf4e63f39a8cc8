"""The occupancy grid that maps export and nodes publish."""

from dataclasses import dataclass

import numpy as np

from usip_core.arrays import Floats, Indices

# As in nav_msgs/OccupancyGrid.
FREE = 0
OCCUPIED = 100
UNKNOWN = -1


@dataclass(frozen=True)
class OccupancyGrid:
    cells: np.ndarray  # (H, W) int8; the row grows with y and the column with x
    resolution: float  # m
    origin: tuple[float, float]  # m; the outer corner of cell 0, 0 in the map frame

    def compute_indices(self, points: Floats) -> tuple[Indices, Indices]:
        """Return the (N,) rows and columns of (N, 2 + C) map points. They may lie outside."""
        columns, rows = np.floor((points[:, :2] - self.origin) / self.resolution).astype(int).T
        return rows, columns

    def get_values(self, points: Floats) -> np.ndarray:
        """Return the (N,) cell values at (N, 2 + C) map points; UNKNOWN outside the grid."""
        (rows, columns), (height, width) = self.compute_indices(points), self.cells.shape
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return np.where(is_inside, self.cells[rows * is_inside, columns * is_inside], UNKNOWN)
