"""The robot's pose in a keypoint map."""

from launch import LaunchDescription

from usip_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("localizer")
