"""Groups of points that share a voxel, for the voxels nearest to the origin."""

import numpy as np

from usip_core.arrays import Floats, Indices
from usip_core.ops.dispatch import operation
from usip_core.ops.lazy_torch import Tensor
from usip_core.ops.neighbors import find_nearest
from usip_core.ops.segments import compute_segment_mean
from usip_core.ops.voxels import downsample_voxels, index_voxels


def _group_by_voxel_gpu(points: Tensor, size: float, count: int) -> tuple[Tensor, Tensor]:
    means = downsample_voxels(points, size)
    means = means[means.norm(dim=1).topk(min(count, len(means)), largest=False).indices]
    cells, mean_cells = (points / size).floor(), (means / size).floor()
    indices = find_nearest(cells, mean_cells)
    return means, indices.where((mean_cells[indices] == cells).all(dim=1), -1)


@operation(_group_by_voxel_gpu)
def group_by_voxel(points: Floats, size: float, count: int) -> tuple[Floats, Indices]:
    """Return the means of the `count` voxels nearest the origin, and each point's index or -1."""
    indices, voxel_count = index_voxels(points, size)
    means, _ = compute_segment_mean(points, indices, voxel_count)
    if voxel_count <= count:
        return means, indices
    nearest = np.sort(np.argpartition(np.einsum("nc,nc->n", means, means), count)[:count])
    new_indices = np.full(voxel_count, -1)
    new_indices[nearest] = np.arange(count)
    return means[nearest], new_indices[indices]
