"""A recording for the Rerun viewer: scans, keypoints, tracks and the sensor's path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rerun
from numpy.typing import ArrayLike
from rerun import blueprint
from scipy.spatial.transform import Rotation

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, drop_invalid_returns
from usip_core.export.scan_result import ResultWriter, ScanResult, transform_track_boxes
from usip_core.io.atomic import open_atomic_output
from usip_core.visualization import palette
from usip_core.visualization.scenes import compute_scan_colors

_SENSOR = "world/sensor"
_EYE = (-24.0, -8.0, 18.0)  # m, in the level frame


class _Timeline:
    """`world` is the first scan's level frame, and everything below the sensor is in its own."""

    def __init__(self, stream: rerun.RecordingStream) -> None:
        self._stream = stream
        self._world_from_odom: Floats | None = None
        self._first_stamp, self._positions = 0, list[Floats]()
        stream.log("world", rerun.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)

    def log_result(self, result: ScanResult) -> None:
        frame, stream, keypoints = result.frame, self._stream, result.keypoints
        if self._world_from_odom is None:
            self._world_from_odom = np.linalg.inv(result.odometry.transform @ frame.pose)
            self._first_stamp = result.scan.stamp
        seconds = (result.scan.stamp - self._first_stamp) / NANOSECONDS_PER_SECOND
        stream.set_time("scan", sequence=result.scan_index)
        stream.set_time("time", duration=seconds)
        pose = self._world_from_odom @ result.odometry.transform @ frame.pose
        self._positions.append(pose[:3, 3])
        stream.log(_SENSOR, rerun.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3]))
        points = frame.to_level_frame(drop_invalid_returns(result.scan.points))
        self._log_points("scan", points, compute_scan_colors(points), -0.7)
        if keypoints is not None:
            colors = palette.get_sigma_colors(keypoints.sigma * frame.magnification)
            self._log_points("keypoints", frame.to_level_frame(keypoints.xyz), colors, -3.0)
        self._log_tracks(result)

    def log_path(self) -> None:
        path = rerun.LineStrips3D([np.reshape(self._positions, (-1, 3))], radii=0.08)
        self._stream.log("world/path", path, static=True)

    def _log_tracks(self, result: ScanResult) -> None:
        frame, tracks = result.frame, result.tracks
        centers, sizes, axes = transform_track_boxes(tracks, np.linalg.inv(frame.input_from_level))
        colors = _convert_colors([palette.get_track_color(track.id) for track in tracks])
        boxes = rerun.Boxes3D(
            centers=centers,
            sizes=sizes,
            quaternions=Rotation.from_matrix(axes).as_quat() if tracks else np.zeros((0, 4)),
            colors=colors,
            radii=[0.01 if track.coasting else 0.03 for track in tracks],
            labels=[f"{track.label} {track.id}" for track in tracks],
        )
        self._stream.log(f"{_SENSOR}/tracks/boxes", boxes)
        velocities = np.reshape([track.velocity for track in tracks], (-1, 3)) @ frame.pose[:3, :3]
        arrows = rerun.Arrows3D(origins=centers, vectors=velocities, colors=colors)
        self._stream.log(f"{_SENSOR}/tracks/velocities", arrows)
        for name, color in (("remembered", palette.REMEMBERED), ("generated", palette.GENERATED)):
            points = np.concatenate([np.zeros((0, 3), "f4"), *(getattr(t, name) for t in tracks)])
            self._log_points(f"tracks/{name}", frame.to_level_frame(points), color, -0.7)

    def _log_points(self, name: str, points: Floats, colors: ArrayLike, radius: float) -> None:
        """A negative `radius` is in screen units."""
        entity = rerun.Points3D(points, colors=_convert_colors(colors), radii=radius)
        self._stream.log(f"{_SENSOR}/{name}", entity)


@contextmanager
def open_rerun_writer(path: Path, overwrite: bool) -> Iterator[ResultWriter]:
    """Yield a writer of the .rrd file `path`, which appears on exit."""
    eye = blueprint.EyeControls3D(position=_EYE, look_target=(0, 0, 0), eye_up=(0, 0, 1))
    background: Any = palette.BACKGROUND
    view = blueprint.Spatial3DView(
        origin=_SENSOR, contents="/world/**", background=background, eye_controls=eye
    )
    with open_atomic_output(path, overwrite) as temporary_path:
        stream = rerun.RecordingStream("usip")
        stream.save(temporary_path, default_blueprint=blueprint.Blueprint(view))
        try:
            timeline = _Timeline(stream)
            yield timeline.log_result
            timeline.log_path()
            stream.flush()
        finally:
            stream.disconnect()


def _convert_colors(colors: ArrayLike) -> np.ndarray:
    return (255 * np.reshape(colors, (-1, 3))).astype(np.uint8)
