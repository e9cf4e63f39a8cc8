"""The ground's gradient in each block, by least squares. It takes arrays and tensors alike."""

from typing import Any

from usip_core.ops.ground.config import THRESHOLDS

# Sums over a block's ground cells, with u and v in cells and z in m.
MOMENT_COUNT = 10  # 1, u, v, z, uu, uv, vv, uz, vz, zz
NEIGHBOR_WEIGHT = 0.5
RIDGE = 10.0  # cells²; keeps the gradient across a single scan line at zero


def fit_gradients(moments: Any) -> tuple[Any, Any]:
    """Return the (B, B) gradients along u and along v, in m per cell.

    moments: (MOMENT_COUNT, B + 2, B + 2) float64, with a border of empty blocks. A plane is fitted
    to each block and its neighbors. The gradient is zero on nearly level ground and at a step.
    """
    sums = moments[:, 1:-1] + NEIGHBOR_WEIGHT * (moments[:, :-2] + moments[:, 2:])
    sums = sums[..., 1:-1] + NEIGHBOR_WEIGHT * (sums[..., :-2] + sums[..., 2:])
    count, u, v, z, uu, uv, vv, uz, vz, zz = sums
    count = count + 1e-9
    uu, uv, vv = uu - u * u / count + RIDGE, uv - u * v / count, vv - v * v / count + RIDGE
    uz, vz, zz = uz - u * z / count, vz - v * z / count, zz - z * z / count
    determinant = uu * vv - uv * uv
    along_u, along_v = (vv * uz - uv * vz) / determinant, (uu * vz - uv * uz) / determinant
    slope = (along_u * along_u + along_v * along_v + 1e-12) ** 0.5
    residual = ((zz - along_u * uz - along_v * vz) / count).clip(0) ** 0.5
    weight = (slope / THRESHOLDS.max_level_slope - 1).clip(0, 1)
    weight *= (2 - residual / THRESHOLDS.max_plane_residual).clip(0, 1)
    weight *= (THRESHOLDS.max_ramp_slope / slope).clip(0, 1)
    return weight * along_u, weight * along_v
