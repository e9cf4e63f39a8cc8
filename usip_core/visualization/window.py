"""An interactive Open3D window that steps through scenes."""

import functools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from usip_core.arrays import Floats
from usip_core.visualization import palette
from usip_core.visualization.scenes import Scene, compute_scan_colors

_KEY_SPACE = 32
_KEY_RIGHT = 262
_KEY_LEFT = 263
_HISTORY_LENGTH = 50  # scenes cached for stepping back, since bags cannot be read in reverse
_PLAYBACK_PERIOD = 0.1  # s
_POLL_INTERVAL = 0.01  # s
_KEYPOINT_RADIUS = 0.007  # fraction of the camera's distance


class Window:
    def __init__(self, visualizer: Any) -> None:
        self._visualizer = visualizer
        self._step, self._is_playing = 1, False
        for key, step in ((_KEY_RIGHT, 1), (_KEY_LEFT, -1)):
            visualizer.register_key_callback(key, functools.partial(self._on_arrow_key, step))
        visualizer.register_key_callback(_KEY_SPACE, self._on_space_key)
        style = visualizer.get_render_option()
        style.background_color, style.point_size, style.light_on = palette.BACKGROUND, 2.0, False

    @classmethod
    def try_open(cls) -> "Window | None":
        """Return a new window, or None if the display cannot create an OpenGL window."""
        import open3d

        visualizer = open3d.visualization.VisualizerWithKeyCallback()
        return cls(visualizer) if visualizer.create_window("usip", 1280, 800) else None

    def show_scenes(self, scenes: Iterator[tuple[str, Scene]]) -> None:
        """Show the named scenes until the user closes the window."""
        print("right and left arrows: step; space: play or pause; q: quit", flush=True)
        history: deque[tuple[str, Scene]] = deque(maxlen=_HISTORY_LENGTH)
        steps_back, next_frame_time = 0, 0.0
        while self._visualizer.poll_events():
            step = self._step or int(self._is_playing and time.monotonic() > next_frame_time)
            self._step, is_first = 0, not history
            if step > 0 and not steps_back and (next_scene := next(scenes, None)):
                history.append(next_scene)
            elif step and 0 <= steps_back - step < len(history):
                steps_back -= step
            else:
                self._is_playing &= not step
                time.sleep(_POLL_INTERVAL)
                continue
            next_frame_time = time.monotonic() + _PLAYBACK_PERIOD
            name, scene = history[-1 - steps_back]
            self._draw_scene(scene, is_first)
            print(f"{name}: {len(scene.keypoints)} keypoints, {len(scene.labels)} objects")
        self._visualizer.destroy_window()

    def _on_arrow_key(self, step: int, _: object) -> bool:
        self._step, self._is_playing = step, False
        return False

    def _on_space_key(self, _: object) -> bool:
        self._is_playing = not self._is_playing
        return False

    def _draw_scene(self, scene: Scene, is_first: bool) -> None:
        eye, target = scene.get_camera()
        self._visualizer.clear_geometries()
        for geometry in _build_geometries(scene, _KEYPOINT_RADIUS * float(np.linalg.norm(eye))):
            if not geometry.is_empty():
                self._visualizer.add_geometry(geometry, reset_bounding_box=is_first)
        if is_first and len(scene.scan):
            view = self._visualizer.get_view_control()
            view.set_lookat(target)
            view.set_front(eye - target)
            view.set_up((0, 0, 1))
            view.set_zoom(np.linalg.norm(eye) / np.ptp(scene.scan, axis=0).max().clip(1) / 2)


def _build_geometries(scene: Scene, keypoint_radius: float) -> list[Any]:
    from open3d import geometry, utility

    def to_vectors(rows: Floats) -> Any:
        return utility.Vector3dVector(np.ascontiguousarray(rows.reshape(-1, 3), float))

    # Of two coincident points, the first is visible.
    cloud = geometry.PointCloud(to_vectors(np.r_[scene.points[:, :3], scene.scan]))
    cloud.colors = to_vectors(np.r_[scene.compute_point_colors(), compute_scan_colors(scene.scan)])
    lines, line_colors = scene.make_box_lines()
    line_indices = np.arange(2 * len(lines), dtype=np.int32).reshape(-1, 2)
    boxes = geometry.LineSet(to_vectors(lines), utility.Vector2iVector(line_indices))
    boxes.colors = to_vectors(line_colors)
    sphere = geometry.TriangleMesh.create_sphere(keypoint_radius, resolution=4)
    vertices, triangles = np.asarray(sphere.vertices), np.asarray(sphere.triangles)
    starts = len(vertices) * np.arange(len(scene.keypoints), dtype=np.int32)
    spheres = geometry.TriangleMesh(
        to_vectors(scene.keypoints[:, None, :3] + vertices),
        utility.Vector3iVector((starts[:, None, None] + triangles).reshape(-1, 3)),
    )
    keypoint_colors = palette.get_sigma_colors(scene.keypoints[:, 3])
    spheres.vertex_colors = to_vectors(keypoint_colors.repeat(len(vertices), axis=0))
    return [cloud, boxes, spheres]
