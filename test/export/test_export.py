"""`usip track --format` and `usip view OUTPUT.rrd`, read back."""

import json

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from usip_core import Scan, Track, open_recording, read_cloud
from usip_core.datasets.kitti_boxes import read_boxes
from usip_core.export.kitti import open_kitti_writer
from usip_core.export.scan_result import ScanResult
from usip_core.export.sustech import open_sustech_writer
from usip_core.geometry import compute_box_corners
from usip_core.io.formats.pointcloud2 import decode_named_fields
from usip_core.objects.table import BOX_FIELDS
from usip_core.preprocessing.sensor_frame import SensorFrame

# Ahead, beside the camera, and behind it.
BOXES = np.array(
    [[20, 2, -1, 4, 2, 1.5, 0.3], [1.5, -2, -1, 4.5, 1, 1.7, 0], [-9, 3, -1, 3, 1, 2, -2.5]]
)
LABELS = ["car", "cyclist", "forklift"]
TILT = Rotation.from_euler("XYZ", [0.1, -0.08, 0]).as_matrix()
FRAMES = {
    "level": SensorFrame(),
    "millimeters": SensorFrame(unit=0.001),
    "inverted": SensorFrame(level_from_input=np.diag([1.0, -1, -1])),
    "odom": SensorFrame(origin=np.array([300.0, -40, 2])),
}


def make_result(frame):
    """Return tracks of BOXES, which are in the level frame, and a scan of their corners."""
    corners = frame.to_input_frame(compute_box_corners(BOXES))
    tracks = [
        Track(7 + i, LABELS[i], box, corners[i], 0.9, np.zeros(3), np.eye(6), i == 1, np.arange(0))
        for i, box in enumerate(frame.transform_boxes_to_input(BOXES))
    ]
    points = np.r_[corners.reshape(-1, 3), [[np.nan] * 3]]
    return ScanResult(0, "12", Scan(np.c_[points, np.full(25, 0.5)], 0), frame, tracks, None)


def write_kitti(output, source, result):
    source.mkdir(parents=True, exist_ok=True)
    np.save(source / "12.npy", result.scan.columns)
    with open_kitti_writer(output, source, open_recording(source), False) as write_result:
        write_result(result)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_kitti_sequence_holds_level_boxes_around_their_points(frame, tmp_path):
    write_kitti(output := tmp_path / "kitti", tmp_path / "drive", make_result(frame))
    scan_path, label_path = output / "velodyne/drive/000012.bin", output / "label_02/drive.txt"
    expected_points = np.c_[compute_box_corners(BOXES).reshape(-1, 3), np.full(24, 0.5)]
    assert np.fromfile(scan_path, "<f4").reshape(-1, 4) == pytest.approx(expected_points, abs=1e-3)
    truth = read_boxes(label_path, scan_path)
    assert truth.labels.tolist() == LABELS
    corners = compute_box_corners(truth.boxes).reshape(-1, 3)
    assert corners == pytest.approx(expected_points[:, :3], abs=1e-3)

    rows = [line.split() for line in label_path.read_text().splitlines()]
    prefixes = ["12 7 Car 0 0", "12 8 Cyclist 1 2", "12 9 Forklift 2 0"]
    assert [" ".join(row[:5]) for row in rows] == prefixes
    ahead, beside, behind = np.array([row[5:] for row in rows], float)
    assert ahead[5:] == pytest.approx([1.5, 2, 4, -2, 1.75, 20, -0.3 - np.pi / 2, 0.9], abs=1e-3)
    assert ahead[0] == pytest.approx(ahead[11] + np.arctan2(2, 20), abs=1e-3)
    assert beside[1:5] == pytest.approx([621 + 720 * 1.5 / 3.75, 216.3, 1241, 374], abs=0.1)
    assert not behind[1:5].any()


def test_kitti_source_keeps_its_calibration_and_its_labels(tmp_path):
    write_kitti(tmp_path / "kitti", tmp_path / "0003", make_result(SensorFrame()))
    calibration = tmp_path / "kitti/calib/0003.txt"
    lines = [line for line in calibration.read_text().splitlines() if "Tr_velo_cam" not in line]
    calibration.write_text("\n".join([*lines, "Tr_velo_cam 0 -1 0 0 0 0 -1 0 1 0 0 -0.27"]))
    source = tmp_path / "kitti/velodyne/0003"
    recording = open_recording(source)
    with open_kitti_writer(tmp_path / "labels.txt", source, recording, False) as write_result:
        write_result(make_result(SensorFrame()))
    assert float((tmp_path / "labels.txt").read_text().split()[15]) == pytest.approx(19.73)
    with pytest.raises(ValueError, match="existing directory"):
        open_kitti_writer(tmp_path / "kitti", source, recording, True).__enter__()


