"""Files with unnamed columns are read correctly, or rejected with advice on --layout."""

import numpy as np
import pytest

from usip_core import InputError, read_cloud, read_fields

COUNT = 1200
SITE = np.float32([150, 420, 12])
ROW = np.arange(COUNT)
RNG = np.random.default_rng(0)
INTENSITY, COLORS = RNG.random(COUNT).round(2), RNG.integers(0, 256, (COUNT, 3))
NORMALS = RNG.normal(size=(COUNT, 3))
NORMALS /= np.linalg.norm(NORMALS, axis=1, keepdims=True)


@pytest.fixture(scope="module", params=["sweep", "thinned", "shuffled", "site"])
def points(request, drive):
    scan = drive[0].points
    thinned = scan[:: len(scan) // COUNT][:COUNT]
    return {
        "sweep": scan[-COUNT:],
        "thinned": thinned,
        "shuffled": np.random.default_rng(0).permutation(thinned),
        "site": thinned + SITE,
    }[request.param]


def test_bin_defaults_to_kitti_and_pcd_bin_to_nuscenes(tmp_path, points):
    for intensity in (INTENSITY, 0 * ROW, COLORS[:, 0], 99.7 * INTENSITY):
        for name, columns in (("a.bin", [intensity]), ("a.pcd.bin", [intensity, ROW % 32])):
            np.column_stack([points, *columns]).astype("<f4").tofile(tmp_path / name)
            assert np.array_equal(read_cloud(tmp_path / name), points)
    np.c_[points, INTENSITY][:12].astype("<f4").tofile(tmp_path / "a.bin")
    assert np.array_equal(read_cloud(tmp_path / "a.bin"), points[:12])


def test_other_bin_layouts_are_rejected_until_stated(tmp_path, points):
    path, zeros = tmp_path / "a.bin", np.zeros((COUNT, 3))
    for layout, columns in {
        "xyz": [points],
        "nuscenes": [points, INTENSITY, ROW % 32],
        "xyz-normals": [points, NORMALS],
        "x y z r g b": [points, COLORS],
        "x,y,z,r,g,b": [points, COLORS / 255],
        "x y z intensity time": [points, INTENSITY, ROW / 1e4],
        "x y z intensity ring time range label": [points, INTENSITY, ROW % 32, np.abs(points)],
        "x y z intensity nx ny nz curvature": [points, INTENSITY, NORMALS, INTENSITY],
        "pcl-xyzi": [points, ROW**0, INTENSITY, zeros],
        "time x y z": [ROW / 1e4, points],
        "intensity x y z": [INTENSITY, points],
        "float64 x y z intensity": [points, INTENSITY],
        "FLOAT64 X Y Z": [points],
    }.items():
        np.column_stack(columns).astype("<f8" if "64" in layout else "<f4").tofile(path)
        with pytest.raises(InputError, match="--layout"):
            read_cloud(path)
        assert np.array_equal(read_cloud(path, layout), points)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("nclt", "u2,u2,u2,u1,u1"),
        ("helipr-ouster", "f4,f4,f4,f4,u4,u2,u2,u2"),
        ("helipr-velodyne", "f4,f4,f4,f4,u2,f4"),
        ("helipr-avia", "f4,f4,f4,u1,u1,u1,u4"),
        ("helipr-aeva", "f4,f4,f4,f4,f4,i4,u1,f4"),
        ("helipr-aeva-early", "f4,f4,f4,f4,f4,i4,u1"),
    ],
)
def test_data_set_layouts_are_read_only_by_preset_name(tmp_path, drive, layout, dtype):
    # At this count, every file's size is a multiple of KITTI's row size.
    points = drive[0].points[::3][: 16 * 300]
    xyz = ((points + 100) * 200).round() if layout == "nclt" else points
    ring = np.arange(len(points)) % 32
    records = np.rec.fromarrays([*xyz.T, *[ring] * (dtype.count(",") - 2)], np.dtype(dtype))
    records.tofile(path := tmp_path / "1.bin")
    np.testing.assert_allclose(read_fields(path, layout).columns, np.c_[points, ring], atol=0.003)
    with pytest.raises(InputError, match="--layout"):
        read_cloud(path)


def write_table(path, rows):
    np.save(path, rows) if path.suffix == ".npy" else np.savetxt(path, rows, delimiter=",")


