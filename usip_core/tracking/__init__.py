"""Multi-object tracking: ids, velocities and accumulated surfaces, given the sensor pose."""
