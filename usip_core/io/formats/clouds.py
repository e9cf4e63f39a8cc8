"""Reading and writing one point cloud, in the format that its file suffix names."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from usip_core.arrays import Floats, drop_invalid_returns
from usip_core.errors import InputError, check_point_count, format_error, format_import_error
from usip_core.fields import Fields
from usip_core.io.atomic import open_atomic_output
from usip_core.io.formats import las, numpy_files, pcd, ply, raw_clouds, survey, text_clouds
from usip_core.io.formats.layouts import Layout, parse_layout
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE, decode_fields
from usip_core.io.paths import expand_user_path

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
# In a directory, these more often hold poses or stamps than a cloud.
GENERIC_TEXT_SUFFIXES = (".csv", ".txt")


def read_cloud(path: str | Path, layout: str = "") -> Floats:
    """Return (N, 3) x y z of the measured points as stored, from any format in docs/files.md.

    The result is float64 if float32 cannot hold the stored type. Generated points are dropped, as
    are invalid returns: points that are not finite or are exactly (0, 0, 0).

    layout: the fields of a .bin or the columns of a table, such as "nclt" or "time x y z".
    """
    return drop_invalid_returns(read_fields(path, layout).measured)


def read_fields(path: str | Path, layout: str = "") -> Fields:
    """Return every point as stored: x y z, then `intensity` and `generated` if present."""
    path = expand_user_path(path)
    suffix, parsed_layout = path.suffix.lower(), parse_layout(layout) if layout.strip() else None
    if not os.path.exists(path):
        raise InputError(f"{path}: no such file")
    if not os.path.isfile(path) or suffix in BAG_SUFFIXES:
        raise InputError(f"{path} is not one cloud; `open_recording` streams a directory or a bag")
    if suffix not in _SUFFIXES:
        raise InputError(f"{path}: not a known cloud format ({', '.join(_SUFFIXES)})")
    try:
        read_table = _TABLE_READERS.get(suffix)
        fields = read_table(path, parsed_layout) if read_table else _NAMED_READERS[suffix](path)
    except (ValueError, PermissionError) as error:
        raise InputError(f"{path}: {format_error(error)}") from error
    except ImportError as error:
        raise InputError(f"{path}: {format_import_error(error)}") from error
    # The exceptions of zipfile, NumPy's header parser, laspy and rosbags share no base class.
    except Exception as error:
        raise InputError(f"{path}: is damaged ({format_error(error)})") from error
    check_point_count(len(fields.columns), path)
    return fields


def is_cloud_file(path: Path) -> bool:
    """Return whether the suffix is a cloud format other than GENERIC_TEXT_SUFFIXES."""
    return path.suffix.lower() in _SUFFIXES and path.suffix.lower() not in GENERIC_TEXT_SUFFIXES


def write_cloud(
    path: Path, arrays: Mapping[str, np.ndarray], overwrite: bool = False, comment: str = "usip"
) -> None:
    """Write `xyz` (N, 3) and per-point fields (N,). Only .npz stores arrays of other shapes."""
    if path.suffix.lower() not in CLOUD_WRITERS:
        raise InputError(f"{path}: the name must end in one of {', '.join(CLOUD_WRITERS)}")
    with open_atomic_output(path, overwrite) as temporary_path, temporary_path.open("w+b") as file:
        CLOUD_WRITERS[path.suffix.lower()](file, arrays, comment)


def _read_cdr(path: Path) -> Fields:
    from usip_core.io.formats.cdr import TYPESTORE

    return decode_fields(TYPESTORE.deserialize_cdr(path.read_bytes(), CLOUD_TYPE))


# These formats may leave their columns unnamed, and therefore take a layout.
_TABLE_READERS: dict[str, Callable[[Path, Layout | None], Fields]] = {
    ".bin": raw_clouds.read_bin,
    ".npy": numpy_files.read_npy,
    ".npz": numpy_files.read_npz,
    **dict.fromkeys((".xyz", ".pts", ".asc", *GENERIC_TEXT_SUFFIXES), text_clouds.read_text_cloud),
}
_NAMED_READERS: dict[str, Callable[[Path], Fields]] = {
    ".pcd": pcd.read_pcd,
    ".ply": ply.read_ply,
    ".las": las.read_las,
    ".laz": las.read_las,
    ".e57": survey.read_e57,
    ".ptx": survey.read_ptx,
    ".cdr": _read_cdr,
}
_SUFFIXES = (*_TABLE_READERS, *_NAMED_READERS)
CLOUD_WRITERS: dict[str, Callable[[BinaryIO, Mapping[str, np.ndarray], str], None]] = {
    ".npz": numpy_files.write_npz,
    ".pcd": pcd.write_pcd,
    ".ply": ply.write_ply,
}
