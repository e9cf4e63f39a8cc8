"""Readers and writers of single point clouds."""
