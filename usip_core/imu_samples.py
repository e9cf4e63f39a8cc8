"""The IMU samples that accompany a scan."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usip_core.arrays import Floats


class ImuSamples(NamedTuple):
    """M samples of an IMU, in the axes of the scan that carries them."""

    stamps: NDArray[np.int64]  # (M,) ascending, in nanoseconds
    angular_velocity: Floats  # (M, 3) in rad/s
    acceleration: Floats  # (M, 3) in m/s², gravity included
    position: Floats  # (3,) of the IMU in the scan's frame, in m
