"""The motion of the sensor or the robot's base, as nav_msgs/Odometry."""

from typing import Any

import numpy as np

from usip_core.messages.sink import MessageSink

LIDAR_ODOM_FRAME = "usip_odom"
_UNKNOWN_VARIANCE = 1e6


class OdometryPublisher:
    def __init__(
        self, sink: MessageSink, topic: str = "usip/odometry", odom_frame: str = LIDAR_ODOM_FRAME
    ) -> None:
        self._types = sink.types
        self._publisher = sink.create_publisher("Odometry", topic)
        self._odom_frame = odom_frame

    @property
    def has_subscribers(self) -> bool:
        return bool(self._publisher.get_subscription_count())

    def publish_odometry(self, child_header: Any, estimate: Any) -> None:
        """Publish an `Odometry` or a `BaseMotion`: the pose and twist of the header's frame."""
        types = self._types
        header = types.Header(stamp=child_header.stamp, frame_id=self._odom_frame)
        message = types.Odometry(header=header, child_frame_id=child_header.frame_id)
        message.pose = types.make_pose_message(estimate.transform, estimate.covariance)
        velocities = estimate.twist.reshape(2, 3).tolist()
        angular, linear = (types.Vector3(x=x, y=y, z=z) for x, y, z in velocities)
        message.twist.twist = types.Twist(linear=linear, angular=angular)
        # ROS puts the linear velocity first.
        covariance = np.roll(estimate.twist_covariance, 3, axis=(0, 1))
        covariance += _UNKNOWN_VARIANCE * np.eye(6) * (not estimate.has_velocity)
        message.twist.covariance = covariance.astype(float).ravel()
        self._publisher.publish(message)
