"""Reading labeled boxes from KITTI and from tables."""

import json

import numpy as np
import pytest

from usip_core import InputError, ops, read_cloud
from usip_core.datasets.labeled_scans import find_labeled_scans


def test_kitti_boxes_contain_their_cars(lidar_data):
    sequences = find_labeled_scans(lidar_data, "train")
    for scan in (sequences["object_training_000008"][0], sequences["raw_0005"][0]):
        truth, points = scan.read_boxes(), read_cloud(scan.file)
        assert truth.is_evaluated.any()
        assert truth.view.select_evaluated_boxes(truth.boxes[truth.is_evaluated]).all()
        assert not truth.view.contains_points(points[points[:, 0] < 0]).any()
        assert np.median([len(ops.find_points_in_box(points, box)) for box in truth.boxes]) > 100


def test_box_table_exported_by_spreadsheet_is_read(tmp_path):
    for name in "01":
        np.save(tmp_path / f"{name}.npy", np.ones((9, 3)))
    header = "\ufeffMy boxes\r\nScan;Track;Label;X;Y;Z;Length;Width;Height;Yaw;Points\r\n\r\n"
    (tmp_path / "boxes.tsv").write_text(header + "1.npy;7;Bus;-3;1;0;4;2;1;0;25\r\n")
    ((first, second),) = find_labeled_scans(tmp_path, "eval").values()
    assert not len(first.read_boxes().boxes)
    assert second.read_boxes().labels.tolist() == ["bus"]
    assert second.read_boxes().boxes.tolist() == [[-3, 1, 0, 4, 2, 1, 0]]


@pytest.fixture
def read_table(tmp_path):
    """Returns the boxes of one scan, whose 30 points lie at (10, 0, 0)."""
    np.save(tmp_path / "0.npy", np.tile([10.0, 0, 0], (30, 1)))

    def read_rows(*rows):
        header = "scan,label,x,y,z,length,width,height,yaw"
        (tmp_path / "boxes.tsv").write_text("\n".join([header, *rows]))
        return read_first_scan(tmp_path)

    return read_rows


def read_first_scan(directory):
    ((scan,),) = find_labeled_scans(directory, "eval").values()
    return scan.read_boxes()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2.npy,car,3,1,0,4,2,1,0", "the scan '2.npy' does not exist"),
        ("0.npy,car,nan,1,0,4,2,1,0", "the box has a NaN"),
        ("0.npy,car,3,1,0,-4,2,1,0", "length must be 0.01 to 60 m, got -4"),
        ("0.npy,car,3,1,0,4,0,1,0", "width must be"),
        ("0.npy,car,3,1,0,4,2,1500,0", "height must be"),
        ("0.npy,car,5e6,1,0,4,2,1,0", "the box is over 10000 m"),
        ("0.npy,car,3,1", "could not convert"),
        ("0.npy,,3,1,0,4,2,1,0", "the label must be"),
    ],
)
def test_invalid_box_is_reported_with_its_line(read_table, row, message):
    with pytest.raises(InputError, match=f"boxes.tsv, line 4: {message}"):
        read_table("0.npy,other,3,1,0,0,0,0,0", "", row)


def test_unknown_label_is_kept_and_points_are_counted(read_table):
    truth = read_table("0.npy,Pallet Jack,10,0,0,1,1,1,0", "0.npy,van,20,0,0,4,2,2,0")
    assert truth.labels.tolist() == ["pallet_jack", "van"]
    assert truth.is_evaluated.tolist() == [True, False]
    assert truth.complete_labels == ("car", "pallet_jack")


def test_stated_field_of_view_overrides_the_boxes(read_table, tmp_path, caplog):
    rows = [*10 * ["0.npy,car,10,0,0,4,2,1,0"], "0.npy,car,0,10,0,4,2,1,0"]
    points = np.array([[10.0, 0], [0, 10], [-10, 0], [0, 70]])
    assert read_table(*rows).view.contains_points(points).tolist() == [True, False, False, False]
    assert "is not stated, so 76 degrees are assumed" in caplog.text
    (tmp_path / "labels.yaml").write_text("{field_of_view: 90, heading: 90, max_range: 80}")
    assert read_table(*rows).view.contains_points(points).tolist() == [False, True, False, True]
    (tmp_path / "labels.yaml").write_text("field_of_view: 400")
    with pytest.raises(InputError, match=r"labels\.yaml: field_of_view must be between"):
        read_table(*rows)


def test_sustech_scene_is_read(tmp_path):
    for name in ("lidar", "label"):
        (tmp_path / name).mkdir()
    for name in "01":
        np.save(tmp_path / f"lidar/{name}.npy", np.ones((9, 3)))
    vectors = {"position": (1, 2, 3), "scale": (1.7, 0.6, 1.8), "rotation": (0, 0, 0.5)}
    pose = {key: dict(zip("xyz", vector, strict=True)) for key, vector in vectors.items()}
    items = [{"obj_id": 4, "obj_type": name, "psr": pose} for name in ("ScooterRider", "ForkLift")]
    (tmp_path / "label/1.json").write_text(json.dumps(items))
    truth = read_first_scan(tmp_path)
    assert truth.labels.tolist() == ["cyclist", "forklift"]
    assert truth.boxes[0].tolist() == [1, 2, 3, 1.7, 0.6, 1.8, 0.5]
    (tmp_path / "label/1.json").write_text(json.dumps([*items, {"obj_type": "Car"}]))
    with pytest.raises(InputError, match=r"1\.json, object 3: expected obj_type"):
        read_first_scan(tmp_path)


def test_kitti_labels_keep_new_types_and_report_their_line(tmp_path):
    for name in ("calib", "label_2"):
        (tmp_path / name).mkdir()
    (tmp_path / "calib/0.txt").write_text(
        "P2: 700 0 600 0 0 700 180 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\n"
        "Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0"
    )
    row = "Forklift 0 0 0 500 100 600 200 2 1 3 0 1 10 0\n"
    (tmp_path / "label_2/0.txt").write_text(row)
    truth = read_first_scan(tmp_path)
    assert truth.labels.tolist() == ["forklift"]
    np.testing.assert_allclose(truth.boxes, [[10, 0, 0, 3, 1, 2, -np.pi / 2]])
    for invalid, message in (("Car 0 0", "expected KITTI"), (row.replace(" 3 ", " 0 "), "length")):
        (tmp_path / "label_2/0.txt").write_text(row + invalid)
        with pytest.raises(InputError, match=f"line 2: {message}"):
            read_first_scan(tmp_path)
