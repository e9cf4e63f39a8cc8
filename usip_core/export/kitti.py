"""Tracks as a sequence of KITTI's tracking benchmark, whose boxes are in a camera's frame."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.boxes import IMAGE_SIZE
from usip_core.datasets.kitti_boxes import read_calibration
from usip_core.errors import InputError
from usip_core.export import scan_result
from usip_core.export.scan_result import ResultWriter, ScanResult
from usip_core.geometry import BOX_EDGES, CAMERA_FROM_LIDAR, compute_box_corners, transform_points
from usip_core.io.atomic import open_atomic_output
from usip_core.io.recordings.directories import DirectoryRecording
from usip_core.io.recordings.scans import Recording

_VIRTUAL_PROJECTION = np.array([[720.0, 0, 621, 0], [0, 720, 187.5, 0], [0, 0, 1, 0]])  # px
_MIN_DEPTH = 0.1  # m; the near plane at which a box is clipped
_MAX_FRAME_INDEX = 999_999
_COASTING_OCCLUSION = 2  # KITTI's "largely occluded"


class _Camera(NamedTuple):
    projection: Floats = _VIRTUAL_PROJECTION  # (3, 4)
    camera_from_lidar: Floats = CAMERA_FROM_LIDAR
    file: Path | None = None  # the calibration that it was read from


@contextmanager
def open_kitti_writer(
    output: Path, source: Path, recording: Recording, overwrite: bool
) -> Iterator[ResultWriter]:
    """Yield a writer of a .txt of labels, or of a directory that adds the scans and calibration.

    A sequence of KITTI's keeps its calibration. Any other gets a camera that looks along x.
    """
    source = source.resolve()
    sequence, frame_indices = source.stem, _list_frame_indices(recording)
    camera = _find_camera(source)

    def write_result(result: ScanResult) -> None:
        keeps_axes = clouds is None or camera.file is not None
        label_from_input = scan_result.select_label_frame(result.frame, keeps_axes)
        frame_index = frame_indices[result.scan_index]
        labels.writelines(_format_rows(frame_index, result, label_from_input, camera))
        if clouds:
            rows = scan_result.transform_scan_points(result.scan, label_from_input)
            rows.astype("<f4", copy=False).tofile(clouds / f"{frame_index:06d}.bin")

    with ExitStack() as stack:
        clouds, label_path = None, output
        if output.suffix.lower() != ".txt" or output.is_dir():
            clouds = stack.enter_context(open_atomic_output(output / "velodyne" / sequence))
            clouds.mkdir()
            label_path, path = (output / name / f"{sequence}.txt" for name in ("label_02", "calib"))
            _write_calibration(stack.enter_context(open_atomic_output(path, overwrite)), camera)
        label_path = stack.enter_context(open_atomic_output(label_path, overwrite))
        labels = stack.enter_context(label_path.open("w", encoding="utf-8"))
        yield write_result


def _list_frame_indices(recording: Recording) -> list[int]:
    """Return the numbers in the scans' names if those can be KITTI's, and else their positions."""
    indices = recording.scan_indices if isinstance(recording, DirectoryRecording) else []
    usable = [index for index in indices if index is not None and index <= _MAX_FRAME_INDEX]
    return usable if len(set(usable)) == len(recording) else list(range(len(recording)))


def _find_camera(source: Path) -> _Camera:
    path = source.parent.parent / "calib" / f"{source.name}.txt"
    if source.parent.name != "velodyne" or not path.is_file():
        return _Camera()
    try:
        return _Camera(*read_calibration(path), path)
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} is not a calibration in KITTI's format: {error}") from error


def _write_calibration(path: Path, camera: _Camera) -> None:
    if camera.file:
        shutil.copyfile(camera.file, path)
        return
    matrices = {f"P{index}:": camera.projection for index in range(4)}
    matrices |= {"R_rect": np.eye(3), "Tr_velo_cam": camera.camera_from_lidar[:3]}
    matrices["Tr_imu_velo"] = np.eye(4)[:3]
    lines = (" ".join([key, *map("{:.6e}".format, m.flat)]) for key, m in matrices.items())
    path.write_text("\n".join(lines) + "\n")


def _format_rows(
    frame_index: int, result: ScanResult, label_from_input: Floats, camera: _Camera
) -> Iterator[str]:
    centers, sizes, rotations = scan_result.transform_track_boxes(result.tracks, label_from_input)
    boxes = np.c_[centers, sizes, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])]
    image_from_lidar = camera.projection @ camera.camera_from_lidar
    for track, box in zip(result.tracks, boxes, strict=True):
        x, y, z = transform_points(camera.camera_from_lidar, box[:3])
        rotation_y = -box[6] - np.pi / 2
        angles = np.array([rotation_y - np.arctan2(x, z), rotation_y])
        alpha, rotation_y = (angles + np.pi) % (2 * np.pi) - np.pi
        truncation, bounds = _project_box(compute_box_corners(box), image_from_lidar)
        # The location is the center of the bottom face, and the camera's y points down.
        values = alpha, *bounds, *box[5:2:-1], x, y + box[5] / 2, z, rotation_y, track.score
        object_type = "_".join(track.label.capitalize().split())
        fields = frame_index, track.id, object_type, truncation
        occlusion = _COASTING_OCCLUSION * track.coasting
        yield " ".join([*map(str, (*fields, occlusion)), *map("{:.6f}".format, values)]) + "\n"


def _project_box(corners: Floats, image_from_lidar: Floats) -> tuple[int, Floats]:
    """Return 0, 1 or 2 for a box in, partly in or outside the image, and its (4,) bounds there."""
    vertices = transform_points(image_from_lidar, corners)
    starts, ends = vertices[BOX_EDGES].transpose(1, 0, 2)
    is_crossing = (starts[:, 2] < _MIN_DEPTH) != (ends[:, 2] < _MIN_DEPTH)
    starts, steps = starts[is_crossing], (ends - starts)[is_crossing]
    crossings = starts + steps * (_MIN_DEPTH - starts[:, 2:]) / steps[:, 2:]
    vertices = np.r_[vertices[vertices[:, 2] >= _MIN_DEPTH], crossings]
    pixels = vertices[:, :2] / vertices[:, 2:]
    bounds = np.array([pixels.min(axis=0, initial=np.inf), pixels.max(axis=0, initial=-np.inf)])
    clipped = bounds.clip(0, IMAGE_SIZE - 1)
    if (clipped[1] <= clipped[0]).any():
        return 2, np.zeros(4)
    return int((clipped != bounds).any()), clipped.ravel()
