"""Resampling of real scans from other viewpoints and with other beam patterns."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.geometry import make_yaw_pose
from usip_core.simulation.config import THRESHOLDS

PosedScan = tuple[Tensor, Floats]  # (N, 3) points and (4, 4) scene_from_sensor

_BEAM_SPACINGS = (0.42, 0.53, 0.7, 1.33, 2.0)  # degrees, for sensors of 64 down to 16 beams
_BEAM_PROBABILITIES = (0.45, 0.2, 0.15, 0.13, 0.07)


def render_view_pair(scan: Tensor, max_shift: float, rng: Generator) -> tuple[PosedScan, PosedScan]:
    """Return two views of an (N, 3) scan from opposite offsets of up to `max_shift` m.

    Views that shared rings and occlusion shadows would teach a detector to detect those.
    """
    heading = rng.choice([0, np.pi]) + rng.normal(0, 0.3)
    offset = rng.uniform(0.3, 1) * max_shift * np.array([np.cos(heading), np.sin(heading), 0])
    spacing = rng.choice(_BEAM_SPACINGS, p=_BEAM_PROBABILITIES)
    first, second = (side * offset + rng.normal(0, 0.15, 3) for side in (1, -1))
    return _resample_scan(scan, first, spacing, rng), _resample_scan(scan, second, spacing, rng)


def render_view(scan: Tensor, position: Floats, rng: Generator) -> PosedScan:
    """Return the view of an (N, 3) scan from (3,) `position`, with a random beam spacing."""
    return _resample_scan(scan, position, rng.choice(_BEAM_SPACINGS, p=_BEAM_PROBABILITIES), rng)


def render_distant_view(scan: Floats, position: Floats, rng: Generator) -> Floats:
    """Return the (M, 3) points, in `scan`'s frame, that a 64-beam sensor at `position` would see.

    Only the sector opposite `position` is kept: elsewhere objects would show the wrong side.
    """
    forward = scan[:, :2] @ -position[:2] / np.hypot(*position[:2])
    scan = scan[forward > THRESHOLDS.min_forward_cosine * np.hypot(scan[:, 0], scan[:, 1])]
    # The real beams are denser than the distant sensor's, so a thin beam still meets one of them.
    spacing = rng.uniform(0.33, 0.45)
    view, _ = _resample_scan(torch.from_numpy(scan), position, spacing, rng, 2048, 0.55 * spacing)
    return view.numpy()[rng.random(len(view)) > 0.5 * rng.random() ** 2] + as_float32(position)


def _resample_scan(
    scan: Tensor,
    position: Floats,
    spacing: float,
    rng: Generator,
    column_count: int = 1024,
    beam_width: float = 0.45,
) -> PosedScan:
    """Keep the nearest point in each range image pixel. `spacing`, `beam_width` are in degrees."""
    x, y, z = (scan[:, axis] - float(position[axis]) for axis in range(3))
    ranges = (x * x + y * y).sqrt()
    beam = (z.atan2(ranges).rad2deg() + 90 + rng.uniform(0, spacing)) / float(spacing)
    row, column = beam.floor(), ((y.atan2(x) + np.pi) * (column_count / 6.2832)).floor()
    pixels = (row * column_count + column).long().where(beam - row <= beam_width / spacing, -1)
    visible = ops.find_nearest_per_pixel(pixels, ranges, int(180 / spacing + 2) * column_count)
    points = torch.column_stack([x.take(visible), y.take(visible), z.take(visible)])
    return points, make_yaw_pose(0, position)
