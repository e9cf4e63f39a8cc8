"""Non-maximum suppression and mean shift."""

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32, as_indices
from usip_core.jit import kernel
from usip_core.ops.dispatch import as_contiguous_float32, operation, remove_padding
from usip_core.ops.lazy_torch import Tensor
from usip_core.ops.neighbors import compute_squared_distance


def _suppress_non_maxima_gpu(points: Tensor, cost: Tensor, radius: float, limit: int) -> Tensor:
    points, order = as_contiguous_float32(points), cost.argsort(stable=True)
    suppress = cuda_ext.get_backend().suppress
    return remove_padding(suppress(points, order, float(radius), min(limit, len(points))))


@operation(_suppress_non_maxima_gpu)
def suppress_non_maxima(points: Floats, cost: Floats, radius: float, limit: int) -> Indices:
    """Return up to `limit` indices of (N, 3) `points`, by rising `cost`, `radius` or more apart."""
    order = as_indices(np.argsort(cost, kind="stable"))
    indices = np.empty(min(limit, len(points)), np.int64)
    xs, ys, zs = np.empty((3, len(indices)), np.float32)
    count = _select_greedily(as_float32(points), order, float(radius), (xs, ys, zs), indices)
    return indices[:count]


def _merge_votes_gpu(points: Tensor, weights: Tensor, bandwidth: float) -> tuple[Tensor, Tensor]:
    tensors = map(as_contiguous_float32, (points, weights))
    sums = cuda_ext.get_backend().merge_votes(*tensors, float(bandwidth))
    return points + sums[:, :3] / sums[:, 3:], sums[:, 3]


@operation(_merge_votes_gpu)
def merge_votes(points: Floats, weights: Floats, bandwidth: float) -> tuple[Floats, Floats]:
    """Return the (N, 3) weighted local means after one mean-shift step, and their (N,) weights.

    The kernel is Epanechnikov's, with radius `bandwidth`. `weights` must be positive.
    """
    order, sums = np.argsort(points[:, 0]), np.zeros((len(points), 4))
    _add_votes(as_float32(points.take(order, axis=0)), as_float32(weights), order, bandwidth, sums)
    return (sums[:, :3] / sums[:, 3:]).astype(np.float32), sums[:, 3].astype(np.float32)


@kernel
def _select_greedily(
    points: Floats, order: Indices, radius: float, selected: tuple[Floats, ...], indices: Indices
) -> int:
    (xs, ys, zs), count, squared_radius = selected, 0, np.float32(radius * radius)
    for i in order:
        if count == len(indices):
            break
        x, y, z, conflict_count = points[i, 0], points[i, 1], points[i, 2], 0
        # Counting all conflicts vectorizes, which is faster than stopping at the first.
        for j in range(count):
            dx, dy, dz = xs[j] - x, ys[j] - y, zs[j] - z
            conflict_count += dx * dx + dy * dy + dz * dz < squared_radius
        if not conflict_count:
            indices[count], xs[count], ys[count], zs[count] = i, x, y, z
            count += 1
    return count


@kernel
def _add_votes(
    points: Floats, weights: Floats, order: Indices, bandwidth: float, sums: Floats
) -> None:
    """Accumulate weighted x, y, z and weight. Only `points` is sorted by x, through `order`."""
    start = 0
    for i in range(len(points)):
        while points[start, 0] < points[i, 0] - bandwidth:
            start += 1
        for j in range(start, len(points)):
            if points[j, 0] > points[i, 0] + bandwidth:
                break
            falloff = 1 - compute_squared_distance(points, i, j) / (bandwidth * bandwidth)
            if falloff > 0:
                weight = weights[order[j]] * falloff
                sums[order[i], 3] += weight
                for axis in range(3):
                    sums[order[i], axis] += weight * points[j, axis]