@pytest.mark.parametrize("frame", [*FRAMES.values(), SensorFrame(level_from_input=TILT)])
def test_sustech_scene_holds_boxes_around_their_points(frame, tmp_path):
    with open_sustech_writer(tmp_path, ["12", "9"]) as write_result:
        write_result(make_result(frame))
    annotations = json.loads((tmp_path / "label/12.json").read_text())
    expected = [("7", "Car"), ("8", "BicycleRider"), ("9", "ForkLift")]
    assert [(item["obj_id"], item["obj_type"]) for item in annotations] == expected
    points = read_cloud(tmp_path / "lidar/12.pcd").reshape(3, 8, 3)
    for item, corners in zip(annotations, points, strict=True):
        position, angles, scale = (
            [item["psr"][key][axis] for axis in "xyz"] for key in ("position", "rotation", "scale")
        )
        x, y, z = Rotation.from_rotvec(np.diag(angles)).as_matrix()
        offsets = compute_box_corners(np.r_[0, 0, 0, scale, 0])
        assert offsets @ (x @ y @ z).T + position == pytest.approx(corners, abs=1e-3)


@pytest.fixture(scope="module")
def scans(drive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for index, scan in enumerate(drive[:3]):
        np.save(directory / f"{index}.npy", scan.points[::3])
    return directory


def test_smoothed_bag_holds_the_nodes_topics(usip, scans, tmp_path):
    arguments = "track", scans, tmp_path / "bag", "--format", "bag", "--period", 0.2, "--smooth"
    reports = [json.loads(line) for line in usip(*arguments, "--json").splitlines()]
    messages = {}
    with AnyReader([tmp_path / "bag"]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            messages.setdefault(connection.topic, []).append(message)
    names = "odometry keypoints keypoint_markers objects detections completed object_markers tracks"
    names += " tracked_detections track_points track_markers"
    topics = ["/tf", "/points", *(f"/usip/{name}" for name in names.split())]
    assert {topic: len(items) for topic, items in messages.items()} == dict.fromkeys(topics, 3)
    tracks = reports[-1]["tracks"]
    assert tracks
    rows = decode_named_fields(messages["/usip/tracks"][-1], BOX_FIELDS)
    assert rows.tolist() == [[track[name] for name in BOX_FIELDS] for track in tracks]
    ids = [str(track["track_id"]) for track in tracks]
    assert [item.id for item in messages["/usip/tracked_detections"][-1].detections] == ids
    assert [item.text for item in messages["/usip/track_markers"][-1].markers[2::2]] == ids
    flags = decode_named_fields(messages["/usip/track_points"][0], ("generated", "remembered"))
    assert flags.any(axis=0).all()
    (link,) = messages["/tf"][-1].transforms
    assert (link.header.frame_id, link.child_frame_id) == ("usip_odom", "lidar")
    assert link.transform.translation.x == pytest.approx(4, abs=0.2)
    assert "existing directory" in usip(*arguments, status=1)
    assert "needs an OUTPUT" in usip("track", scans, "--format", "kitti", status=1)


def test_unusable_scans_leave_no_labels(usip, tmp_path):
    (tmp_path / "scan.pcd").write_text("VERSION 0.7")
    usip("track", tmp_path / "scan.pcd", tmp_path / "out/labels.txt", "--format", "kitti", status=1)
    assert not list(tmp_path.glob("out/*"))


def test_rerun_file_holds_scans_keypoints_tracks_and_path(usip, scans, tmp_path):
    chunks = pytest.importorskip("rerun.chunk", reason="needs the rerun extra")
    usip("view", scans, tmp_path / "drive.rrd", "--scans", 2, "--period", 0.2)
    columns = {}
    for chunk in chunks.RrdReader(tmp_path / "drive.rrd").stream():
        for name, values in chunk.to_record_batch().to_pydict().items():
            columns.setdefault((chunk.entity_path, name), []).extend(values)
    for entity, name in (
        ("scan", "Points3D:positions"),
        ("keypoints", "Points3D:positions"),
        ("tracks/generated", "Points3D:positions"),
        ("tracks/boxes", "Boxes3D:centers"),
    ):
        assert [len(rows) > 3 for rows in columns[f"/world/sensor/{entity}", name]] == [True] * 2
    ((path,),) = columns["/world/path", "LineStrips3D:strips"]
    assert np.array(path)[:, 0] == pytest.approx([0, 2], abs=0.2)
