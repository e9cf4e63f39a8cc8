"""Readers for published datasets, and their splits."""
