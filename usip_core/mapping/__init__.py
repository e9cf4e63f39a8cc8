"""Building and storing keypoint maps."""
