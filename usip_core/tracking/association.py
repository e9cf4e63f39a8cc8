"""Data association: gated linear assignment of detections to tracks."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from usip_core.arrays import Indices, Mask
from usip_core.tracking.config import THRESHOLDS
from usip_core.tracking.measurements import Measurements, get_group_indices

# A box center jumps by about this fraction of the length when another side becomes visible.
_CENTER_JUMP_FRACTION = 0.11
_INFEASIBLE = 1e9


def associate_detections(
    states: np.ndarray, measurements: Measurements, is_strong: Mask
) -> tuple[Indices, Indices]:
    """Return matched (K,) track and detection indices. Weak detections get only leftover tracks."""
    boxes, gate = measurements.boxes, THRESHOLDS.association_gate
    jump_sigmas = _CENTER_JUMP_FRACTION * np.maximum(states["box"][:, 3:4], 1.5)
    noise = measurements.sigmas**2 + jump_sigmas**2
    xx, xy, yy = (states["covariance"][:, i, j, None] for i, j in ((0, 0), (0, 1), (1, 1)))
    xx, yy = xx + noise, yy + noise
    x, y = (boxes[:, axis] - states["motion"][:, axis, None] for axis in range(2))
    determinant = xx * yy - xy * xy
    squared_mahalanobis = (yy * x * x - 2 * xy * x * y + xx * y * y) / determinant
    is_feasible = get_group_indices(states["label"])[:, None] == get_group_indices(
        measurements.labels
    )
    is_feasible &= squared_mahalanobis < gate**2
    is_feasible &= np.abs(boxes[:, 2] - states["box"][:, 2:3]) < states["box"][:, 5:6]
    # The log determinant stops an uncertain track from taking the detection of a certain one.
    costs = squared_mahalanobis + np.log(determinant)
    # A new track may be stationary. Without that hypothesis, ids could shift along a parked row.
    stationary_costs = (x * x + y * y) / noise + 2 * np.log(noise)
    stationary_costs[states["hit_count"] != 1] = _INFEASIBLE
    costs = np.where(is_feasible, np.minimum(costs, stationary_costs), _INFEASIBLE)
    matches = []
    for is_eligible in (is_strong, ~is_strong):
        pass_costs = np.where(is_eligible, costs, _INFEASIBLE)
        # An unmatched track has a finite cost, so no chain of poor matches replaces good ones.
        rows, columns = linear_sum_assignment(np.minimum(pass_costs, 2 * gate**2))
        is_match = pass_costs[rows, columns] < _INFEASIBLE
        matches.append((rows[is_match], columns[is_match]))
        costs[rows[is_match]] = _INFEASIBLE
    rows, columns = np.concatenate(matches, axis=1)
    return rows, columns
