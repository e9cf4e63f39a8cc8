"""Translations that map a repetitive scene, such as rows of trees, onto itself."""

import numpy as np
from scipy import fft, ndimage

from usip_core.arrays import Floats
from usip_core.registration.config import VERIFICATION

_PIXEL_SIZE = 0.6  # cells
_MIN_SHIFT = 1.5  # cells
_MAX_SHIFT = 30.0  # cells
_GRID_SIZE = 192
_MAX_SHIFT_COUNT = 3


def find_periodic_shifts(source: Floats, target: Floats, cell: float) -> Floats:
    """Return (S, 3) horizontal shifts in m at the side peaks of two top views' cross-correlation.

    Both inputs are (N, 3) points on vertical surfaces, in one level frame. Descriptors vary with
    range, so correspondences alone favor the repetition at the same range.
    """
    views = np.zeros((2, _GRID_SIZE, _GRID_SIZE), np.float32)
    for view, points in zip(views, (source, target), strict=True):
        view[*np.floor(points[:, :2].T / (_PIXEL_SIZE * cell)).astype(int) % _GRID_SIZE] = 1
    spectra, radius = fft.rfft2(views), int(_MAX_SHIFT / _PIXEL_SIZE)
    overlaps = np.roll(fft.irfft2(spectra[0].conj() * spectra[1]), (radius, radius), (0, 1))
    overlaps = overlaps[: 2 * radius + 1, : 2 * radius + 1]
    is_high = overlaps > VERIFICATION.min_periodic_overlap * overlaps[radius, radius] + 0.5
    peaks = np.argwhere(is_high & (overlaps == ndimage.maximum_filter(overlaps, 5)))
    shifts = (peaks[np.argsort(-overlaps[*peaks.T])] - radius) * _PIXEL_SIZE
    shifts = shifts[np.hypot(*shifts.T) > _MIN_SHIFT][:_MAX_SHIFT_COUNT]
    return np.pad(shifts * cell, ((0, 0), (0, 1)))
