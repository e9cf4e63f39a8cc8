"""The localizer and Nav2, with the map's occupancy grid and the scans' obstacles."""

from launch import LaunchDescription

from usip_ros.launching import create_nav2_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_nav2_launch_description()
