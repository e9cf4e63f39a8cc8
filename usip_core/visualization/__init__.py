"""Figures of results, rendered without a display, and the interactive window."""
