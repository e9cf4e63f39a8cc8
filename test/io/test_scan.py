"""The public `Scan` class."""

import dataclasses
import pickle

import numpy as np
import pytest

from usip_core import InputError, Scan

COLUMNS = np.random.default_rng(0).random((20, 4), np.float32)
TIMES = np.linspace(0, 0.1, 20)


def test_scan_takes_points_stamp_frame_and_times():
    for scan in (
        Scan(COLUMNS, 5, "lidar", TIMES),
        Scan(points=COLUMNS, stamp=5, frame_id="lidar", times=TIMES.tolist()),
        Scan(COLUMNS, 5, "lidar", ("intensity",), TIMES),
        dataclasses.replace(Scan(COLUMNS, 0, "lidar", TIMES), stamp=5),
        pickle.loads(pickle.dumps(Scan(COLUMNS, 5, "lidar", TIMES))),
    ):
        assert (scan.stamp, scan.frame_id, scan.field_names[3:]) == (5, "lidar", ("intensity",))
        assert np.array_equal(scan.points, COLUMNS[:, :3])
        assert np.array_equal(scan.times, TIMES)


def test_scan_accepts_in_memory_cloud_types():
    xyz = COLUMNS[:, :3]
    for points in (xyz.tolist(), xyz.reshape(4, 5, 3), np.rec.fromarrays(xyz.T, names="x,y,z")):
        assert np.array_equal(Scan(points, 0, "lidar").points, xyz)


def test_scan_rejects_invalid_arguments():
    with pytest.raises(InputError, match="transpose"):
        Scan(COLUMNS[:, :3].T, 0, "lidar")
    with pytest.raises(InputError, match="19 values for 20 points"):
        Scan(COLUMNS, 0, "lidar", TIMES[1:])
    with pytest.raises(TypeError, match="stamp"):
        Scan(COLUMNS)
