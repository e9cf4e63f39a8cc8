"""Starts and times the nodes without `ros2 launch`."""
