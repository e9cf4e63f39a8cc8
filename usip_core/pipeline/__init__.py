"""Runs the stages of a stream of scans."""

from usip_core.pipeline.graph import Pipeline

__all__ = ["Pipeline"]
