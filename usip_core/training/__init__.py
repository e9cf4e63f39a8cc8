"""Offline training of the same modules that the nodes run."""
