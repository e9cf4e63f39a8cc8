"""Array type aliases, and conversions to the layouts that the kernels require."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from usip_core import fields
from usip_core.errors import InputError
from usip_core.fields import Fields, extract_named_fields

type Floats = np.ndarray
type Indices = np.ndarray
type Mask = np.ndarray

MAX_FLOAT32_COORDINATE = 10_000.0  # m; beyond it, float32 no longer resolves millimeters
NANOSECONDS_PER_SECOND = 1_000_000_000


def as_float32(values: ArrayLike) -> Floats:
    """Return a writable, C-contiguous float32 array; any other layout would recompile a kernel."""
    if type(values) is np.ndarray and values.dtype == np.float32:
        return values if values.flags.carray else values.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(np.asarray(values), np.float32, order="C")


def as_indices(values: ArrayLike) -> Indices:
    """Return a writable, C-contiguous int64 array."""
    if type(values) is np.ndarray and values.dtype == np.int64 and values.flags.carray:
        return values
    return np.require(np.asarray(values), np.int64, ["C", "A", "W"])


def as_checked_indices(values: ArrayLike, length: int, limit: int) -> Indices:
    """Return `as_indices(values)`, validated for a kernel that has no bounds checks."""
    indices = as_indices(values)
    if len(indices) != length or (
        indices.size and np.maximum.reduce(indices.view(np.uint64), None) >= limit
    ):
        raise IndexError(f"expected {length} rows of indices in [0, {limit})")
    return indices


def downcast_to_float32(rows: Floats) -> Floats:
    """Return (N, 3 + C) `rows` as float32, or as float64 if x, y or z would lose millimeters."""
    if rows.itemsize > 4:
        magnitudes = np.abs(rows[:, :3])
        if ((magnitudes > MAX_FLOAT32_COORDINATE) & np.isfinite(magnitudes)).any():
            return rows.astype(np.float64, copy=False)
    return as_float32(rows)


def choose_random_item[Item](
    rng: np.random.Generator,
    items: Sequence[Item],
    probabilities: Sequence[float] | Floats | None = None,
) -> Item:
    """Return one random item. Unlike `rng.choice`, this preserves the item's type."""
    return items[rng.choice(len(items), p=probabilities)]


def is_valid_return(xyz: Floats) -> Mask:
    """Return the (N,) mask of the (N, 3) points that are finite and not (0, 0, 0)."""
    x, y, z = xyz.T
    return np.isfinite(x) & np.isfinite(y) & np.isfinite(z) & ((x != 0) | (y != 0) | (z != 0))


def drop_invalid_returns(xyz: Floats) -> Floats:
    """Return the (M, 3) valid returns of (N, 3) `xyz`, as a contiguous copy."""
    packed, is_valid = _pack_xyz(xyz), is_valid_return(xyz)
    return packed if is_valid.all() else packed.compress(is_valid, axis=0)


def as_cloud(points: ArrayLike) -> Floats:
    """Return the validated (N, 3) coordinates: float32, or float64 if the input's type needs it.

    Points flagged as generated become NaN, so that the others keep their indices.
    """
    try:
        cloud = _unwrap_cloud(points)
        if isinstance(cloud, Fields):
            cloud = np.where(cloud.is_generated[:, None], np.nan, cloud.columns[:, :3])
        rows = fields.reshape_to_point_rows(cloud)
    except InputError as error:
        raise InputError(f"the cloud {str(error).removeprefix('the cloud ')}") from error
    except ValueError as error:
        raise InputError("expected an (N, 3) array of x y z, got rows of mixed length") from error
    is_double = np.result_type(rows.dtype, np.float32).itemsize > 4
    if rows.shape[1] > 3 or rows.strides[0] > 3 * rows.strides[1]:
        rows = _pack_xyz(rows)
    return np.require(rows, np.float64 if is_double else np.float32, ["C", "A", "W"])


def _pack_xyz(rows: Floats) -> Floats:
    # NumPy copies a view of three columns much faster by columns than by rows.
    return np.column_stack([*rows.T[:3]])


def _unwrap_cloud(points: Any) -> Fields | np.ndarray:
    """A caller that passes a torch or Open3D type has already imported that library."""
    torch, open3d = sys.modules.get("torch"), sys.modules.get("open3d")
    if isinstance(points, Fields):
        return points
    if torch and isinstance(points, torch.Tensor):
        # NumPy has no bfloat16.
        return points.to(torch.promote_types(points.dtype, torch.float32)).numpy(force=True)
    if open3d and isinstance(points, open3d.geometry.PointCloud):
        return np.asarray(points.points)
    if open3d and isinstance(points, open3d.core.Tensor):
        return points.cpu().numpy()
    if open3d and isinstance(points, open3d.t.geometry.PointCloud):
        columns = {name: values.cpu().numpy() for name, values in points.point.items()}
        xyz = columns.pop("positions", np.zeros((0, 3), np.float32))
        return extract_named_fields([*"xyz", *columns], [*xyz.T, *map(np.ravel, columns.values())])
    return _unwrap_table(points)


def _unwrap_table(points: Any) -> Fields | np.ndarray:
    # A data frame's columns may come in any order.
    names = [name for name in getattr(points, "columns", ()) if isinstance(name, str)]
    if {name.lower() for name in names} >= set("xyz"):
        return extract_named_fields(names, [np.asarray(points[name]) for name in names])
    array = np.asarray(points)
    return fields.extract_record_fields(array) if array.dtype.names else array
