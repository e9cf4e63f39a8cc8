"""Detects translational degeneracy, as in a featureless corridor.

Keypoints there move with the sensor, so two scans match perfectly at a wrong pose.
"""

import math

import torch
from torch import Tensor

from usip_core.keypoints.config import THRESHOLDS
from usip_core.keypoints.views import View

_CELL_SIZE = 0.5  # m
_GRID_SIZE = 120  # cells
_BLUR_SIGMA = 0.8  # m
_WINDOW_SIGMA = 13.0  # m; attenuates a wall's sparse far returns, which resemble poles
_REGULARIZER = 0.003  # about one pole's gradient energy, so that an empty scene scores 0


@torch.no_grad()
def compute_corridor_score(view: View) -> Tensor:
    """Return the structure-tensor coherence, 0 to 1, of the walls' blurred bird's-eye view."""
    positions, heights = view.points[:, :2] / _CELL_SIZE + _GRID_SIZE / 2, view.heights
    is_wall = (heights > THRESHOLDS.min_wall_height) & (heights < THRESHOLDS.max_wall_height)
    is_wall &= ((positions > 0) & (positions < _GRID_SIZE)).all(dim=1)
    u, v = positions.where(is_wall[:, None], 0).long().unbind(dim=1)
    grid = positions.new_zeros(_GRID_SIZE**2).scatter_(0, u * _GRID_SIZE + v, 1.0)
    grid = grid.view(_GRID_SIZE, _GRID_SIZE)

    centers = (torch.arange(_GRID_SIZE, device=grid.device) - (_GRID_SIZE - 1) / 2) * _CELL_SIZE
    offsets = (centers[:, None] - centers) / _BLUR_SIGMA
    blur = (-offsets * offsets / 2).exp() * (_CELL_SIZE / _BLUR_SIGMA / math.sqrt(2 * math.pi))
    window = (-((centers / _WINDOW_SIGMA) ** 2) / 2).exp()[:, None]
    blur, derivative = window * blur, window * blur * offsets
    dx, dy = derivative @ grid @ blur.T, blur @ grid @ derivative.T
    xx, yy, xy = (dx * dx).sum(), (dy * dy).sum(), (dx * dy).sum()
    return torch.hypot(xx - yy, 2 * xy) / (xx + yy + _REGULARIZER)
