"""Directories of scans: file selection, order and stamps."""

import numpy as np
import pytest

from usip_core import InputError, open_recording
from usip_core.cli.tracked_scans import make_stamp_assigner

START = 1_700_000_000
ROWS = np.float32([[1, 2, 3, 0.5], [0, 0, 0, 0], [np.nan, 1, 1, 0], [-400, 0, 0, 1]])


def write_kitti_directory(root, scans, stamp_file, text):
    (root / scans).mkdir(parents=True)
    for index in (0, 2):
        ROWS.tofile(root / scans / f"{index:06d}.bin")
    (root / stamp_file).write_bytes(text.encode())
    return root


def write_scans(directory, names):
    """Each scan's x is its 1-based position in `names`."""
    directory.mkdir(parents=True, exist_ok=True)
    for position, name in enumerate(names, 1):
        np.save(directory / f"{name}.npy", np.full((1, 3), position))
    return directory


@pytest.mark.parametrize(
    "text", ["0.0\n1e-1\n2.5e-1\n", "\ufeffTimes\r\n0\r\n\r\n.1\r\n 0.25 \r\n\r\n"]
)
def test_kitti_odometry_stamps_follow_scan_indices(tmp_path, text):
    directory = write_kitti_directory(tmp_path, "velodyne", "times.txt", text)
    for path in (directory, directory / "velodyne"):
        assert [scan.stamp for scan in open_recording(path)] == [0, 250_000_000]


def test_symlinked_scans_get_stamps(tmp_path):
    store = write_kitti_directory(tmp_path / "store", "blobs", "notes", "")
    directory = tmp_path / "00"
    (directory / "velodyne").mkdir(parents=True)
    (directory / "velodyne/000001.bin").symlink_to(store / "blobs/000000.bin")
    (directory / "times.txt").write_text("5\n7\n")
    assert [scan.stamp for scan in open_recording(directory)] == [7_000_000_000]


def test_kitti_raw_stamps_retain_nanoseconds(tmp_path):
    text = "2011-09-26 13:02:25.951199337\n\n2011-09-26 13:02:26.157000001\n"
    directory = write_kitti_directory(
        tmp_path, "velodyne_points/data", "velodyne_points/timestamps.txt", text
    )
    stamps = [scan.stamp for scan in open_recording(directory)]
    assert stamps == [1317042145951199337, 1317042146157000001]


@pytest.mark.parametrize("text", ["0\n1\n", "0\n1\n2,5\n", "0\n1\n-2\n", "0\n1\nnan\n"])
def test_invalid_stamp_file_is_rejected(tmp_path, text):
    with pytest.raises(InputError, match=r"times\.txt"):
        open_recording(write_kitti_directory(tmp_path, "velodyne", "times.txt", text))


def test_plain_directory_uses_natural_order_at_10_hz(tmp_path):
    for index in (10, 9):
        np.save(tmp_path / f"scan{index}.npy", np.full((1, 3), index))
    scans = [(scan.points[0, 0], scan.stamp) for scan in open_recording(tmp_path)]
    assert scans == [(9, 0), (10, 100_000_000)]


def test_data_set_root_error_names_a_sequence(tmp_path):
    write_kitti_directory(tmp_path / "sequences/04", "velodyne", "times.txt", "")
    with pytest.raises(InputError, match="sequences/04"):
        open_recording(tmp_path)


@pytest.mark.parametrize(
    ("names", "milliseconds"),
    [
        ("1700000000.9 1700000000.95 1700000001 1700000001.05", (900, 950, 1000, 1050)),
        ("1700000000.100 1700000000.5 1700000000.95", (100, 500, 950)),
        ("1700000000_950000000 1700000001_000000000 1700000001_050000000", (950, 1000, 1050)),
        ("1700000000_950000000 1700000001_0 1700000001_50000000", (950, 1000, 1050)),
        ("1700000001.50000000 1700000001.150000000", (1050, 1150)),
        ("os1_1700000000950 os1_1700000001050", (950, 1050)),
        ("1700000000950000 1700000001050000", (950, 1050)),
        ("cloud-1700000000950000000_v2 cloud-1700000001050000000_v2", (950, 1050)),
        ("9_1700000000.25 10_1700000000.5", (250, 500)),
        ("2023-11-14_22-13-59.25 2023-11-14_22-13-59.5 2023-11-14_22-14-00", (39250, 39500, 40000)),
    ],
)
def test_scans_are_sorted_and_stamped_by_name(tmp_path, names, milliseconds):
    recording = open_recording(write_scans(tmp_path, names.split()))
    actual = [(scan.points[0, 0], scan.stamp) for scan in recording]
    assert actual == [(i, START * 10**9 + ms * 10**6) for i, ms in enumerate(milliseconds, 1)]
    assert recording.is_stream


