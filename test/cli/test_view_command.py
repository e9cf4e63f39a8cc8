"""`usip view`."""

import json

import numpy as np
from matplotlib.image import imread

from usip_core.geometry import compute_box_corners
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.visualization import palette
from usip_core.visualization.scans import draw_scene
from usip_core.visualization.scenes import build_scene


def test_view_writes_image_without_display(usip, drive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISPLAY", str(tmp_path / "gone:0"))
    np.save("inverted.npy", drive[0].points * (1000, -1000, -1000))
    assert json.loads(usip("view", "inverted.npy", "--json")) == {
        "output": "inverted.png",
        "pictures": 1,
    }
    pixels = imread("inverted.png")[..., :3]
    for color in (palette.MEASURED, palette.GENERATED):
        assert (np.abs(pixels - color).max(axis=-1) < 0.1).sum() > 1000
    assert "--overwrite" in usip("view", "inverted.npy", status=1)
    assert "from 0 to 0" in usip("view", "inverted.npy", "--scan", 1, status=1)


def test_view_draws_sequence_of_empty_scans(usip, tmp_path):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", np.ones((index, 3)))
    usip("view", tmp_path, tmp_path / "images")
    assert sorted(path.name for path in tmp_path.glob("images/*")) == ["0.png", "1.png", "2.png"]


def test_distant_box_does_not_change_the_view(drive, tmp_path):
    images = []
    for x in (None, -70, 70):
        boxes = np.array([[x, -5, 0, 4, 2, 1.5, 0]] if x else np.zeros((0, 7)))
        keypoints, points, labels = np.zeros((0, 4)), np.zeros((0, 6)), ["forklift"] * len(boxes)
        corners = compute_box_corners(boxes)
        scene = build_scene(SensorFrame(), drive[0].points[::9], keypoints, points, corners, labels)
        draw_scene(tmp_path / "scene.png", scene)
        images.append(imread(tmp_path / "scene.png")[300:])
    assert (images[0][150, 700, :3] > 0.9).all()  # the sensor's marker, at the center
    assert all(np.array_equal(image, images[0]) for image in images[1:])
