"""The public tracker: a stage graph for one stream, behind a call on arrays."""

from typing import Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import as_cloud
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.io.recordings.scans import Scan
from usip_core.mapping.keyframe_selection import validate_pose
from usip_core.objects.config import CompleterOptions
from usip_core.objects.detector import ObjectDetector
from usip_core.pipeline import Pipeline
from usip_core.runtime.weights import WeightsSource
from usip_core.tracking.config import TrackerKeywords, TrackerOptions
from usip_core.tracking.model import TrackingModel
from usip_core.tracking.track import Track


class Tracker(TrackingModel):
    """Tracks the objects in one sensor's scans, and completes vehicles from all their views.

    options: any field of TrackerOptions, such as `max_age=3.0`.
    """

    def __init__(
        self,
        *,
        weights: WeightsSource = ModelOptions.weights,
        device: str = ModelOptions.device,
        **options: Unpack[TrackerKeywords],
    ) -> None:
        checked = TrackerOptions().replace_fields(options)
        keywords = checked.select_fields(CompleterOptions).to_dict()
        super().__init__(ObjectDetector(weights=weights, device=device, **keywords), checked)
        self._pipeline = Pipeline(TrackingModel(self.detector, checked))

    def add_imu(
        self, stamp: int, angular_velocity: ArrayLike, linear_acceleration: ArrayLike
    ) -> None:
        """Add an IMU sample, as `Pipeline.add_imu` does."""
        self._pipeline.add_imu(stamp, angular_velocity, linear_acceleration)

    def set_imu_position(self, position: ArrayLike) -> None:
        """Set the IMU's (3,) position in the scans' frame, in meters."""
        self._pipeline.set_imu_position(position)

    def __call__(
        self,
        points: ArrayLike,
        stamp: int,
        pose: ArrayLike | None = None,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
    ) -> list[Track]:
        """Return the tracks at `stamp` (ns), in the frame and unit of the (N, 3) `points`.

        pose: the 4x4 odom_from_sensor in meters. Without it, the tracker runs LiDAR odometry.
        """
        if not isinstance(stamp, int | np.integer):
            raise InputError(f"stamp must be an integer number of nanoseconds, got {stamp!r}")
        guess = None if pose is None else validate_pose(np.asarray(pose), "pose")
        # The odometry keeps the last scan, and a caller may fill the same array again.
        scan = Scan(as_cloud(points).copy(), int(stamp), "")
        return cast("list[Track]", next(self._pipeline(scan, up, origin, guess)))
