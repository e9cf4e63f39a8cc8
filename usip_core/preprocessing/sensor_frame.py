"""The similarity transform between a cloud's input frame and its level frame.

The level frame is the one the networks were trained in: meters, z up, the sensor at the origin.
"""

from dataclasses import dataclass, field

import numpy as np

from usip_core.arrays import MAX_FLOAT32_COORDINATE, Floats
from usip_core.geometry import transform_boxes
from usip_core.jit import kernel


@dataclass(frozen=True)
class SensorFrame:
    origin: Floats = field(default_factory=lambda: np.zeros(3))  # the sensor, in the input frame
    level_from_input: Floats | None = None  # 3x3 rotation; None if the input is level
    unit: float = 1.0  # m per input unit
    scale: float = 1.0  # the level frame's enlargement
    close_range_scale: float = 1.0  # the enlargement that keypoint detection needs
    is_map: bool = False  # whether the cloud has no single viewpoint and exceeds a sensor's range
    cell: float = 0.0  # m; the local model's cell size, or 0 for a street scan
    warnings: tuple[str, ...] = ()  # one log message for each estimate that overrides a default

    @property
    def magnification(self) -> float:
        """A length in the level frame, divided by the same length in the input frame."""
        return self.unit * self.scale

    @property
    def is_identity(self) -> bool:
        """Whether the input frame is the level frame."""
        return self.level_from_input is None and self.magnification == 1 and not self.origin.any()

    @property
    def input_from_level(self) -> Floats:
        """The 4x4 similarity transform, which includes the magnification."""
        matrix = np.eye(4)
        rotation = np.eye(3) if self.level_from_input is None else self.level_from_input
        matrix[:3, :3], matrix[:3, 3] = rotation.T / self.magnification, self.origin
        return matrix

    @property
    def pose(self) -> Floats:
        """The 4x4 transform from the level frame to the input frame in m; rigid if `scale` is 1."""
        return np.diag([self.unit] * 3 + [1]) @ self.input_from_level

    def to_level_frame(self, points: Floats) -> Floats:
        """Return (..., 3) input `points` in the level frame: as float32, unless `is_identity`."""
        if self.is_identity:
            return points
        dtype = np.float32 if points.dtype == np.float32 else np.float64
        rows, result = np.require(points, dtype, ["C", "A", "W"]), np.empty(points.shape, "f4")
        matrix = self.input_from_level[:3, :3] * self.magnification**2
        _transform_rows(rows.reshape(-1), self.origin.astype(float), matrix, result.reshape(-1))
        return result

    def to_input_frame(self, points: Floats) -> Floats:
        """Return (..., 3) level `points` in the input frame; float64 if float32 is too coarse."""
        if self.is_identity:
            return points
        return (points @ self.input_from_level[:3, :3].T + self.origin).astype(self._output_dtype)

    def transform_boxes_to_input(self, boxes: Floats) -> Floats:
        """Return (B, 7) `boxes` in the input frame; yaw is about its z, if within 45° of up."""
        if self.is_identity:
            return boxes
        result = transform_boxes(self.input_from_level, boxes.astype(float))
        result[:, 3:6] /= self.magnification
        if self.level_from_input is not None and abs(self.level_from_input[2, 2]) < 0.5**0.5:
            result[:, 6] = boxes[:, 6]
        return result.astype(self._output_dtype)

    @property
    def _output_dtype(self) -> type:
        return np.float64 if np.abs(self.origin).max() > MAX_FLOAT32_COORDINATE else np.float32


@kernel
def _transform_rows(rows: Floats, origin: Floats, matrix: Floats, result: Floats) -> None:
    """Compute `(rows - origin) @ matrix`. BLAS threads would spin against the network's."""
    for i in range(0, len(rows), 3):
        # Center in float64 first: float32 loses centimeters far from the origin.
        x, y, z = rows[i] - origin[0], rows[i + 1] - origin[1], rows[i + 2] - origin[2]
        for axis in range(3):
            result[i + axis] = x * matrix[0, axis] + y * matrix[1, axis] + z * matrix[2, axis]
