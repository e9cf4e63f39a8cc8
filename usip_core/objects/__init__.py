"""Object detection in a single scan, and completion of the vehicles."""
