"""LiDAR simulator: procedural scenes, ray-cast with exact poses and labels. Lengths are in m."""
