"""Decision thresholds of the file and recording readers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReaderThresholds:
    """Bounds that accept or reject point times, default layouts, file names and poses."""

    min_sweep_duration: float = 0.002  # s; only one time unit puts a sweep between these bounds
    max_sweep_duration: float = 1.0  # s
    max_sweep_ratio: float = 1.5  # scan periods; bounds a sweep, and its offset from the stamp
    max_sweep_without_period: float = 0.5  # s; that bound while the scan period is unknown
    min_sweep_fraction: float = 0.02  # of a period, that point times from 0 to 1 must span
    merge_window_end: float = 0.6  # scan periods; a cloud stamped later joins the next scan
    max_silent_periods: float = 3.5  # scan periods after which a LiDAR counts as stopped
    max_clock_offset: float = 5.0  # s; stamps that differ by more are on different clocks
    min_field_magnitude: float = 1e-20  # nonzero values outside these bounds are of another type
    max_field_magnitude: float = 1e9
    max_invalid_row_fraction: float = 0.05  # of the sampled rows
    max_chi_square: float = 60.0  # of azimuth against row phase; p < 1e-5 at 18 degrees of freedom
    max_chi_square_per_row: float = 0.1  # added per sampled row, as real scans are not i.i.d.
    normal_fraction_tolerance: float = 0.2  # around 0.5: every second row is a unit normal
    min_unix_time: int = 10**8  # s, in 1973; a smaller number is a count or a relative time
    min_scan_period: int = 2_000_000  # ns; numbers in file names outside these bounds are counters
    max_scan_period: int = 86_400 * 10**9  # ns
    min_scan_point_count: int = 17  # an array with fewer rows is a matrix or a list of settings
    max_auxiliary_file_count: int = 16  # a directory with more cloud files is a recording
    max_rotation_error: float = 0.02  # of a quaternion's norm or an element of R @ R.T
    max_pose_value: float = 1e15  # a row with a larger value marks lost tracking, as NaN does
    min_synchronized_period: float = 0.05  # s; faster OXTS records are the raw ones at 100 Hz
    max_interpolation_interval: float = 1.0  # s between two poses
    max_extrapolation_time: float = 0.02  # s from the nearest pose
    max_pose_count_ratio: float = 1.5  # timed poses per scan index; more implies another rate


THRESHOLDS = ReaderThresholds()
