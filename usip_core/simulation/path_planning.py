"""Shortest paths of a circular robot on an occupancy grid."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from usip_core.arrays import Floats, Indices, Mask
from usip_core.errors import InputError
from usip_core.grids import FREE, OCCUPIED, OccupancyGrid

_INFLATION_RADIUS = 1.0  # m, within which a path costs more, as in a costmap


def compute_clearance(grid: OccupancyGrid) -> Floats:
    """Return the (H, W) distances in m to the nearest occupied cell."""
    return np.asarray(ndimage.distance_transform_edt(grid.cells != OCCUPIED) * grid.resolution)


def plan_path(grid: OccupancyGrid, radius: float, start: Floats, goal: Floats) -> Floats:
    """Return the (P, 2) cell centers of the cheapest path over free cells between two points."""
    graph, _ = _build_graph(grid, radius)
    indices = grid.compute_indices(np.array([start[:2], goal[:2]]))
    first, last = np.ravel_multi_index(indices, grid.cells.shape)
    costs, predecessors = dijkstra(graph, False, first, return_predecessors=True)
    if np.isinf(costs[last]):
        raise InputError(f"no free path with a clearance of {radius} m joins {start} and {goal}")
    return _trace_path(grid, predecessors, last)


def find_longest_path(grid: OccupancyGrid, radius: float) -> Floats:
    """Return the (P, 2) cheapest path between two far ends of the largest passable region."""
    graph, is_passable = _build_graph(grid, radius)
    regions, _ = ndimage.label(is_passable)
    last = np.argmax(regions == np.bincount(regions[is_passable]).argmax())
    for _ in range(2):
        costs, predecessors = dijkstra(graph, False, last, return_predecessors=True)
        last = np.nan_to_num(costs, posinf=0).argmax()
    return _trace_path(grid, predecessors, last)


def _build_graph(grid: OccupancyGrid, radius: float) -> tuple[sparse.csr_array, Mask]:
    clearance = compute_clearance(grid)
    is_passable = (grid.cells == FREE) & (clearance > radius)
    is_passable[[0, -1]] = is_passable[:, [0, -1]] = False
    costs = 1 + 4 * (1 - clearance.ravel() / _INFLATION_RADIUS).clip(0)
    width, nodes = grid.cells.shape[1], np.flatnonzero(is_passable)
    neighbors = nodes[:, None] + (1, width, width + 1, width - 1)
    weights = (costs[nodes, None] + costs[neighbors]) * (1, 1, 2**0.5, 2**0.5)
    rows, directions = np.nonzero(is_passable.ravel()[neighbors])
    edges = nodes[rows].astype(np.int32), neighbors[rows, directions].astype(np.int32)
    return sparse.csr_array((weights[rows, directions], edges), (costs.size,) * 2), is_passable


def _trace_path(grid: OccupancyGrid, predecessors: Indices, last: int | np.integer) -> Floats:
    nodes = [int(last)]
    while predecessors[nodes[-1]] >= 0:
        nodes.append(predecessors[nodes[-1]])
    rows, columns = np.unravel_index(nodes[::-1], grid.cells.shape)
    return np.asarray((np.c_[columns, rows] + 0.5) * grid.resolution + grid.origin)
