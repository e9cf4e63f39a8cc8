"""The colors of markers and figures, as RGB from 0 to 1."""

import colorsys
import zlib

import numpy as np

from usip_core.arrays import Floats

BACKGROUND = (0.078, 0.086, 0.102)
BOX = (1.0, 1.0, 1.0)
MEASURED = (0.2, 0.7, 1.0)
GENERATED = (1.0, 0.3, 0.8)
LABELS = {
    "car": MEASURED,
    "truck": (0.6, 0.5, 1.0),
    "bus": (0.3, 1.0, 0.9),
    "pedestrian": (1.0, 0.55, 0.1),
    "cyclist": (1.0, 0.95, 0.7),
}
LOOP = (1.0, 0.55, 0.1)
REMEMBERED = (0.85, 0.85, 0.6)  # `Track.remembered`
MATCH = (0.1, 1.0, 0.3)

_SIGMAS = (0.15, 0.35, 0.65)  # m
_GREEN_YELLOW_RED = np.array([(0.1, 1.0, 0.3), (1.0, 0.9, 0.1), (1.0, 0.2, 0.1)])


def get_sigma_colors(sigma: Floats) -> Floats:
    """Return (K, 3) colors on a fixed scale in meters, so that all scans are comparable."""
    return np.column_stack([np.interp(sigma, _SIGMAS, channel) for channel in _GREEN_YELLOW_RED.T])


def get_track_color(track_id: int) -> tuple[float, float, float]:
    """Return a color. Golden-ratio steps separate consecutive ids; pink is for generated points."""
    return colorsys.hsv_to_rgb(0.72 * (track_id * 0.618034 % 1), 0.75, 1.0)


def get_label_color(label: str) -> tuple[float, float, float]:
    """Return the color of a class. That of a user's class follows from its name."""
    return LABELS.get(label) or get_track_color(zlib.crc32(label.encode()))
