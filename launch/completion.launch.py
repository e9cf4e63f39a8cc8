"""Objects and completed vehicles, without keypoints or tracks."""

from launch import LaunchDescription

from usip_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("completion")
