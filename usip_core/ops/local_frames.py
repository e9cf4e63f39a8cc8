"""Coordinates in per-point local frames."""

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_checked_indices, as_float32
from usip_core.jit import kernel
from usip_core.ops.dispatch import operation
from usip_core.ops.lazy_torch import Tensor, torch


@cuda_ext.define_kernel
def _local_points(points: Tensor, index: Tensor, origins: Tensor, yaws: Tensor) -> Tensor:
    x, y, z = (points - origins[index]).unbind(dim=1)
    cos, sin = yaws.cos()[index], yaws.sin()[index]
    return torch.stack([cos * x + sin * y, cos * y - sin * x, z], dim=1)


@operation(_local_points)
def to_local_frames(points: Floats, index: Indices, origins: Floats, yaws: Floats) -> Floats:
    """Return (N, 3) `points` in frame `index[i]` of (M, 3) `origins` and (M,) `yaws` in rad."""
    index = as_checked_indices(index, len(points), min(len(origins), len(yaws)))
    result, yaws = np.empty((len(points), 3), np.float32), as_float32(yaws)
    _fill_local(as_float32(points), index, as_float32(origins), np.cos(yaws), np.sin(yaws), result)
    return result


@kernel
def _fill_local(
    points: Floats, index: Indices, origins: Floats, cos: Floats, sin: Floats, result: Floats
) -> None:
    for i in range(len(points)):
        m = index[i]
        x, y = points[i, 0] - origins[m, 0], points[i, 1] - origins[m, 1]
        result[i, 0], result[i, 1] = cos[m] * x + sin[m] * y, cos[m] * y - sin[m] * x
        result[i, 2] = points[i, 2] - origins[m, 2]
