"""The detector's result type."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.preprocessing.sensor_frame import SensorFrame


@dataclass(frozen=True)
class Keypoints:
    """Keypoints by increasing sigma. `Detector` returns them in the input frame and unit."""

    xyz: Floats  # (K, 3)
    sigma: Floats  # (K,) position uncertainty, as a length
    descriptors: Floats | None = None  # (K, D) unit vectors, if requested
    corridor: float = 0.0  # with descriptors: near 1 if translation along the walls is degenerate
    cell: float = 0.0  # the local model's scale; 0 for the street model

    def __len__(self) -> int:
        return len(self.xyz)

    @property
    def is_local(self) -> bool:
        """Whether the local model detected them."""
        return self.cell > 0

    @property
    def length_unit(self) -> float:
        """The unit of their model's lengths: `cell`, or 1 m for the street model."""
        return self.cell if self.is_local else 1.0

    def to_arrays(self) -> dict[str, Floats]:
        """Return the per-keypoint arrays by field name."""
        optional = {} if self.descriptors is None else {"descriptors": self.descriptors}
        return {"xyz": self.xyz, "sigma": self.sigma, **optional}

    def select_rows(self, rows: slice | Indices) -> Self:
        """Return the keypoints at a slice, indices or a mask."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in self.to_arrays().items()}
        return replace(self, **arrays)

    def to_input_frame(self, frame: SensorFrame) -> Self:
        """Return keypoints of the level frame in the input frame and unit."""
        sigma, cell = self.sigma / np.float32(frame.magnification), self.cell / frame.magnification
        return replace(self, xyz=frame.to_input_frame(self.xyz), sigma=sigma, cell=cell)


def merge_tile_keypoints(
    parts: Sequence[Keypoints], frame: SensorFrame, radius: float, count: int
) -> Keypoints:
    """Return the best `count` keypoints, `radius` meters apart. All are in the input frame."""
    arrays = [part.to_arrays() for part in parts]
    merged = {name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]}
    level_xyz = frame.to_level_frame(merged["xyz"])
    indices = ops.suppress_non_maxima(level_xyz, merged["sigma"], radius, count)
    return Keypoints(**merged, corridor=0.0, cell=parts[0].cell).select_rows(indices)
