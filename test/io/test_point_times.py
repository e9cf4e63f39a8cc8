"""The conversion of a driver's per-point times to seconds after the stamp."""

import numpy as np
import pytest

from usip_core.io.formats.point_times import normalize_point_times

STAMP = 1_700_000_000_250_000_000
SWEEP = np.linspace(0, 0.1, 3000)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32(SWEEP - 0.1), SWEEP - 0.1),
        ((SWEEP * 1e9).astype("u4"), SWEEP),
        (STAMP / 1e9 + SWEEP, SWEEP),
        (STAMP / 1e9 - 0.1 + SWEEP, SWEEP - 0.1),
        (STAMP + SWEEP * 1e9, SWEEP),
        (5000 + SWEEP, SWEEP),
    ],
    ids=["Velodyne", "Ouster", "Hesai", "RoboSense", "Livox", "another clock"],
)
def test_driver_times_become_seconds_after_the_stamp(values, expected):
    np.testing.assert_allclose(normalize_point_times(values, STAMP), expected, atol=1e-5)


@pytest.mark.parametrize("values", [np.zeros(99), np.full(99, 7.0), np.full(99, np.nan)])
def test_constant_or_nan_time_field_gives_no_times(values):
    assert normalize_point_times(values, STAMP) is None


@pytest.mark.parametrize("period", [0.05, 0.1, 0.2])
@pytest.mark.parametrize("limits", [(0, 1), (0.65, 1), (0.9, 1), (-1, 0), (-0.5, 0.5)], ids=str)
def test_fractions_of_a_sweep_are_scaled_by_the_scan_period(limits, period):
    fractions = np.linspace(*limits, 3000, dtype="f4")
    actual = normalize_point_times(fractions, STAMP, period)
    np.testing.assert_allclose(actual, fractions * period, atol=1e-6)


@pytest.mark.parametrize("period", [None, 0.1, 0.5])
@pytest.mark.parametrize("limits", [(0.065, 0.1), (0.04, 0.045), (-0.075, -0.05)], ids=str)
@pytest.mark.parametrize("ticks_per_second", [1, 1e3, 1e6, 1e9])
def test_partial_sweep_keeps_its_offset(limits, ticks_per_second, period):
    offsets = np.linspace(*limits, 3000)
    for origin in (0, STAMP / 1e9):
        actual = normalize_point_times((origin + offsets) * ticks_per_second, STAMP, period)
        np.testing.assert_allclose(actual, offsets, atol=1e-5)


def test_sweep_must_fit_into_the_scan_period():
    np.testing.assert_allclose(normalize_point_times(SWEEP * 9, STAMP, 1.0), SWEEP * 9, atol=1e-6)
    assert normalize_point_times(np.arange(900), STAMP, 0.1) is None
