"""The thresholds of the GPU self-test."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelfTestThresholds:
    landmark_count: int = 16  # the best of each device's result
    max_landmark_distance: float = 0.4  # m
    min_agreement: float = 0.75  # fraction of those landmarks


THRESHOLDS = SelfTestThresholds()
