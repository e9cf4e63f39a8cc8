"""A bag's odometry, and the extrinsics of its LiDAR."""

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.geometry import make_poses
from usip_core.io.recordings.bags import BagRecording
from usip_core.io.recordings.pose_tables import Trajectory
from usip_core.io.recordings.scans import get_message_stamp
from usip_core.io.recordings.transforms import flatten_pose

_ODOMETRY_TYPE = "nav_msgs/msg/Odometry"


def has_odometry(bag: BagRecording) -> bool:
    """Return whether any topic has nav_msgs/Odometry messages."""
    return bool(bag.reader.find_channels(_ODOMETRY_TYPE))


def read_odometry(bag: BagRecording, topic: str) -> tuple[Trajectory, str]:
    """Return the odom_from_body poses on `topic` ("" for the only one) and the body's frame."""
    times, rows, body_frame = [], [], ""
    topic = bag.reader.select_channel(_ODOMETRY_TYPE, topic).topic
    for message, log_time in bag.reader.read_messages(_ODOMETRY_TYPE, topic):
        times.append(get_message_stamp(message, log_time) / NANOSECONDS_PER_SECOND)
        rows.append(flatten_pose(message.pose.pose.position, message.pose.pose.orientation))
        body_frame = message.child_frame_id
    values = np.reshape(rows, (-1, 7))
    is_valid = np.isfinite(values).all(axis=1) & values[:, 3:].any(axis=1)
    if not is_valid.any():
        raise InputError(f"{bag.path} holds no valid pose on {topic}")
    poses = make_poses(values[is_valid, :3], values[is_valid, 3:])
    return Trajectory(poses, np.array(times)[is_valid]), body_frame


def read_sensor_extrinsics(bag: BagRecording, body_frame: str) -> Floats:
    """Return the (4, 4) body_from_sensor transform, from /tf_static."""
    sensor_frame = next(iter(bag)).frame_id
    try:
        return bag.reader.static_transforms.lookup_pose(body_frame, sensor_frame)
    except InputError as error:
        raise InputError(
            f"{error}; give the LiDAR's pose in the odometry's frame '{body_frame}' with --mount"
        ) from error
