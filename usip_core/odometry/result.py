"""What the odometry returns for a scan: its result, or a request."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from usip_core.arrays import Floats
from usip_core.odometry.sweep import Sweep
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan

type State = Literal["tracked", "unfixed", "recovered", "lost"]


@dataclass(frozen=True, kw_only=True)
class Odometry:
    """The sensor's pose and velocity at the scan's `stamp`, in meters, radians and seconds."""

    needs_global_registration: ClassVar[Literal[False]] = False
    transform: Floats  # 4x4 odom_from_scan, where odom is the frame of the first scan
    stamp: int  # ns
    state: State  # "unfixed": predicted along degenerate directions; "lost": predicted entirely
    twist: Floats  # (6,) angular, then linear velocity, in the scan's axes
    covariance: Floats  # 6x6 of position and rotation in odom's axes, since the first scan
    step_covariance: Floats  # 6x6 that this scan added to `covariance`
    twist_covariance: Floats  # 6x6 of `twist`
    corrected_stamp: int  # ns; `stamp`, unless the scan's motion contradicts it
    dead_reckoning_error: float = 0.0  # standard deviation since the last non-degenerate scan
    is_restart: bool = False  # the local map was discarded, so poses before it are unrelated
    has_velocity: bool = True
    is_deskewed: bool = False  # whether the scan's point times were used
    warnings: tuple[str, ...] = ()  # conditions of the input that last, such as a rejected IMU
    sweep_twist: Floats = field(repr=False)  # `twist` at the sweep's origin
    sweep: Sweep = field(repr=False)  # deskewed
    sweep_pose: Floats = field(repr=False)  # odom_from_sweep at its `center_time`
    # With the first measured velocity: the result of the local map's first scan, now deskewed.
    first_scan: "Odometry | None" = field(default=None, repr=False)


@dataclass(frozen=True)
class RegistrationRequest:
    """Asks the caller to register `source` to `target` by keypoints, in their level frames."""

    needs_global_registration: ClassVar[Literal[True]] = True
    source: PreprocessedScan
    target: PreprocessedScan
