"""Bags that are intact, truncated, split or compressed, or have non-ROS topics."""

import itertools
import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import yaml
from mcap.writer import CompressionType, IndexType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from usip_core import InputError, open_recording
from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE
from usip_core.io.recordings.bag_writer import make_cloud_message, write_bag
from usip_core.io.recordings.discovery import find_recordings
from usip_core.io.recordings.scans import Scan

POINTS = np.random.default_rng(0).uniform(-30, 30, (500, 3)).astype(np.float32)
ROWS = np.float32([[1, 2, 3, 0.5], [0, 0, 0, 0], [np.nan, 1, 1, 0], [-400, 0, 0, 1]])
SCANS = [Scan(POINTS + i, 1_700_000_000_000_000_000 + i * 10**8, "lidar") for i in range(6)]


def serialize_scan(scan):
    return TYPESTORE.serialize_cdr(make_cloud_message(scan), CLOUD_TYPE)


def write_mcap(path, scans=SCANS, **options):
    """Two scans to a chunk, between messages that no ROS library can decode."""
    with path.open("wb") as file:
        writer = McapWriter(file, **{"chunk_size": 10_000} | options)
        writer.start("ros2")
        clouds = writer.register_channel(
            "/points", "cdr", writer.register_schema(CLOUD_TYPE, "ros2msg", b"")
        )
        other_channels = [
            writer.register_channel("/odd", "cdr", writer.register_schema("a/B", "unknown", b"?")),
            writer.register_channel("/web", "json", writer.register_schema(CLOUD_TYPE, "", b"")),
            writer.register_channel("/bare", "json", 0),
        ]
        for scan in scans:
            for channel in other_channels:
                writer.add_message(channel, scan.stamp, b"{}", scan.stamp)
            writer.add_message(clouds, scan.stamp, bytes(serialize_scan(scan)), scan.stamp)
        writer.finish()


def write_ros1(path, compression=None):
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = 10_000
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    with writer:
        connection = writer.add_connection("/points", CLOUD_TYPE, typestore=TYPESTORE)
        for scan in SCANS:
            writer.write(
                connection, scan.stamp, TYPESTORE.cdr_to_ros1(serialize_scan(scan), CLOUD_TYPE)
            )


def write_sqlite(path, scans=SCANS):
    write_bag(path.with_name("whole"), scans, "points", "sqlite3")
    path.with_name("whole").joinpath("whole.db3").rename(path)
    shutil.rmtree(path.with_name("whole"))


WRITERS = {
    "plain.mcap": lambda path: write_mcap(path, use_chunking=False),
    "chunks.mcap": lambda path: write_mcap(path, compression=CompressionType.NONE),
    "unindexed.mcap": lambda path: write_mcap(path, index_types=IndexType.NONE),
    "zstd.mcap": write_mcap,
    "lz4.mcap": lambda path: write_mcap(path, compression=CompressionType.LZ4),
    "plain.bag": write_ros1,
    "bz2.bag": lambda path: write_ros1(path, "BZ2"),
    "lz4.bag": lambda path: write_ros1(path, "LZ4"),
    "plain.db3": write_sqlite,
}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bags")
    for name, write in WRITERS.items():
        write(directory / name)
    return {name: (directory / name).read_bytes() for name in WRITERS}


def read_scan_indices(path, topic=""):
    """Return the indices of the scans, each verified, and the error message after them."""
    indices = []
    try:
        for scan in open_recording(path, topic):
            indices.append(scan.stamp % 10**9 // 10**8)
            assert np.array_equal(scan.points, SCANS[indices[-1]].points)
            assert (scan.stamp, scan.frame_id) == (SCANS[indices[-1]].stamp, "lidar")
    except InputError as error:
        return indices, str(error)
    return indices, ""


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


REPAIR_COMMANDS = {".mcap": "mcap recover", ".bag": "rosbag reindex", ".db3": ".recover"}
ALL_SCANS = (list(range(6)), "")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("tail", [b"", bytes(8192)], ids=["truncated", "zeros"])
def test_truncated_bag_yields_leading_scans_and_reports_truncation(contents, tmp_path, name, tail):
    path, content, counts = tmp_path / name, contents[name], []
    path.write_bytes(content)
    assert read_scan_indices(path) == ALL_SCANS
    for size in range(512, len(content) - 512, 1536):
        path.write_bytes(content[:size] + tail)
        indices, error_text = read_scan_indices(path)
        assert indices == list(range(len(indices)))
        assert "truncated" in error_text
        counts.append(len(indices))
    assert counts == sorted(counts)
    assert {2, 4} <= set(counts)
    assert REPAIR_COMMANDS[path.suffix] in error_text
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["plain.mcap", "chunks.mcap", "plain.bag"])
def test_complete_message_in_truncated_chunk_is_read(contents, tmp_path, name):
    end = contents[name].index(SCANS[2].points.tobytes()) + POINTS.nbytes + 1
    for size, count in ((end - 1, 2), (end, 3)):
        (tmp_path / name).write_bytes(contents[name][:size])
        assert read_scan_indices(tmp_path / name)[0] == list(range(count))


