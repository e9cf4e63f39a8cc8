"""The static transforms between a robot's frames."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.geometry import make_poses

# Takes (target, source) frames and returns the 4x4 target_from_source, or raises InputError.
type PoseLookup = Callable[[str, str], Floats]


class StaticTransforms:
    """A tree of TransformStamped `links`, from rclpy or rosbags. A frame's last link counts."""

    def __init__(self, links: Iterable[Any]) -> None:
        self.links = {link.child_frame_id.strip("/"): link for link in links}
        parents = (link.header.frame_id.strip("/") for link in self.links.values())
        self.frames = {*self.links, *parents}

    def lookup_pose(self, target: str, source: str) -> Floats:
        """Return the (4, 4) target_from_source in meters; raise InputError if no path exists."""
        (target_root, target_pose), (source_root, source_pose) = map(
            self._find_root, (target, source)
        )
        if target_root != source_root:
            raise InputError(f"/tf_static does not connect '{source}' to '{target}'")
        return np.linalg.inv(target_pose) @ source_pose

    def _find_root(self, frame: str) -> tuple[str, Floats]:
        root_from_frame, frame = np.eye(4), frame.strip("/")
        # The iteration count is bounded, since an invalid tree may contain a cycle.
        for _ in self.links:
            if not (link := self.links.get(frame)):
                break
            values = flatten_pose(link.transform.translation, link.transform.rotation)
            if not np.isfinite(values).all() or not any(values[3:]):
                raise InputError(f"the static transform of '{frame}' is invalid: {values}")
            root_from_frame = make_poses(values[:3], values[3:]) @ root_from_frame
            frame = link.header.frame_id.strip("/")
        return frame, root_from_frame


def flatten_pose(position: Any, rotation: Any) -> list[float]:
    """Return x y z qx qy qz qw of a message's position and quaternion."""
    return [position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w]
