"""USIP keypoints and their descriptors."""
