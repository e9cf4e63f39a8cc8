import numpy as np
import pytest

from usip_core import read_cloud
from usip_core.evaluation.repeatability import compute_repeatability, read_alternate_beams


def test_repeatability_divides_by_k_even_with_fewer_keypoints():
    a = np.float32([[0, 0, 0], [5, 0, 0], [9, 0, 0]])
    b = a + np.float32([[0.4, 0, 0], [0.6, 0, 0], [0, 0, 0]])
    assert [compute_repeatability(a, b, k) for k in (1, 2, 4)] == [100, 50, 50]
    assert compute_repeatability(a, b[:0], 4) == 0


def test_alternate_beams_halve_ring_count_of_kitti_scan(lidar_data):
    path = lidar_data / "kitti_object/training/velodyne/000008.bin"
    full, halved = read_cloud(path), read_alternate_beams(path)
    assert len(halved) / len(full) == pytest.approx(0.5, abs=0.02)
    azimuths = [np.arctan2(cloud[:, 1], cloud[:, 0]) for cloud in (full, halved)]
    ring_counts = [np.count_nonzero(np.diff(azimuth) < -3) for azimuth in azimuths]
    assert ring_counts == pytest.approx([64, 32], abs=1)
