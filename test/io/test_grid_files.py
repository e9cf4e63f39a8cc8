"""The files of Nav2's map_server."""

import numpy as np
import pytest
import yaml

from usip_core import InputError
from usip_core.grids import FREE, OCCUPIED, UNKNOWN, OccupancyGrid
from usip_core.io.formats.grid_files import read_grid, write_grid

GRID = OccupancyGrid(np.int8([[OCCUPIED, FREE, FREE], [UNKNOWN, FREE, UNKNOWN]]), 0.05, (-1.5, 4e6))


def test_files_hold_what_map_server_expects(tmp_path):
    write_grid(tmp_path / "a: é.yaml", GRID)
    metadata = yaml.safe_load((tmp_path / "a: é.yaml").read_bytes())
    assert (metadata["origin"], metadata["resolution"]) == ([-1.5, 4e6, 0], 0.05)
    pixels = bytes([205, 254, 205, 0, 254, 254])
    assert (tmp_path / metadata["image"]).read_bytes() == b"P5\n3 2\n255\n" + pixels
    # map_server's arithmetic is float32, and its comparisons include the thresholds.
    unknown = np.float32(1) - np.float32(205) / np.float32(255)
    assert np.float32(metadata["free_thresh"]) < unknown < metadata["occupied_thresh"]
    actual = read_grid(tmp_path / "a: é.yaml")
    assert (actual.cells.tolist(), actual.origin) == (GRID.cells.tolist(), GRID.origin)


def test_existing_image_is_not_replaced(tmp_path):
    (tmp_path / "grid.pgm").write_text("edited")
    with pytest.raises(InputError, match=r"grid\.pgm already exists"):
        write_grid(tmp_path / "grid.yaml", GRID)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["edited"]


@pytest.mark.parametrize("text", ["", "image: a.pgm", "[", "origin: 3"])
def test_other_yaml_is_rejected(tmp_path, text):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(InputError, match=r"grid\.yaml is not a"):
        read_grid(tmp_path / "grid.yaml")
