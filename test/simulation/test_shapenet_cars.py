"""Car meshes fitted to ShapeNet's point clouds."""

import numpy as np
import pytest

from usip_core.simulation.cars import measure_body_size
from usip_core.simulation.mesh_library import split_mesh_library
from usip_core.simulation.surfaces import sample_outer_surface


def test_shapenet_clouds_become_closed_car_meshes(shape_data):
    cars = split_mesh_library(None, shape_data / "shapenet_part/Car_test.npz")[0]["car"]
    assert len(cars) > 50
    for car in cars[:5]:
        assert measure_body_size(car)[1] == pytest.approx(1.76, abs=0.05)
        assert np.abs(sample_outer_surface(car, 256)).max() < 0.53