def test_active_ros1_bag_with_zero_chunk_size_is_read(contents, tmp_path):
    content = bytearray(contents["plain.bag"])
    end = content.index(SCANS[5].points.tobytes()) + POINTS.nbytes + 1
    sizes = content.rindex(b"size=") + len(b"size=")
    content[sizes : sizes + 8] = bytes(8)
    (tmp_path / "a.bag.active").write_bytes(content[:end])
    indices, error_text = read_scan_indices(tmp_path / "a.bag.active")
    assert indices == ALL_SCANS[0]
    assert "truncated" in error_text


def test_write_ahead_log_is_read_without_modifying_the_bag(tmp_path, caplog):
    write_bag(tmp_path / "live", SCANS[:2], "points", "sqlite3")
    with closing(sqlite3.connect(tmp_path / "live/live.db3")) as database:
        database.execute("PRAGMA journal_mode = WAL")
        rows = [(scan.stamp, serialize_scan(scan)) for scan in SCANS[2:]]
        database.executemany("INSERT INTO messages VALUES (NULL, 1, ?, ?)", rows)
        database.commit()
        directory = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    for _ in ("with its -shm file", "without"):
        before = read_directory(directory)
        assert read_scan_indices(directory) == ALL_SCANS
        assert read_directory(directory) == before
        (directory / "live.db3-shm").unlink(missing_ok=True)
    assert "not closed" in caplog.text


@pytest.mark.parametrize("name", WRITERS)
def test_corrupt_bag_error_is_one_line(contents, tmp_path, name):
    rng = random.Random(name)
    for _ in range(15):
        content = bytearray(contents[name])
        for _ in range(40):
            content[rng.randrange(len(content))] = rng.choice([0, 1, 13, 128, 255])
        (tmp_path / name).write_bytes(content)
        try:
            recording = open_recording(tmp_path / name)
            outcome = f"{len(list(recording))} of {len(recording)}"
        except InputError as error:
            outcome = str(error)
        assert outcome.isprintable()


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "",
        lambda text: text[:200],
        lambda text: "\0" * len(text),
        lambda text: text.replace("message_count: 6", "message_count: 2"),
        lambda text: text.replace("storage_identifier: ", "storage_identifier: '' #"),
        lambda text: text.replace("bag.", "renamed."),
    ],
)
def test_invalid_metadata_is_ignored(tmp_path, storage, change):
    write_bag(tmp_path / "bag", SCANS, "points", storage)
    metadata = tmp_path / "bag/metadata.yaml"
    metadata.write_text(change(metadata.read_text()))
    assert read_scan_indices(tmp_path / "bag") == ALL_SCANS
    metadata.unlink()
    assert read_scan_indices(tmp_path / "bag") == ALL_SCANS
    assert find_recordings(tmp_path) == [tmp_path / "bag"]


@pytest.mark.parametrize(("suffix", "write"), [("mcap", write_mcap), ("db3", write_sqlite)])
def test_split_bag_is_ordered_and_reports_missing_parts(tmp_path, suffix, write):
    (bag := tmp_path / "run").mkdir()
    parts = [bag / f"run_{index}.{suffix}" for index in (8, 9, 10)]
    for i, part in enumerate(parts):
        write(part, SCANS[2 * i : 2 * i + 2])
    assert read_scan_indices(bag) == ALL_SCANS
    assert find_recordings(tmp_path) == [bag]
    parts[1].write_bytes(b"")
    indices, error_text = read_scan_indices(bag)
    assert indices == [0, 1, 4, 5]
    assert f"{parts[1].name} is unusable (it is empty)" in error_text
    parts[1].unlink()
    assert f"the part after {parts[0].name} is missing" in read_scan_indices(bag)[1]
    (bag / "metadata.yaml").write_text(
        "rosbag2_bagfile_information:\n"
        f"  relative_file_paths: [{parts[0].name}, {parts[1].name}]\n"
        "  topics_with_message_count: [{topic_metadata: {name: /points}, message_count: 5}]\n"
    )
    indices, error_text = read_scan_indices(bag)
    assert indices == [0, 1, 4, 5]
    assert f"{parts[1].name} is missing; 4 of 5 scans" in error_text


