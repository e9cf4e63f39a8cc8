"""Selection of a cloud's named fields, and separation of measured from generated points."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from usip_core.errors import InputError, check_point_count

RESIDUALS = ("x_residual", "y_residual", "z_residual")
# kitti2bag writes `i`, and CloudCompare prefixes `scalar_`.
_EXTRA_FIELD_ALIASES = {
    "intensity": ("intensity", "i", "scalar_intensity", "reflectivity"),
    "generated": ("generated", "scalar_generated"),
}
_TIME_ALIASES = ("time", "t", "timestamp", "offset_time", "time_stamp")

# Returns (N,) or (N, count) values by field name.
type FieldLoader = Callable[[], dict[str, np.ndarray]]


class Fields(NamedTuple):
    """Every point of a cloud as stored, including invalid returns and generated points."""

    columns: np.ndarray  # (N, 3 + len(extra_names)), starting with x y z
    extra_names: tuple[str, ...]  # "intensity" and "generated", if the cloud has them

    @property
    def measured(self) -> np.ndarray:
        """(M, 3) x y z of the points that are not marked as generated."""
        xyz = self.columns[:, :3]
        return xyz[~self.is_generated] if "generated" in self.extra_names else xyz

    @property
    def generated(self) -> np.ndarray:
        """(N - M, 3) x y z of the points that a model predicted."""
        return self.columns[self.is_generated, :3]

    @property
    def is_generated(self) -> np.ndarray:
        """(N,) mask of the points that a model predicted."""
        if "generated" not in self.extra_names:
            return np.zeros(len(self.columns), bool)
        return self.columns[:, 3 + self.extra_names.index("generated")] != 0


class NamedFields(Fields):
    """Fields of a format that names them. It still unpacks into two values, as documented."""

    times: np.ndarray | None  # (N,) in the file's unit
    load_other_fields: FieldLoader  # those that `columns` lacks, the point times included


def select_fields(names: Iterable[str]) -> dict[str, int]:
    """Return the indices in `names` of x, y, z, then of any extra fields, then of any residuals."""
    names = [name.lower() for name in names]
    if not set(names) >= set("xyz"):
        raise InputError(f"has fields [{', '.join(names)[:200]}], needs x, y, z")
    indices = {axis: names.index(axis) for axis in "xyz"}
    for name, aliases in _EXTRA_FIELD_ALIASES.items():
        if matches := [alias for alias in aliases if alias in names]:
            indices[name] = names.index(matches[0])
    if set(names) >= set(RESIDUALS):
        indices |= {name: names.index(name) for name in RESIDUALS}
    return indices


def find_time_field(names: Iterable[str]) -> int | None:
    """Return the index of the point times in `names`; None if absent or the cloud is a result."""
    names = [name.lower() for name in names]
    indices = (names.index(alias) for alias in _TIME_ALIASES if alias in names)
    return None if "generated" in names else next(indices, None)


def select_other_fields(names: Iterable[str]) -> dict[str, int]:
    """Return the indices in `names` of the fields that Fields does not hold under their name."""
    names = list(names)
    excluded = {"", "_", *select_fields(names), *_EXTRA_FIELD_ALIASES["generated"]}
    return {name: names.index(name) for name in names if name.lower() not in excluded}


def make_fields(
    names: Iterable[str],
    columns: np.ndarray,
    times: np.ndarray | None = None,
    load_other_fields: FieldLoader = dict,
) -> Fields:
    """Return the (N, len(names)) `columns` as Fields, with any residuals added to x y z."""
    extra_names = tuple(names)[3:]
    if extra_names[-3:] == RESIDUALS:
        extra_names, residuals = extra_names[:-3], columns[:, -3:]
        columns = columns[:, :-3].astype(float)
        with np.errstate(invalid="ignore"):
            columns[:, :3] += residuals
    fields = NamedFields(columns, extra_names)
    fields.times, fields.load_other_fields = times, load_other_fields
    return fields


def join_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return (N, len(columns)) values in the narrowest float type that holds x y z exactly."""
    is_wide = any(np.result_type(column.dtype, np.float32).itemsize > 4 for column in columns[:3])
    joined = np.empty((*columns[0].shape, len(columns)), np.float64 if is_wide else np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for index, column in enumerate(columns):
            joined[..., index] = column
    return joined.reshape(-1, len(columns))


def extract_named_fields(names: Sequence[str], values: Sequence[np.ndarray]) -> Fields:
    """Return the selected fields, given one array per name, all of the same shape."""
    indices = select_fields(names)
    columns = [values[index] for index in indices.values()]
    check_point_count(columns[0].size, "the cloud")
    for name, column in zip(indices, columns, strict=True):
        if column.dtype.kind not in "fiub" or column.shape != columns[0].shape:
            raise InputError(f"has a field {name} that is not one number per point")
    times = None if (index := find_time_field(names)) is None else values[index]
    is_timed = times is not None and times.dtype.kind in "fiu" and times.shape == columns[0].shape
    times = times.reshape(-1) if times is not None and is_timed else None
    load_other_fields = functools.partial(_flatten_other_fields, names, values, columns[0].shape)
    return make_fields(indices, join_columns(columns), times, load_other_fields)


def _flatten_other_fields(
    names: Sequence[str], values: Sequence[np.ndarray], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    arrays = {name: values[index] for name, index in select_other_fields(names).items()}
    return {
        name: array.reshape(math.prod(shape), *array.shape[len(shape) :])
        for name, array in arrays.items()
        if array.dtype.kind in "fiub" and array.shape[: len(shape)] == shape
    }


def extract_record_fields(records: np.ndarray) -> Fields:
    """Return the selected fields of a structured array of any shape."""
    names = records.dtype.names or ()
    return extract_named_fields(names, [records[name] for name in names])


def reshape_to_point_rows(array: np.ndarray) -> np.ndarray:
    """Return (N, C) rows from an (N, C) or organized (H, W, C) array; reject a transposed one."""
    if array.shape == (0,):
        return np.zeros((0, 3), np.float32)
    if array.ndim not in (2, 3) or array.shape[-1] < 3 or array.dtype.kind not in "fiu":
        raise InputError(f"is {array.dtype} {array.shape}, not an (N, 3) array of x y z")
    count, width = array.size // array.shape[-1], array.shape[-1]
    is_channels_first = array.ndim == 3 and (width >= 64 or 3 <= len(array) < width > 4)
    if is_channels_first or 3 <= count < width / 4:
        raise InputError(
            f"has shape {array.shape}; transpose it so that x y z lie along its last axis, or keep "
            "only those three there"
        )
    check_point_count(count, "the cloud")
    return array.reshape(count, width)
