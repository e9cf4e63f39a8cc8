"""The `layout` option, which states the fields of a file that does not name them."""

import functools
import re
from typing import NamedTuple

import numpy as np

from usip_core.errors import InputError

_AEVA_FIELDS = "x y z reflectivity velocity int32 time uint8 line"
_PRESETS = {
    "kitti": "x y z intensity",
    "nuscenes": "x y z intensity ring",
    "xyz-normals": "x y z nx ny nz",
    "xyz": "x y z",
    "pcl-xyzi": "x y z _ intensity _ _ _",
    "nclt": "uint16 x y z uint8 intensity laser",
    "helipr-ouster": "x y z intensity uint32 time uint16 reflectivity ring ambient",
    "helipr-velodyne": "x y z intensity uint16 ring float32 time",
    "helipr-avia": "x y z uint8 reflectivity tag line uint32 time",
    "helipr-aeva": f"{_AEVA_FIELDS} float32 intensity",
    "helipr-aeva-early": _AEVA_FIELDS,
}
_TYPE_NAME = re.compile(r"float(16|32|64)|u?int(8|16|32|64)")
# A misspelled type must not parse as a field name, or every later field would shift.
_TYPE_LIKE = r"u?(float|double|half|int|short|long|char|byte|bool)\d*(_t)?|[fiu][1248]"
_FIELD_NAME = re.compile(rf"(?!({_TYPE_LIKE})$)[^\W\d]\w*")
_MAX_TOKEN_COUNT = 1000


class Layout(NamedTuple):
    """The names and the little-endian record type of a file's fields."""

    names: tuple[str, ...]
    dtype: np.dtype
    preset: str  # "" for an explicit list of fields


@functools.lru_cache(maxsize=64)
def parse_layout(text: str) -> Layout:
    """Return the layout of a preset name or a field list, in which a type holds until the next."""
    text = text.strip().lower()
    preset = text.replace("_", "-")
    tokens = re.findall(r"[^\s,;]+", _PRESETS.get(preset, text))
    names, dtypes, type_name = [], [], "float32"
    for token in tokens:
        if _TYPE_NAME.fullmatch(token):
            type_name = token
        else:
            names.append(token)
            dtypes.append(("", np.dtype(type_name).newbyteorder("<")))
    is_valid = all(names.count(axis) == 1 for axis in "xyz") and tokens[-1] == names[-1]
    if not is_valid or len(tokens) > _MAX_TOKEN_COUNT or not all(map(_FIELD_NAME.fullmatch, names)):
        raise InputError(
            f"layout {text[:60]!r} is neither one of {', '.join(_PRESETS)}, nor a list of fields "
            "with x, y and z, each after its type, such as 'float32 x y z intensity uint16 ring'"
        )
    return Layout(tuple(names), np.dtype(dtypes), preset if preset in _PRESETS else "")


def make_layout_error(reason: str) -> ValueError:
    """Return the error for a file with ambiguous fields, which names the `layout` option."""
    examples = "'x y z intensity', 'time x y z', 'float64 x y z' or 'nclt'"
    return ValueError(f"{reason}; state its fields with --layout or layout=, such as {examples}")