@pytest.mark.parametrize("name", ["a.csv", "a.npy"])
def test_unnamed_table_is_xyz_or_kitti(tmp_path, points, name):
    for columns in ([], [INTENSITY], [COLORS[:, 0]]):
        write_table(tmp_path / name, np.column_stack([points, *columns])[:200])
        assert np.array_equal(read_cloud(tmp_path / name), points[:200])


@pytest.mark.parametrize("name", ["a.csv", "a.npy"])
def test_leading_index_time_or_intensity_is_not_read_as_x(tmp_path, points, name):
    indices_and_times = [ROW, ROW[::-1] * 3, ROW % 16, ROW / 1e5, ROW % 99 / 1e5, 1.7e9 + 0 * ROW]
    intensities = [INTENSITY, COLORS[:, 0], 99.7 * INTENSITY, 30 * INTENSITY - 25]
    for first_column in indices_and_times + intensities:
        write_table(path := tmp_path / name, rows := np.c_[first_column, points + 0.001][:200])
        with pytest.raises(InputError, match=r"4 unnamed columns.*--layout"):
            read_cloud(path)
        assert np.array_equal(read_cloud(path, "_ x y z"), rows[:, 1:])


@pytest.mark.parametrize("name", ["a.csv", "a.npy"])
def test_wider_unnamed_table_needs_a_layout(tmp_path, name):
    write_table(tmp_path / name, np.c_[NORMALS, COLORS][:50])
    with pytest.raises(InputError, match=r"6 unnamed columns.*--layout"):
        read_cloud(tmp_path / name)
    assert np.array_equal(read_cloud(tmp_path / name, "x y z"), NORMALS[:50])
    write_table(tmp_path / name, NORMALS[:50].T)
    with pytest.raises(InputError, match=r"50 unnamed columns|transpose"):
        read_cloud(tmp_path / name)


def test_interleaved_lasers_pass_the_row_width_check(tmp_path):
    azimuth, ranges = ROW // 16 * 0.08, np.where(ROW % 2, 40, 5) + INTENSITY
    xyz = np.c_[ranges * np.cos(azimuth), ranges * np.sin(azimuth), np.where(ROW % 2, 4, -1.3)]
    np.c_[xyz, INTENSITY].astype("<f4").tofile(tmp_path / "a.bin")
    np.testing.assert_allclose(read_cloud(tmp_path / "a.bin"), xyz, atol=1e-5)


def test_real_kitti_scans_pass_the_layout_check(lidar_data):
    paths = [*lidar_data.glob("kitti*/**/velodyne*/**/*.bin")]
    assert len(paths) > 20
    for path in paths:
        assert np.array_equal(read_cloud(path), np.fromfile(path, "<f4").reshape(-1, 4)[:, :3])


def test_real_nclt_scan_is_centered_on_the_sensor(lidar_data):
    points = read_cloud(next(lidar_data.glob("nclt/*/velodyne_sync/*.bin")), "nclt")
    assert len(points) == 23_546
    assert np.abs(np.median(points, axis=0)).max() < 5


@pytest.mark.parametrize(
    "layout", ["kiti", "x y", "x y z z", "double x y z", "x y z uint8", "x:f4 y z", ",", "f8 x y z"]
)
def test_invalid_layout_error_lists_presets(tmp_path, layout):
    with pytest.raises(InputError, match="helipr-ouster"):
        read_cloud(tmp_path / "a.bin", layout)


def test_random_layouts_are_applied_or_rejected(tmp_path):
    np.ones(240, "<f4").tofile(tmp_path / "a.bin")
    rng, words = np.random.default_rng(0), [*"xyz_i,", "generated", "uint8", "float64", "float16"]
    errors = []
    for _ in range(300):
        try:
            layout = " ".join(rng.permutation(words)[: rng.integers(6, 11)])
            columns, extra_names = read_fields(tmp_path / "a.bin", layout)
            assert columns.shape[1] == 3 + len(extra_names)
        except InputError as error:
            errors.append(str(error))
    assert 0 < len(errors) < 300
    assert all("layout" in text for text in errors)


def test_cloud_sorted_by_x_is_read(tmp_path, points):
    rows = np.unique(np.c_[points, INTENSITY], axis=0)
    np.savetxt(tmp_path / "a.txt", rows)
    assert np.array_equal(read_cloud(tmp_path / "a.txt"), rows[:, :3])
