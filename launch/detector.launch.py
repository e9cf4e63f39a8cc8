"""Keypoints, objects and tracks, the last two unless switched off. With a map, also the pose."""

from launch import LaunchDescription

from usip_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("detector", optional=("completion", "tracking"))
