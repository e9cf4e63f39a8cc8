"""Cloud files as other programs write them, and damaged ones."""

import os
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import open3d
import pytest
from rosbags.rosbag2 import Reader

from usip_core import InputError, open_recording, read_cloud, read_fields
from usip_core.io.formats.clouds import write_cloud
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.io.recordings.scans import Scan

POINTS = np.float32([[1, 2, 3], [4.5, -5, 600]])
ROWS = np.float32([[1, 2, 3, 0.5], [0, 0, 0, 0], [np.nan, 1, 1, 0], [-400, 0, 0, 1]])
MAP_POINTS = POINTS + np.array([456_789.01, 5_432_109.02, 0])
CLOUD = np.random.default_rng(0).normal(0, 9, (60, 3)).astype(np.float32).round(1)


def make_pcd(
    fields, sizes, types, counts, body, data="binary", shape="WIDTH 2\nHEIGHT 1\nPOINTS 2"
):
    counts = f"COUNT {counts}\n" if counts else ""
    header = (
        f"VERSION .7\nFIELDS {fields}\nSIZE {sizes}\nTYPE {types}\n{counts}{shape}\nDATA {data}\n"
    )
    return header.encode() + body


def make_ply(encoding, lines, body):
    return f"ply\nformat {encoding} 1.0\n{lines}\nend_header\n".replace("|", "\n").encode() + body


def encode_lzf_literals(raw):
    """Return `raw` as literal LZF runs."""
    runs = b"".join(
        bytes([len(raw[i : i + 32]) - 1]) + raw[i : i + 32] for i in range(0, len(raw), 32)
    )
    return struct.pack("<II", len(runs), len(raw)) + runs


def pad_points(before, after):
    return np.pad(POINTS, ((0, 0), (before, after))).tobytes()


