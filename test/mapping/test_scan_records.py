import numpy as np
import pytest
from scipy.spatial import KDTree

from usip_core.errors import InputError
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.mapping.scan_records import RecordBuilder, decode_record
from usip_core.runtime.example_scan import make_example_scan

POINTS = make_example_scan()
POSES = [make_yaw_pose(0.3 * index, (5e5 + index, 4e6, 0)) for index in range(3)]


def build_record(is_dense=False, intensity=None):
    builder = RecordBuilder(is_dense)
    for pose in POSES:
        builder.add_scan(POINTS, intensity, pose)
    return builder.finish_record(POSES[0])


def test_record_holds_measured_points_with_their_intensity_and_origin():
    intensity = np.arange(len(POINTS), dtype=np.float32) % 255
    scans = decode_record(build_record(intensity=intensity))
    assert len(scans.origins) == len(POSES)
    for index, pose in enumerate(np.linalg.inv(POSES[0]) @ POSES):
        rows = slice(*scans.starts[index : index + 2])
        distances, nearest = KDTree(transform_points(pose, POINTS)).query(scans.points[rows])
        assert distances.max() < 0.01
        assert (scans.intensity[rows] == intensity[nearest]).mean() > 0.99
        assert scans.origins[index] == pytest.approx(pose[:3, 3], abs=1e-5)


def test_dense_record_adds_points_without_an_origin():
    sparse, dense = (decode_record(build_record(is_dense)) for is_dense in (False, True))
    assert len(dense.points) > len(sparse.points)
    assert np.isnan(dense.origins[-1]).all()
    assert np.isnan(dense.intensity).all()


def test_stationary_sensor_stores_one_scan_and_finishing_clears_the_buffer():
    builder = RecordBuilder()
    for _ in range(5):
        builder.add_scan(np.r_[POINTS, [[np.nan] * 3]], None, np.eye(4))
    assert len(decode_record(builder.finish_record(np.eye(4))).origins) == 1
    assert decode_record(builder.finish_record(np.eye(4))).points.shape == (0, 3)


def test_truncated_record_is_rejected():
    arrays = build_record()
    with pytest.raises(InputError, match="damaged scan record"):
        decode_record(arrays | {"points": arrays["points"][:100]})
