"""LiDAR odometry: the sensor motion between scans. It imports no torch."""
