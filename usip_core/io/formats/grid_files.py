"""Occupancy grids as the YAML and image files of Nav2's map_server."""

from pathlib import Path

import numpy as np
import yaml

from usip_core.errors import InputError, format_error
from usip_core.grids import FREE, OCCUPIED, UNKNOWN, OccupancyGrid
from usip_core.io.atomic import check_output_path, open_atomic_output
from usip_core.io.paths import require_utf8_path

GRID_SUFFIXES = (".yaml", ".yml")

# map_server compares 1 - pixel / 255 with the thresholds. For 205 that is 0.1961.
_PIXELS = {OCCUPIED: 0, UNKNOWN: 205, FREE: 254}
_SETTINGS = {"mode": "trinary", "negate": 0, "occupied_thresh": 0.65, "free_thresh": 0.196}


def check_grid_paths(path: Path, overwrite: bool = False) -> None:
    """Raise InputError if `write_grid` would refuse `path` or the image beside it."""
    require_utf8_path(Path(path.name))
    for output in (path, path.with_suffix(".pgm")):
        check_output_path(output, overwrite)


def write_grid(path: Path, grid: OccupancyGrid, overwrite: bool = False) -> None:
    """Write the YAML file `path`, and beside it a binary PGM image with the same stem."""
    check_grid_paths(path, overwrite)
    image_path, (height, width) = path.with_suffix(".pgm"), grid.cells.shape
    table = np.zeros(256, np.uint8)
    table[list(_PIXELS)] = list(_PIXELS.values())
    with (
        open_atomic_output(image_path, overwrite) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.write(f"P5\n{width} {height}\n255\n".encode())
        # An image starts with the row of the largest y.
        file.writelines(table[row].data for row in grid.cells[::-1])
    metadata = {"image": image_path.name, "resolution": grid.resolution}
    metadata |= {"origin": [*grid.origin, 0.0], **_SETTINGS}
    text = yaml.safe_dump(metadata, default_flow_style=None, sort_keys=False, allow_unicode=True)
    with open_atomic_output(path, overwrite) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def read_grid(path: Path) -> OccupancyGrid:
    """Return the grid as map_server reads it in trinary mode. Like Nav2, it ignores the yaw."""
    from PIL import Image

    try:
        metadata = yaml.safe_load(path.read_bytes())
        x, y, _ = map(float, metadata["origin"])
        resolution = float(metadata["resolution"])
        if not (resolution > 0 and np.isfinite([x, y, resolution]).all()):
            raise ValueError("origin must be finite, and resolution positive")
        if (mode := metadata.get("mode", "trinary")) != "trinary":
            raise ValueError(f"mode must be trinary, got {mode}")
        occupancy = np.arange(256) / 255 if int(metadata["negate"]) else 1 - np.arange(256) / 255
        table = np.where(occupancy >= float(metadata["occupied_thresh"]), OCCUPIED, UNKNOWN)
        table[occupancy <= float(metadata["free_thresh"])] = FREE
        with Image.open(path.parent / metadata["image"]) as image:
            pixels = np.asarray(image.convert("L"))
    except KeyError as error:
        raise InputError(f"{path} is not a map_server file: it lacks the key {error}") from error
    except (yaml.YAMLError, TypeError, ValueError, OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable grid: {format_error(error)}") from error
    return OccupancyGrid(table.astype(np.int8)[pixels[::-1]], resolution, (x, y))
