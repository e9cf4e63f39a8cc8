"""Sequences of scans and poses: bags, directories and pose files."""
