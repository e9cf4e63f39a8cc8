"""Results do not depend on the caller's torch settings."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from usip_core import Localizer, ShapeCompleter, register
from usip_core.runtime.concurrency import run_concurrently


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_autocast_does_not_change_results(detector, completer, street_map, drive):
    tilted = Rotation.from_euler("x", 20, degrees=True).apply(drive[1].points[::2])

    def compute_results():
        vehicles = completer(tilted)
        return (
            detector(tilted).xyz,
            np.array([vehicle.box for vehicle in vehicles]),
            ShapeCompleter()(vehicles[0].generated[:300]),
            Localizer(street_map[0], device="cpu")(drive[1].points).transform,
        )

    with torch.autocast("cpu", torch.bfloat16):
        autocast_results = compute_results()
    for actual, expected in zip(autocast_results, compute_results(), strict=True):
        assert len(expected) > 0
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.usefixtures("two_threads")
def test_thread_count_does_not_change_registration(drive):
    concurrent = register(drive[2].points, drive[0].points, device="cpu")
    torch.set_num_threads(1)
    serial = register(drive[2].points, drive[0].points, device="cpu")
    assert concurrent
    np.testing.assert_allclose(concurrent.transform, serial.transform, atol=5e-3)


@pytest.mark.usefixtures("two_threads")
def test_run_concurrently_propagates_worker_exception():
    assert run_concurrently(lambda: 1, lambda: 2) == (1, 2)
    with pytest.raises(ZeroDivisionError):
        run_concurrently(lambda: 1, lambda: 1 / 0)
