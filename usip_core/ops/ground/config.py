"""The grid layout and thresholds that the CPU and GPU ground estimators share."""

from typing import NamedTuple

CELL_SIZE = 1.0  # m
BORDER = 2  # cells; also the radius of a cell's 5x5 neighborhood
BLOCK_SIDE = 5  # cells; the resolution of the coarse grid that rejects reflections
DIAGONAL = 1.40625  # sqrt(2) in few bits, so that sums of distances are exact in any order
RAMP_RADIUS = 3  # cells, of the 7x7 neighborhood in which a ramp's cells are counted
LOWEST_POINT_OFFSET = 0.4  # cells along each axis, from an inclined cell's center to its minimum
_MAX_GRID_SIDE = 2048  # cells


class GroundThresholds(NamedTuple):
    """A named tuple, because numba kernels cannot read a dataclass."""

    max_slope: float = 0.15  # m/m
    roughness: float = 0.05  # m
    min_pit_depth: float = 0.3  # m below its neighbors, at which a cell is a reflection
    min_block_cells: int = 8  # occupied cells that give a block a coarse height
    max_flat_span: float = 0.25  # m between the lowest and highest point of an object-free cell
    min_mirror_depth: float = 0.35  # m below the nearest flat ground, for a wet road's mirror image
    mirror_depth_slope: float = 0.2  # m added to min_mirror_depth per m to that ground
    min_rim_depth: float = 0.1  # m, at which a mirror image's neighboring cells belong to it
    min_plateau_cells: int = 19  # level cells of 25, which is more than a bus roof covers
    max_ramp_slope: float = 0.36  # m/m; a 25 % grade, with a cross slope and a curb
    max_ramp_span: float = 0.4  # m between the lowest and highest point of a ramp's cell
    min_steep_cells: int = 20  # such cells on steep planes; a scan with fewer has no ramp
    min_ramp_cells: int = 10  # such cells of 49, on any plane; a scan line on a car covers fewer
    max_level_slope: float = 0.05  # m/m that are not extrapolated; from twice this, all of it is
    max_plane_residual: float = 0.25  # m RMS; twice this is a step, which has no gradient


THRESHOLDS = GroundThresholds()


def compute_half_side(extent: float) -> int:
    """Return half the side, in cells, of a grid of complete blocks that covers ±`extent` cells."""
    cell_count = int(extent if extent < _MAX_GRID_SIDE / 2 else _MAX_GRID_SIDE / 2)
    return (cell_count + BORDER + 1) // BLOCK_SIDE * BLOCK_SIDE + BLOCK_SIDE
