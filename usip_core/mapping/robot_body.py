"""Finds the robot's own body among a grid's obstacles, where no later ray has cleared it."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from usip_core.arrays import Floats, Mask
from usip_core.mapping.grid_config import GRID


def find_body_cells(centers: Floats, ranges: Floats, path: Floats) -> Mask:
    """Return the (N,) mask of clusters that touch the (P, 2) `path` and are seen only from nearby.

    centers: (N, 2) occupied cells, with a row for each scan that marks one.
    ranges: (N,) m from that scan's sensor. Nothing static can stand where the sensor has been.
    """
    is_near = ranges < GRID.max_body_range
    if not (len(path) and is_near.any()):
        return np.zeros(len(centers), bool)
    keys = np.floor((centers - path[0]) / GRID.body_cell_size).astype(np.int64)
    flat_keys = (keys[:, 0] << 32) + keys[:, 1]
    rows = np.flatnonzero(is_near)
    rows = rows[~np.isin(flat_keys[rows], flat_keys[~is_near])]
    _, first_rows, inverse = np.unique(flat_keys[rows], return_index=True, return_inverse=True)
    pairs = KDTree(keys[rows[first_rows]]).query_pairs(1.5, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(first_rows),) * 2)
    clusters = connected_components(graph, directed=False)[1][inverse]
    is_on_path = KDTree(path).query(centers[rows])[0] < GRID.path_radius
    mask = np.zeros(len(centers), bool)
    for cluster in np.unique(clusters[is_on_path]):
        members = rows[clusters == cluster]
        # A larger one includes the walls of a small room.
        mask[members] = np.ptp(centers[members], axis=0).max() < GRID.max_body_size
    return mask
