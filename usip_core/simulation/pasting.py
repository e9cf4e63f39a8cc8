"""Pasting of actors into a scan along the scan's own rays, with mutual occlusion."""

import cmath
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from usip_core.arrays import Floats, Indices, as_float32
from usip_core.geometry import make_yaw_pose, rotate_z
from usip_core.simulation.actors import Actor, MeshActor
from usip_core.simulation.config import THRESHOLDS

GRID_RADIUS = 80.0  # m, half the side of the occupancy grid
_CELL_SIZE = 0.2  # m
_GRID_SIZE = round(2 * GRID_RADIUS / _CELL_SIZE)
_GROUND_STRIDE = 5  # occupancy cells along one side of a ground cell
_PIXEL_SIZE = 0.008  # rad; a pixel of this size with no return counts as a dropped ray
_MAX_SLOPE = 0.08
_FINEST_RESOLUTION = (0.0036, 0.0075)  # rad between columns and between beams


class PastedActor(NamedTuple):
    actor: Actor
    box: Floats  # (7,)
    slopes: Floats  # (2,) ground gradient along the actor's x and y


def compute_cell_indices(points: Floats) -> Indices:
    """Return the (N,) flat occupancy grid indices of (N, 2 or more) points."""
    u, v = ((points[:, :2].T + GRID_RADIUS) / _CELL_SIZE).clip(0, _GRID_SIZE - 1).astype(np.int32)
    return u * _GRID_SIZE + v