def test_simulation_times_start_at_zero(tmp_path):
    recording = open_recording(write_scans(tmp_path, ["9.25", "9.5", "10"]))
    assert [scan.stamp for scan in recording] == [9_250_000_000, 9_500_000_000, 10**10]


@pytest.mark.parametrize(
    "names", ["run1.1 run1.2 run1.10", "1700000000_1 1700000000_2 1700000000_10", "a1 a2 a10"]
)
def test_counters_are_not_parsed_as_stamps(tmp_path, names):
    recording = open_recording(write_scans(tmp_path, names.split()))
    assert [(scan.points[0, 0], scan.stamp) for scan in recording] == [
        (i + 1, i * 10**8) for i in range(3)
    ]


def test_stamp_file_inside_scan_directory_is_read(tmp_path):
    (write_scans(tmp_path / "scans", ["s1", "s3"]) / "times.txt").write_text("4\n5\n6.5\n")
    assert [scan.stamp for scan in open_recording(tmp_path / "scans")] == [4 * 10**9, 65 * 10**8]


def test_auxiliary_array_is_skipped(tmp_path):
    np.save(tmp_path / "poses.npy", np.tile(np.eye(4), (4, 1, 1)))
    assert open_recording(tmp_path).names == ["poses"]
    for index in (0, 1):
        (tmp_path / f"{index}.csv").write_text("1,2,3\n")
    assert open_recording(tmp_path).names == ["0", "1"]
    assert open_recording(write_scans(tmp_path, ["7"])).names == ["7"]


@pytest.mark.parametrize("encoding", ["binary", "ascii", "npy"])
def test_point_times_are_read_from_file(tmp_path, encoding):
    records = np.zeros(50, [("x", "f4"), ("y", "f4"), ("z", "f4"), ("Timestamp", "f8")])
    records["x"], records["Timestamp"] = np.arange(1, 51), 1.7e9 + np.linspace(0, 0.1, 50)
    if encoding == "npy":
        np.save(file := tmp_path / "0.npy", records)
    else:
        header = "FIELDS x y z Timestamp\nSIZE 4 4 4 8\nTYPE F F F F\nWIDTH 50\nHEIGHT 1\nPOINTS 50"
        text = "".join(" ".join(map(repr, row)) + "\n" for row in records.tolist())
        body = records.tobytes() if encoding == "binary" else text.encode()
        (file := tmp_path / "0.pcd").write_bytes(f"{header}\nDATA {encoding}\n".encode() + body)
    (scan,) = open_recording(file)
    assert scan.columns.shape == (50, 3)
    np.testing.assert_allclose(scan.times, np.linspace(0, 0.1, 50), atol=1e-6)


def test_only_numbered_text_files_are_scans(tmp_path):
    for name in ("scan_1.csv", "scan_2.csv", "poses.txt"):
        np.savetxt(tmp_path / name, [[1, 2, 3], [4.5, -5, 600]], delimiter=",")
    assert open_recording(tmp_path).names == ["scan_1", "scan_2"]


def test_period_restamps_only_files_without_stamps(tmp_path):
    for names, expected in ((["3", "4", "6"], [0, 5, 15]), (["9.25", "9.5"], [925, 950])):
        (directory := tmp_path / names[0]).mkdir()
        recording = open_recording(write_scans(directory, names))
        assign_stamp = make_stamp_assigner(recording, 0.05)
        assert [assign_stamp(*item).stamp // 10**7 for item in enumerate(recording)] == expected