@pytest.mark.parametrize("mode", ["FILE", "MESSAGE"])
@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
def test_compressed_bag_needs_no_metadata(tmp_path, mode, storage):
    bag = tmp_path / "bag"
    writer = rosbag2.Writer(bag, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with writer:
        clouds = writer.add_connection("/points", CLOUD_TYPE, typestore=TYPESTORE)
        unknown = writer.add_connection("/odd", "a/msg/B", msgdef="not a definition", rihs01="?")
        for scan in SCANS:
            writer.write(unknown, scan.stamp, b"?")
            writer.write(clouds, scan.stamp, serialize_scan(scan))
    assert read_scan_indices(bag) == ALL_SCANS
    (bag / "metadata.yaml").unlink()
    assert read_scan_indices(bag) == ALL_SCANS


@pytest.mark.parametrize(
    ("package", "ros"),
    [("livox_ros_driver", 1), ("livox_ros_driver2", 1), ("livox_ros_driver2", 2)]
    + [("livox_interfaces", 2)],
)
def test_livox_custom_message_is_read_as_cloud(tmp_path, package, ros):
    store = get_typestore(Stores.ROS1_NOETIC if ros == 1 else Stores.ROS2_HUMBLE)
    message_type, point = f"{package}/msg/CustomMsg", f"{package}/msg/CustomPoint"
    fields = (
        "uint32 offset_time,float32 x,float32 y,float32 z,uint8 reflectivity,uint8 tag,uint8 line"
    )
    store.register(get_types_from_msg(fields.replace(",", "\n"), point))
    fields = "std_msgs/Header header,uint64 timebase,uint32 point_num,uint8 lidar_id,uint8[3] rsvd"
    store.register(
        get_types_from_msg(f"{fields},CustomPoint[] points".replace(",", "\n"), message_type)
    )
    types, path = store.types, tmp_path / ("a.bag" if ros == 1 else "a")
    with rosbag1.Writer(path) if ros == 1 else rosbag2.Writer(path, version=8) as writer:
        connection = writer.add_connection("/livox/lidar", message_type, typestore=store)
        # Each length of the frame's name is padded in its own way.
        for count in range(9):
            stamp = types["builtin_interfaces/msg/Time"](7, count)
            header = types["std_msgs/msg/Header"](*[5] * (ros == 1), stamp, "f" * count)
            points = [types[point](9, *xyz, 200, 1, 2) for xyz in POINTS[:count].tolist()]
            message = types[message_type](header, 3, count, 4, np.ones(3, np.uint8), points)
            serialize = store.serialize_ros1 if ros == 1 else store.serialize_cdr
            writer.write(connection, count, serialize(message, message_type))
    for count, scan in zip(range(9), open_recording(path), strict=True):
        assert np.array_equal(scan.columns, np.c_[POINTS[:count], [200] * count])
        assert (scan.stamp, scan.frame_id) == (7 * 10**9 + count, "f" * count)
        assert scan.field_names == ("x", "y", "z", "intensity")


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_written_bag_round_trips_and_has_humble_metadata(tmp_path, storage):
    scans = [Scan(ROWS + i, 1317042145951199337 + i, "velo") for i in range(3)]
    write_bag(tmp_path / "bag", scans, "points", storage)
    for actual, scan in zip(open_recording(tmp_path / "bag"), scans, strict=True):
        np.testing.assert_array_equal(actual.columns, scan.columns)
        assert (actual.stamp, actual.frame_id) == (scan.stamp, "velo")

    # The keys and types that Humble's metadata_io.cpp demands.
    metadata = yaml.safe_load((tmp_path / "bag/metadata.yaml").read_text())
    info = metadata["rosbag2_bagfile_information"]
    assert (info["storage_identifier"], info["message_count"]) == (storage, 3)
    assert (info["compression_format"], info["compression_mode"]) == ("", "")
    assert info["starting_time"] == {"nanoseconds_since_epoch": scans[0].stamp}
    assert set(info["files"][0]) == {"path", "starting_time", "duration", "message_count"}
    assert (tmp_path / "bag" / info["relative_file_paths"][0]).is_file()
    topic = info["topics_with_message_count"][0]["topic_metadata"]
    assert (topic["name"], topic["serialization_format"]) == ("/points", "cdr")
    assert topic["offered_qos_profiles"] == ""


def test_failed_conversion_leaves_no_output(tmp_path, sequence):
    source = shutil.copytree(sequence, tmp_path / "source")
    (source / "velodyne/000002.bin").write_bytes(b"cut")
    with pytest.raises(InputError, match="000002"):
        write_bag(tmp_path / "bag", open_recording(source), "points", "mcap")
    assert list(tmp_path.iterdir()) == [source]


def test_wrong_topic_and_invalid_bag_are_reported(tmp_path):
    write_bag(tmp_path / "bag", [Scan(ROWS, 1, "velo")], "front", "mcap")
    with pytest.raises(InputError, match="choose one of: /front"):
        open_recording(tmp_path / "bag", "rear")
    (tmp_path / "bag/bag.mcap").write_bytes(b"damaged")
    with pytest.raises(InputError, match="cannot be read as a bag"):
        open_recording(tmp_path / "bag")


def test_real_ros1_bag_is_read(lidar_data):
    scans = list(open_recording(lidar_data / "bags/ros1_luminar.bag"))
    assert len(scans) == 5
    assert all(len(scan.points) > 1000 for scan in scans)


def test_real_mcap_with_ros1_messages_is_read(lidar_data):
    scans = list(open_recording(lidar_data / "bags/ros1_profile_ouster.mcap"))
    assert [scan.columns.shape for scan in scans] == [(64 * 2048, 4)] * 2
    assert scans[0].stamp < scans[1].stamp


def test_truncated_sqlite_bag_with_interior_pages_yields_its_leading_rows(tmp_path):
    path = tmp_path / "a.db3"
    write_sqlite(path, [Scan(POINTS[:250], i, "lidar") for i in range(1, 300)])
    path.write_bytes(path.read_bytes()[: 100 * 4096])
    recording = open_recording(path)
    assert len(recording) > 85
    loaders = itertools.islice(recording.iterate_loaders(), len(recording))
    assert [load().stamp for load in loaders] == list(range(1, len(recording) + 1))


def test_corrupt_chunk_ends_the_scans_and_names_the_repair_command(contents, usip, tmp_path):
    content = bytearray(contents["chunks.mcap"])
    content[content.index(SCANS[2].points.tobytes())] ^= 1
    (tmp_path / "a.mcap").write_bytes(content)
    assert "mcap recover" in usip("convert", tmp_path / "a.mcap", tmp_path / "bag", status=1)
    assert read_scan_indices(tmp_path / "bag") == ([0, 1], "")


def test_undecodable_message_affects_only_its_scan(usip, tmp_path):
    write_sqlite(path := tmp_path / "a.db3")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE messages SET data = substr(data, 1, 99) WHERE id = 3")
    assert "1 of 6 scans" in usip("convert", path, tmp_path / "bag", status=1)
    assert read_scan_indices(tmp_path / "bag") == ([0, 1, 3, 4, 5], "")


@pytest.mark.parametrize(
    "options",
    [
        {"use_statistics": False},
        {"repeat_channels": False, "repeat_schemas": False},
        {"use_chunking": False, "use_statistics": False},
    ],
    ids=str,
)
def test_intact_mcap_needs_no_optional_summary_records(tmp_path, options):
    write_mcap(tmp_path / "a.mcap", **options)
    assert read_scan_indices(tmp_path / "a.mcap") == ALL_SCANS


def test_ros1_topics_are_read_separately(tmp_path):
    with rosbag1.Writer(tmp_path / "a.bag") as writer:
        connections = [writer.add_connection(t, CLOUD_TYPE, typestore=TYPESTORE) for t in "ab"]
        for index, scan in enumerate(SCANS):
            data = TYPESTORE.cdr_to_ros1(serialize_scan(scan), CLOUD_TYPE)
            writer.write(connections[index % 2], scan.stamp, data)
    assert read_scan_indices(tmp_path / "a.bag", "a") == ([0, 2, 4], "")
    assert read_scan_indices(tmp_path / "a.bag", "b") == ([1, 3, 5], "")


def test_stale_metadata_count_names_the_reindex_command(tmp_path):
    write_bag(tmp_path / "bag", SCANS, "points", "mcap")
    metadata = tmp_path / "bag/metadata.yaml"
    metadata.write_text(metadata.read_text().replace("message_count: 6", "message_count: 7"))
    indices, error_text = read_scan_indices(tmp_path / "bag")
    assert indices == ALL_SCANS[0]
    assert "`ros2 bag reindex`; 6 of 7 scans" in error_text


def test_parts_with_lyrical_names_need_no_metadata(tmp_path):
    for index, part in enumerate((8, 9, 10)):
        path = tmp_path / f"{part}_run_2_2026_11_0{3 - index}-23_59_0{index}.mcap"
        write_mcap(path, SCANS[2 * index : 2 * index + 2])
    assert [scan.stamp for scan in open_recording(tmp_path)] == [scan.stamp for scan in SCANS]