class BackgroundScan:
    """The rays of a level (N, 3) scan, sorted by azimuth. `heights` are (N,) m above ground.

    Without `has_rings` the gaps between returns are no dropped rays, and stay empty.
    """

    def __init__(self, points: Floats, heights: Floats, has_rings: bool = True) -> None:
        rays = np.r_[points, _find_dropped_rays(points)] if has_rings else points
        azimuths, ranges = np.arctan2(rays[:, 1], rays[:, 0]), np.linalg.norm(rays, axis=1)
        order = np.argsort(azimuths)
        self.azimuths, self.directions = azimuths[order], (rays / ranges[:, None])[order]
        self.ranges = np.where(order < len(points), ranges[order], np.float32(np.inf))
        low, high = THRESHOLDS.min_obstacle_height, THRESHOLDS.max_obstacle_height
        self.obstacle_cells = compute_cell_indices(points[(heights > low) & (heights < high)])
        ground = np.full((_GRID_SIZE // _GROUND_STRIDE,) * 2, np.nan, np.float32)
        ground[_compute_ground_cells(points)] = points[:, 2] - heights
        nearest = ndimage.distance_transform_edt(np.isnan(ground), None, False, True)
        self._ground = ndimage.uniform_filter(ground[*nearest], 3)
        self.resolution = estimate_resolution(points)
        self.max_range = float(np.quantile(np.hypot(points[:, 0], points[:, 1]), 0.995))

    def get_ground_height(self, positions: Floats) -> Floats:
        """Return the (N,) z of the ground at (N, 2) `positions`, in the sensor frame."""
        return self._ground[_compute_ground_cells(positions)]


def estimate_resolution(points: Floats) -> Floats:
    """Return the (2,) rad between columns and between beams near the horizon of a level scan."""
    elevations = np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1]))
    (low, high), sector_count = (-0.16, 0.0), 320
    samples = np.arctan2(points[:, 1], points[:, 0]), elevations
    counts, _, _ = np.histogram2d(*samples, (sector_count, 32), [(-np.pi, np.pi), (low, high)])
    # The fullest sectors have a return on every ray.
    counts = counts[np.argsort(counts.sum(axis=1))[-sector_count // 8 :]]
    beam_count = max(np.median((counts > 0).sum(axis=1)), 1)
    column_count = max(np.median(counts.sum(axis=1)), 1) / beam_count * sector_count
    return np.maximum([2 * np.pi / column_count, (high - low) / beam_count], _FINEST_RESOLUTION)


def _compute_ground_cells(points: Floats) -> tuple[Indices, Indices]:
    u, v = np.divmod(compute_cell_indices(points), _GRID_SIZE)
    return u // _GROUND_STRIDE, v // _GROUND_STRIDE


def _compute_pixel_indices(rays: Floats) -> Indices:
    rows = np.arctan2(rays[:, 2], np.hypot(rays[:, 0], rays[:, 1])) / _PIXEL_SIZE + 200
    columns = np.arctan2(rays[:, 1], rays[:, 0]) / _PIXEL_SIZE + 400
    return rows.astype(int) * 800 + columns.astype(int)


def _find_dropped_rays(points: Floats) -> Floats:
    """A spinning sensor has the same beams at every azimuth, so rotated copies fill its holes."""
    is_filled, dropped_rays = np.zeros(400 * 800, bool), []
    is_filled[_compute_pixel_indices(points)] = True
    # Steeper rays all hit the ground.
    shallow_rays = points[points[:, 2] > -0.15 * np.hypot(points[:, 0], points[:, 1])]
    for yaw in as_float32(np.array([1.6, 3.1, 4.5])):
        rotated = rotate_z(shallow_rays, yaw)
        pixels = _compute_pixel_indices(rotated)
        dropped_rays.append(rotated[~is_filled[pixels]])
        is_filled[pixels] = True
    return np.concatenate(dropped_rays)


@dataclass
class CompositeScan:
    """A background scan with the actors that have been pasted into it."""

    background: BackgroundScan
    rng: Generator
    noise: float = 0.02  # m, standard deviation of the actors' ranges

    def __post_init__(self) -> None:
        self.pasted_actors: list[PastedActor] = []
        self._ranges = self.background.ranges.copy()
        self._is_occupied = np.zeros(_GRID_SIZE**2, bool)
        self._is_occupied[self.background.obstacle_cells] = True

    def compute_points(self) -> Floats:
        """Return the (N, 3) returns in the sensor frame."""
        rays = np.flatnonzero(self._ranges < np.inf)
        return self.background.directions.take(rays, axis=0) * self._ranges[rays, None]

    def reserve_footprint(self, box: Floats) -> None:
        """Block the footprint of a (7,) box, most of which is occluded in the scan."""
        self._is_occupied[_rasterize_footprint(box)] = True

    def paste_actor(
        self, actor: Actor, position: Floats, yaw: float, scale: Floats
    ) -> PastedActor | None:
        """Paste at (2,) `position`; return None if blocked or hidden. (3,) `scale` may mirror."""
        size, rotation = actor.size * np.abs(scale), make_yaw_pose(yaw)[:3, :3]
        box, distance = np.array([*position, 0, *size, yaw]), np.hypot(*position)
        footprint, radius = _rasterize_footprint(box), np.hypot(*(actor.extent * scale)[:2]) / 2
        is_in_range = radius + THRESHOLDS.min_sensor_clearance < distance < GRID_RADIUS - radius
        if not is_in_range or self._is_occupied[footprint].any():
            return None
        axes, shear = rotation.T[:2, :2], np.eye(3)
        ground = self.background.get_ground_height(position + 1.5 * np.concatenate([axes, -axes]))
        slopes = ((ground[:2] - ground[2:]) / 3).clip(-_MAX_SLOPE, _MAX_SLOPE) * (size[0] > 2.5)
        base = np.array([*position, ground.mean() + self.rng.normal(0, 0.02)])
        shear[2, :2] = slopes
        to_actor = np.linalg.inv(rotation @ shear * scale)

        rays = self._select_candidate_rays(base, radius, actor.extent[2] * scale[2])
        if len(rays) < THRESHOLDS.min_hit_count:
            return None
        directions = self.background.directions.take(rays, axis=0) @ as_float32(to_actor.T)
        ranges = actor.cast_rays(as_float32(-to_actor @ base), directions, self.rng)
        ranges += self.rng.normal(0, self.noise, len(rays))
        is_hit = np.where(np.isnan(ranges), distance, ranges) < self._ranges[rays]
        rays, ranges = rays[is_hit], ranges[is_hit]
        if isinstance(actor, MeshActor):
            heights = ranges * self.background.directions[rays, 2] - base[2]
            ranges[self._sample_dropout(actor, ranges, heights)] = np.nan
        if np.isfinite(ranges).sum() < THRESHOLDS.min_hit_count:
            return None
        self._ranges[rays], self._is_occupied[footprint] = ranges, True
        box[2] = base[2] + size[2] / 2
        self.pasted_actors.append(PastedActor(actor, box, slopes))
        return self.pasted_actors[-1]

    def _select_candidate_rays(self, base: Floats, radius: float, height: float) -> Indices:
        """Return the indices of the rays that may hit a bounding cylinder on (3,) `base`."""
        distance, azimuths = np.hypot(*base[:2]), self.background.azimuths
        window = np.arctan2(base[1], base[0]) + np.arcsin(radius / distance) * np.array([-1, 1])
        first, last = np.searchsorted(azimuths, as_float32((window + np.pi) % (2 * np.pi) - np.pi))
        rays = np.arange(first, last + len(azimuths) * (last < first)) % len(azimuths)
        z_limits = base[2] + np.array([[-0.2], [height + 0.3]])
        limits = z_limits / np.hypot(z_limits, distance + np.array([-radius, radius]))
        sines, is_long = self.background.directions[rays, 2], self._ranges[rays] > distance - radius
        return rays[(sines > limits.min()) & (sines < limits.max()) & is_long]

    def _sample_dropout(self, actor: MeshActor, ranges: Floats, heights: Floats) -> np.ndarray:
        """Dark paint and cloth drop out with range; lamps and plates, which sit low, do so less."""
        rng = self.rng
        darkness = (0.8 if actor.model else 0.4) * rng.random() ** 3
        rates = darkness + (1 - darkness) * (ranges / rng.uniform(40, 160)).clip(max=0.95) ** 3
        return rng.random(len(ranges)) < rates * np.where(heights < 0.8, rng.uniform(0.4, 1), 1)


def _rasterize_footprint(box: Floats) -> Indices:
    x, y, _, length, width, _, yaw = box.tolist()
    xs, ys = (
        (side - 0.1) * _get_unit_samples(int((side - 0.1) / 0.14) + 2) for side in (length, width)
    )
    samples = (xs[:, None] + 1j * ys).ravel() * cmath.rect(1, yaw) + complex(x, y)
    return compute_cell_indices(samples.view(float).reshape(-1, 2))


@functools.cache
def _get_unit_samples(count: int) -> Floats:
    return np.linspace(-0.5, 0.5, count)
