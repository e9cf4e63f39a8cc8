"""The parameters of the nodes themselves. Those of the models are in `usip_core`."""

import re
from dataclasses import dataclass, fields
from typing import Any

import usip_core
from usip_core.config import Config, DeviceOptions, option
from usip_core.errors import InputError
from usip_core.io.recordings.scans import Recording
from usip_core.keypoints.config import DetectorOptions
from usip_core.localization.config import LocalizerOptions
from usip_core.objects.config import TableOptions
from usip_core.preprocessing.config import ObstacleOptions
from usip_core.tracking.config import TrackerOptions

RELIABILITIES = ("reliable", "best_effort")


def split_topics(value: Any) -> list[str]:
    """Return the topics in a list, or in a string that separates them by commas or spaces."""
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"extra_topics must be a list of topic names, got {value!r}")
    return list(dict.fromkeys(re.findall(r"""[^\s,'"\[\]]+""", ",".join(names))))


def _join_topics(value: Any) -> str:
    return ",".join(split_topics(value))


@dataclass(frozen=True)
class NodeOptions(Config):
    threads: int = option(1, "The number of CPU threads for the network.", (1, 256))
    reliability: str = option(
        "auto",
        "The QoS reliability of the scan subscription. auto matches the publisher.",
        choices=("auto", *RELIABILITIES),
    )
    base_frame: str = option("", "A TF frame whose z is up, used if `up` is auto.", read_only=True)
    sensor_frame: str = option("", "The LiDAR's TF frame, if `origin` is auto.", read_only=True)
    extra_topics: str = option(
        "", "The cloud topics of further LiDARs, merged by TF.", read_only=True, parse=_join_topics
    )


@dataclass(frozen=True)
class RobotOdometryOptions(Config):
    odom_frame: str = option("", "The TF frame of the robot's own odometry.", read_only=True)
    odometry_topic: str = option("", "Or else its nav_msgs/Odometry topic.", read_only=True)
    imu_topic: str = option("", "A sensor_msgs/Imu topic, mounted as TF says.", read_only=True)


@dataclass(frozen=True)
class TrackerNodeOptions(Config):
    tracks_frame: str = option(
        "", "The tracks' frame, such as odom or map. If empty, the scans'.", read_only=True
    )


@dataclass(frozen=True)
class LocalizerNodeOptions(DeviceOptions):
    map: str = option("", "A map file from `usip map`.", read_only=True)
    weights: str = option("default", "simulated refuses a non-commercial map.", read_only=True)
    map_frame: str = option("map", "The frame of the poses and of the map.", read_only=True)
    tf_child: str = option("", "Broadcast map_frame as this frame's parent.", read_only=True)
    tf_timeout: float = option(
        2.0, "Seconds of that broadcast after the last localized scan.", (0.0, 1e6), read_only=True
    )
    broadcast_odom: bool = option(
        False, "Also broadcast LiDAR odometry, from tf_child to base_frame.", read_only=True
    )
    transform_tolerance: float = option(
        1.0,
        "Seconds by which the map frame's transform is post-dated.",
        (0.0, 60.0),
        read_only=True,
    )
    tf_rate: float = option(
        30.0,
        "Hz of the odometry's extrapolated transform. 0 sends none.",
        (0.0, 200.0),
        read_only=True,
    )
    max_extrapolation: float = option(
        0.5, "Seconds after a scan's stamp up to which it is sent.", (0.0, 10.0), read_only=True
    )
    grid: str = option("", "A map_server YAML file to publish as the grid.", read_only=True)

    def check_consistency(self) -> None:
        if self.broadcast_odom and not self.tf_child:
            raise InputError("broadcast_odom needs tf_child, such as odom")


@dataclass(frozen=True)
class PlayerOptions(Config):
    input: str = option("", "A bag, a KITTI directory or a directory of clouds.", read_only=True)
    bag_topic: str = option("", "The bag's cloud topic, if it has several.", read_only=True)
    extra_topics: str = option(
        "", "Further cloud topics of the bag, merged into it.", read_only=True, parse=_join_topics
    )
    imu_topic: str = option("", "The bag's Imu topic, if it has several, or none.", read_only=True)
    layout: str = option("", "The fields of .bin files, or the columns of tables.", read_only=True)
    rate: float = option(1.0, "The replay speed, as a multiple of the recorded one.", (0.01, 100.0))
    loop: bool = option(False, "Restart at the end, and never exit.")
    max_gap: float = option(
        0.3, "A longer interval, in seconds, is replaced by the last shorter one.", (0.001, 1e6)
    )
    frame_id: str = option("", "The scans' frame. If empty, that of the bag, or else 'lidar'.")
    restamp: bool = option(False, "Stamp scans with the current time, not the recorded one.")
    publish_clock: bool = option(False, "Publish each scan's stamp on /clock.", read_only=True)
    reliability: str = option(
        "reliable",
        "The QoS reliability of the published scans. best_effort imitates an Ouster driver.",
        choices=RELIABILITIES,
        read_only=True,
    )
    subscribers: int = option(1, "The subscriber count that starts the replay.", (0, 1000))

    def open_input(self) -> Recording:
        """Return the recording to play. Frames that alternate on one topic stay separate."""
        topics = [self.bag_topic, *split_topics(self.extra_topics)]
        return usip_core.open_recording(
            self.input, topics, self.layout, self.imu_topic, merge_frames=False
        )


@dataclass(frozen=True)
class ViewerOptions(Config):
    config: str = option("", "The RViz configuration to start from.", read_only=True)


PARAMETER_NAMES = frozenset(
    field.name
    for group in (
        *(NodeOptions, DetectorOptions, TableOptions, TrackerOptions, RobotOdometryOptions),
        *(LocalizerNodeOptions, LocalizerOptions, PlayerOptions, ViewerOptions),
        *(ObstacleOptions, TrackerNodeOptions),
    )
    for field in fields(group)
)
