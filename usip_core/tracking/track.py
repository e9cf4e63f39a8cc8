"""The public result type of tracking, and its construction from filter states."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from usip_core.arrays import Floats, Indices
from usip_core.geometry import compute_box_corners, transform_boxes, transform_points

if TYPE_CHECKING:
    from usip_core.preprocessing.sensor_frame import SensorFrame

# A vehicle's remembered and generated points in its body frame, and that frame's 4x4 pose.
type Surface = tuple[Floats, Floats, Floats]


@dataclass(frozen=True)
class Track:
    """In its scan's frame and unit, except that velocity and covariance are in meters."""

    id: int
    label: str
    box: Floats  # center x, y, z, length, width, height, yaw
    corners: Floats  # (8, 3)
    score: float
    velocity: Floats  # (3,) relative to the ground; exactly zero while stationary
    covariance: Floats  # 6x6 of the center and the velocity, in meters and seconds
    coasting: bool  # predicted, with no detection in this scan
    indices: Indices  # of the points measured in this scan, into the input
    _surface: Surface | None = field(default=None, repr=False)  # with scan_from_body

    @functools.cached_property
    def remembered(self) -> Floats:
        """(R, 3) points measured in earlier scans, moved along with the vehicle."""
        return self._transform_surface(0)

    @functools.cached_property
    def generated(self) -> Floats:
        """(G, 3) predicted points on the unobserved part of the surface."""
        return self._transform_surface(1)

    def _transform_surface(self, index: int) -> Floats:
        if self._surface is None:
            return np.zeros((0, 3), np.float32)
        points = self._surface[index].astype(self.box.dtype, copy=False)
        return transform_points(self._surface[2], points)


def build_tracks(
    states: np.ndarray,
    point_indices: Sequence[Indices | None],
    surfaces: Sequence[Surface | None],
    label_names: Sequence[str],
    frame: "SensorFrame",
    world_from_level: Floats,
) -> list[Track]:
    """Return rows of STATE_DTYPE as tracks in the input frame, by descending score.

    For each row, `point_indices` has None if it coasts, and `surfaces` has a pose in the world.
    """
    level_from_world = np.linalg.inv(world_from_level)
    level_boxes = transform_boxes(level_from_world, states["box"]).astype(np.float32)
    boxes = frame.transform_boxes_to_input(level_boxes)
    corners = frame.to_input_frame(compute_box_corners(level_boxes))
    input_from_world = frame.input_from_level @ level_from_world
    axes = (frame.pose @ level_from_world)[:3, :3]
    velocities = (states["motion"][:, 2:] * states["is_moving"][:, None]) @ axes[:, :2].T + 0.0
    jacobian = np.kron(np.eye(2), axes[:, :2])
    covariances = jacobian @ states["covariance"] @ jacobian.T
    # Vertical motion is not estimated: its sigmas are those of a box and of a road's slope.
    covariances += np.kron(np.diag([0.1, 0.2]) ** 2, np.outer(axes[:, 2], axes[:, 2]))
    tracks = []
    for i, (track_id, label, score) in enumerate(states[["id", "label", "score"]].tolist()):
        surface, indices = surfaces[i], point_indices[i]
        surface = surface and (surface[0], surface[1], input_from_world @ surface[2])
        estimate = boxes[i], corners[i], score, velocities[i], covariances[i], indices is None
        indices = np.zeros(0, int) if indices is None else indices
        tracks.append(Track(track_id, label_names[label], *estimate, indices, surface))
    return sorted(tracks, key=lambda track: -track.score)