XYZ = "element vertex 2|property float x|property float y|property float z"
FILES = {
    "padding.pcd": make_pcd(
        "x y z _ i _", "4 4 4 1 4 1", "F F F U F U", "1 1 1 4 1 12", pad_points(0, 5)
    ),
    "no_padding.pcd": make_pcd("x _ y z", "4 1 4 4", "F U F F", "1 0 1 1", POINTS.tobytes()),
    "capitals.pcd": make_pcd("X Y Z", "4 4 4", "F F F", "", POINTS.tobytes() + bytes(4096)),
    "time_first.pcd": make_pcd("t x y z", "8 4 4 4", "U F F F", "1 1 1 1", pad_points(2, 0)),
    "no_points.pcd": make_pcd(
        "x y z", "4 4 4", "F F F", "", pad_points(0, 0), shape="WIDTH 1\nHEIGHT 2"
    ),
    "histogram.pcd": make_pcd(
        "h x y z", "4 4 8 4", "F F F F", "2 1 1 1", b"9 9 1 2 3\r\n\r\n9 9 4.5 -5 6e2", "ascii"
    ),
    "packed.pcd": make_pcd(
        "x y z _",
        "4 4 4 1",
        "F F F U",
        "1 1 1 4",
        encode_lzf_literals(POINTS.T.tobytes()),
        "binary_compressed",
    ),
    "big.ply": make_ply("binary_big_endian", XYZ, POINTS.astype(">f4").tobytes()),
    "camera_first.ply": make_ply(
        "binary_little_endian",
        f"element camera 1|property int32 a|{XYZ}",
        bytes(4) + pad_points(0, 0),
    ),
    "mesh.ply": make_ply(
        "ascii",
        f"comment mine|{XYZ}|element face 1|property list uchar int vertex_indices",
        b"1 2 3\n4.5 -5 600\n3 0 1 1\n",
    ).replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_unusual_headers_are_parsed(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert np.array_equal(read_cloud(tmp_path / name), POINTS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pcd", make_pcd("x y", "4 4", "F F", "", bytes(16)), "needs x, y, z"),
        ("a.pcd", make_pcd("x y z", "4 4", "F F F", "", bytes(24)), "different lengths"),
        ("a.pcd", make_pcd("x y z", "4 4 4", "F F F", "", b"1 2 3\n4 abc 6", "ascii"), "abc"),
        ("a.pcd", make_pcd("x y z", "4 4 4", "F F F", "", b"", shape="POINTS 999999999"), "limit"),
        ("a.ply", make_ply("ascii", XYZ.replace("2", "2000000000"), b""), "limit"),
        (
            "a.pcd",
            make_pcd("x y z i", "4 4 4 4", "F F F F", "", b"1 3 9\n4 5 6 9", "ascii"),
            "4 values",
        ),
        ("a.ply", make_ply("ascii", XYZ, b"1 2 0 3\n4 5 6"), "3 values"),
        ("a.ply", b"<html>Not found</html>", "another format"),
        ("a.bag", b"", "open_recording"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_cloud(tmp_path / name)


def write_with_open3d(path, points, **encoding):
    cloud = open3d.t.geometry.PointCloud(points)
    cloud.point["intensity"] = np.ones((len(points), 1), np.float32)
    assert open3d.t.io.write_point_cloud(str(path), cloud, **encoding)


@pytest.mark.parametrize("suffix", [".pcd", ".ply"])
@pytest.mark.parametrize("encoding", [{}, {"write_ascii": True}, {"compressed": True}], ids=str)
def test_files_are_interchangeable_with_open3d(tmp_path, drive, suffix, encoding):
    points = drive[0].points[:3000].round(1)
    write_with_open3d(tmp_path / f"open3d{suffix}", points, **encoding)
    np.testing.assert_allclose(read_cloud(tmp_path / f"open3d{suffix}"), points, rtol=1e-6)
    write_cloud(tmp_path / f"usip{suffix}", {"xyz": points, "sigma": points[:, 0]})
    open3d_cloud = open3d.t.io.read_point_cloud(str(tmp_path / f"usip{suffix}")).point
    assert np.array_equal(open3d_cloud.positions.numpy(), points)


def test_real_pcd_files_read_as_in_open3d(lidar_data):
    paths = list(lidar_data.glob("pcd/*.pcd"))
    assert paths
    for path in paths:
        open3d_cloud = open3d.t.io.read_point_cloud(str(path)).point.positions.numpy()
        np.testing.assert_array_equal(next(iter(open_recording(path))).points, open3d_cloud)


@pytest.mark.parametrize("name", ["a.pcd", "a.ply", "a.npz"])
def test_written_file_retains_map_coordinates_and_empty_cloud(tmp_path, name):
    for points in (MAP_POINTS, MAP_POINTS[:0]):
        write_cloud(tmp_path / name, {"xyz": points, "sigma": points[:, 2]}, overwrite=True)
        np.testing.assert_allclose(read_cloud(tmp_path / name), points, rtol=0, atol=1e-7)


def test_bag_retains_map_coordinates(tmp_path):
    write_bag(tmp_path / "bag", [Scan(MAP_POINTS, 1, "map")], "points", "mcap")
    (scan,) = open_recording(tmp_path / "bag")
    np.testing.assert_allclose(scan.points, MAP_POINTS, rtol=0, atol=1e-7)


def write_las(path, points, point_format=3, **extras):
    laspy = pytest.importorskip("laspy", reason="needs the las extra")
    cloud = laspy.create(point_format=point_format)
    cloud.header.offsets, cloud.header.scales = points[0].round(), np.full(3, 0.001)
    cloud.x, cloud.y, cloud.z = points.T
    for name, values in extras.items():
        cloud.add_extra_dim(laspy.ExtraBytesParams(name, "u1"))
        cloud[name] = values
    cloud.write(path)


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
def test_las_retains_millimeters(tmp_path, name):
    write_las(tmp_path / name, MAP_POINTS)
    np.testing.assert_allclose(read_cloud(tmp_path / name), MAP_POINTS, rtol=0, atol=0.001)


def test_structured_and_organized_arrays_are_read(tmp_path):
    np.save(tmp_path / "named.npy", np.rec.fromarrays(CLOUD.T[::-1], names="Z,Y,X"))
    np.save(tmp_path / "organized.npy", CLOUD.reshape(6, 10, 3))
    np.savez(tmp_path / "unnamed.npz", CLOUD)
    for name in ("named.npy", "organized.npy", "unnamed.npz"):
        assert np.array_equal(read_cloud(tmp_path / name), CLOUD)
    np.save(tmp_path / "transposed.npy", np.ones((3, 500)))
    with pytest.raises(InputError, match="transpose"):
        read_cloud(tmp_path / "transposed.npy")


@pytest.mark.parametrize(
    ("part", "cause"), [("table", "chunk table"), ("layer", "a chunk ends"), ("points", "damaged")]
)
def test_corrupt_laz_is_rejected_without_abort(tmp_path, part, cause):
    write_las(path := tmp_path / "a.laz", CLOUD.astype(float), point_format=6)
    content = bytearray(path.read_bytes())
    (start,) = struct.unpack_from("<I", content, 96)
    (table,) = struct.unpack_from("<q", content, start)
    content[{"table": table + 7, "layer": start + 45, "points": start + 120}[part]] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_cloud(path)


def write_e57(path, *scans):
    pye57 = pytest.importorskip("pye57", reason="needs the e57 extra")
    with pye57.E57(str(path), mode="w") as file:
        for points, pose in scans:
            names = (f"cartesian{axis}" for axis in "XYZ")
            file.write_scan_raw(dict(zip(names, points.T.astype(float), strict=True)), **pose)


def make_ptx(points, pose="1 0 0 0|0 1 0 0|0 0 1 0|0 0 0 1"):
    rows = "".join(f"{x} {y} {z} 0.5 9 9 9|" for x, y, z in [*points, (0, 0, 0)])
    return f"1|{len(points) + 1}|0 0 0|1 0 0|0 1 0|0 0 1|{pose}|{rows}".replace("|", "\r\n")


@pytest.mark.parametrize("name", ["a.e57", "a.ptx"])
def test_survey_scans_are_transformed_by_their_poses(tmp_path, name):
    if name == "a.e57":
        pose = {"rotation": np.sqrt([0.5, 0, 0, 0.5]), "translation": np.array([5e6, 0, 1])}
        write_e57(tmp_path / name, (POINTS, {}), (POINTS, pose))
    else:
        pose = "0 1 0 0|-1 0 0 0|0 0 1 0|5e6 0 1 1"
        (tmp_path / name).write_text(make_ptx(POINTS) + make_ptx(POINTS, pose))
    expected = [*POINTS, (5e6 - 2, 1, 4), (5e6 + 5, 4.5, 601)]
    np.testing.assert_allclose(read_cloud(tmp_path / name), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["a.npz", "a.npy", "a.pcd", "a.ply", "a.csv", "a.asc", "a.las", "a.cdr"]
)
def test_generated_points_are_excluded_from_measured(tmp_path, name):
    path, flags = tmp_path / name, np.arange(len(CLOUD)) % 3 == 0
    if name == "a.npy":
        np.save(path, np.rec.fromarrays([flags, *CLOUD.T], names="generated,x,y,z"))
    elif name == "a.csv":
        rows = (f"{x},{y},{z},{flag}\n" for (x, y, z), flag in zip(CLOUD, flags, strict=True))
        path.write_text("x,y,z,Generated\n" + "".join(rows))
    elif name == "a.asc":
        np.savetxt(path, np.c_[CLOUD, flags], header="X Y Z generated", comments="//")
    elif name == "a.las":
        write_las(path, CLOUD.astype(float), generated=flags)
    elif name == "a.cdr":
        scan = Scan(np.c_[CLOUD, flags], 1, "lidar", extra_names=("generated",))
        write_bag(tmp_path / "bag", [scan], "points", "sqlite3")
        with Reader(tmp_path / "bag") as bag:
            path.write_bytes(next(bag.messages())[2])
    else:
        write_cloud(path, {"xyz": CLOUD, "generated": flags.astype(np.uint8)})
    np.testing.assert_allclose(read_cloud(path), CLOUD[~flags], atol=0.001)
    np.testing.assert_allclose(read_fields(path).generated, CLOUD[flags], atol=0.001)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.npz", "a.csv", "a.laz", "a.e57", "big.ply"])
def test_special_characters_in_file_names(tmp_path, name, monkeypatch):
    path = write_valid_file(tmp_path, name)
    expected = read_cloud(path)
    monkeypatch.chdir(tmp_path)
    for stem in ("~draft", "a#1? [x] 50%20", "-é\n", "n" * 250, os.fsdecode(b"Stra\xdfe")):
        path = path.rename(stem + path.suffix)
        if name == "a.e57" and stem.startswith("Stra"):
            with pytest.raises(InputError, match="not valid UTF-8; rename"):
                read_cloud(path)
        else:
            assert np.array_equal(read_cloud(str(path)), expected)
        write_cloud(Path(f"{stem}.pcd"), {"xyz": expected})


def write_valid_file(directory, name):
    path = directory / name
    if name in FILES:
        path.write_bytes(FILES[name])
    elif name == "lzf.pcd":
        write_with_open3d(path, CLOUD, compressed=True)
    elif path.suffix in (".las", ".laz"):
        write_las(path, CLOUD.astype(float))
    elif path.suffix == ".e57":
        write_e57(path, (CLOUD, {}))
    elif path.suffix == ".ptx":
        path.write_text(make_ptx(CLOUD))
    elif path.suffix == ".npy":
        np.save(path, CLOUD)
    elif path.suffix == ".npz":
        np.savez_compressed(path, xyz=CLOUD)
    elif path.suffix == ".bin":
        np.c_[CLOUD, np.ones(len(CLOUD), np.float32)].tofile(path)
    elif path.suffix == ".csv":
        np.savetxt(path, CLOUD, "%.1f", ";", header="x;y;z")
    else:
        storage = {".mcap": "mcap", ".db3": "sqlite3"}[path.suffix]
        write_bag(directory / "a", [Scan(CLOUD, 1, "lidar")] * 2, "points", storage)
        path = directory / "a" / name
    return path


FUZZ_ITERATION_COUNT = 50
FUZZED_FILE_NAMES = [
    *FILES,
    "lzf.pcd",
    *(f"a.{s}" for s in ("npy", "npz", "bin", "csv", "las", "laz", "e57", "ptx", "mcap", "db3")),
]


def corrupt_bytes(valid_content, rng):
    content = bytearray(valid_content)
    for _ in range(rng.integers(1, 4)):
        # Favor the header, which has the most structure.
        offset = int(len(content) * rng.random() ** 2)
        replacements = (
            rng.bytes(1),
            rng.bytes(4),
            b"",
            b"9" * 9,
            b"-1",
            b"\n",
            b"\xff" * 4,
            bytes(4),
        )
        replacement = replacements[rng.integers(len(replacements))]
        content[
            offset : offset
            + (len(replacement), 0, 3, len(content))[rng.choice(4, p=(0.6, 0.15, 0.15, 0.1))]
        ] = replacement
    return content


@pytest.mark.parametrize("name", FUZZED_FILE_NAMES)
def test_corrupt_file_is_read_or_rejected_in_one_line(tmp_path, name):
    path, rng, errors = write_valid_file(tmp_path, name), np.random.default_rng(0), []
    valid_content = path.read_bytes()
    for _ in range(FUZZ_ITERATION_COUNT):
        path.write_bytes(corrupt_bytes(valid_content, rng))
        try:
            assert all(scan.points.shape[1] == 3 for scan in open_recording(path))
        except InputError as error:
            errors.append(str(error))
    assert errors
    assert all(path.name in text and text.isprintable() for text in errors)


@pytest.mark.parametrize(
    "name", ["padding.pcd", "lzf.pcd", "big.ply", "a.las", "a.laz", "a.e57", "a.ptx", "a.mcap"]
)
def test_truncation_never_changes_points_silently(tmp_path, name):
    path = write_valid_file(tmp_path, name)
    valid_content, expected = (
        path.read_bytes(),
        [scan.points.tolist() for scan in open_recording(path)],
    )
    assert expected
    for size in range(0, len(valid_content), len(valid_content) // 40):
        path.write_bytes(valid_content[:size])
        with suppress(InputError):
            assert [scan.points.tolist() for scan in open_recording(path)] == expected


@pytest.mark.parametrize("suffix", [".pcd", ".ply"])
def test_map_coordinates_open_in_open3d_and_round_trip(tmp_path, suffix):
    xyz = np.random.default_rng(0).uniform(-50, 50, (40, 3)) + (456_789.123, 5_432_109.876, 312.5)
    path = tmp_path / f"result{suffix}"
    write_cloud(path, {"xyz": xyz, "sigma": np.ones(40, "f4")})
    np.testing.assert_allclose(open3d.io.read_point_cloud(str(path)).points, xyz, atol=0.25, rtol=0)
    assert (open3d.t.io.read_point_cloud(str(path)).point["sigma"].numpy() == 1).all()
    np.testing.assert_allclose(read_cloud(path), xyz, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["a.npz", "a.pcd", "a.ply", "A.NPZ", "A.PLY"])
def test_written_cloud_round_trips_without_invalid_returns(tmp_path, name):
    write_cloud(tmp_path / name, {"xyz": ROWS[:, :3], "sigma": ROWS[:, 3]})
    assert read_cloud(tmp_path / name).tolist() == [[1, 2, 3], [-400, 0, 0]]
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".npz", ".pcd", ".ply"])
def test_truncated_file_is_rejected(tmp_path, drive, suffix):
    path, points = tmp_path / f"scan{suffix}", drive[0].points
    if suffix == ".bin":
        np.abs(points[:4000]).tofile(path)
    elif suffix == ".npy":
        np.save(path, points)
    else:
        write_cloud(path, {"xyz": points})
    path.write_bytes(path.read_bytes()[:20001])
    with pytest.raises(InputError, match=path.name):
        read_cloud(path)


def test_ascii_pcd_is_read_completely_or_rejected(tmp_path):
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\n"
    path = tmp_path / "a.pcd"
    path.write_text(f"{header}DATA ascii\n1 2 3\n\n4 5 6\n", newline="\r\n")
    assert read_cloud(path).tolist() == [[1, 2, 3], [4, 5, 6]]
    for rows in ("1 2 3\n", "1 2 3\n4 5"):
        path.write_text(f"{header}DATA ascii\n{rows}")
        with pytest.raises(InputError, match="truncated"):
            read_cloud(path)


def test_real_driver_pcd_files_are_read(lidar_data):
    counts = [len(read_cloud(path)) for path in (lidar_data / "pcd").glob("*.pcd")]
    assert len(counts) == 5
    assert min(counts) > 5000


def test_pickled_array_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", xyz=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle"):
        read_cloud(tmp_path / "a.npz")
