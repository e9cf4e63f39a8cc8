"""The arguments and nodes that the launch files share."""

import json
import posixpath
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ament_index_python.packages import PackageNotFoundError, get_package_share_directory
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    GroupAction,
    IncludeLaunchDescription,
    OpaqueFunction,
    Shutdown,
)
from launch_ros.actions import Node, PushRosNamespace, SetRemap

from usip_core.errors import InputError
from usip_core.io.paths import expand_user_path
from usip_ros.host.config import PlayerOptions

_CONFIG = Path(get_package_share_directory("usip_ros")) / "config"
_BOOLEANS = ["true", "false", "True", "False"]
_NODE_NAMES = {"tracking": "tracker"}  # of the switches that are not named after their nodes
_PIPELINE_ARGUMENTS = (
    *("weights", "device", "up", "base_frame", "origin", "sensor_frame"),
    *("map", "tf_child", "odom_frame", "odometry_topic", "imu_topic", "extra_topics", "deskew"),
    "tracks_frame",
    "grid",
)
_FLOAT_ARGUMENTS = ("transform_tolerance", "min_range", "max_obstacle_height")

# An empty default leaves the value to params_file, and then to the node.
_ARGUMENTS = (
    ("topic", "points", "The PointCloud2 topic to read.", None),
    ("extra_topics", "", "Further LiDARs' topics, separated by commas, to merge by TF.", None),
    ("imu_topic", "", "A sensor_msgs/Imu topic, or none. Default: an input bag's only one.", None),
    ("deskew", "", "Whether the odometry uses the point times: auto, on or off.", None),
    ("input", "", "A bag, KITTI directory or directory of clouds to replay on that topic.", None),
    ("bag_topic", "", "The cloud topic inside the bag, if it has several.", None),
    ("layout", "", "The layout of the .bin files or tables to replay, such as nclt.", None),
    ("rate", "", "Replay speed, as a multiple of the recorded one.", None),
    ("loop", "", "Replay in a loop. By default, only when RViz is open.", ["", *_BOOLEANS]),
    ("rviz", "false", "Open RViz on the results.", _BOOLEANS),
    ("up", "", "The scans' axis that points up, such as -z.", None),
    ("base_frame", "", "A TF frame whose z is up, such as base_link.", None),
    ("origin", "", "The sensor's x,y,z in the scans' frame.", None),
    ("sensor_frame", "", "The LiDAR's TF frame, for scans that come in another.", None),
    ("weights", "", "Weights for every node. simulated loads nothing non-commercial.", None),
    ("device", "", "Where the networks run: auto, cpu or cuda.", None),
    ("params_file", str(_CONFIG / "default.yaml"), "Parameters for all the nodes.", None),
    ("namespace", "", "Namespace of the nodes and their topics.", None),
    ("use_sim_time", "false", "Follow /clock, which the player then publishes.", _BOOLEANS),
    ("map", "", "A file from `usip map`. Giving one starts the localizer.", None),
    ("pose_topic", "usip/pose", "The pose topic; initialpose passes poses to Nav2.", None),
    ("tf_child", "", "Broadcast the map frame as the parent of this frame, such as odom.", None),
    ("broadcast_odom", "", "Also broadcast LiDAR odometry below tf_child.", ["", *_BOOLEANS]),
    ("odom_frame", "", "The TF frame of the robot's own odometry, if it has any.", None),
    ("odometry_topic", "", "Or else its nav_msgs/Odometry topic.", None),
    ("base_odometry_topic", "usip/base_odometry", "The topic of the base's odometry.", None),
    ("transform_tolerance", "", "Seconds by which the map frame's transform is post-dated.", None),
    ("tracks_frame", "", "The frame of the tracks, such as odom or map.", None),
    ("grid", "", "A map_server YAML file to publish in place of the map's own grid.", None),
    ("min_range", "", "Nearer points are the robot's body, in meters.", None),
    ("max_obstacle_height", "", "Higher points are no obstacles, in meters.", None),
    ("global_tf", "false", "Use /tf under a namespace too, not NAMESPACE/tf.", _BOOLEANS),
)
# These agree with config/nav2.yaml.
_NAV2_DEFAULTS = {
    "base_frame": "base_link",
    "tf_child": "odom",
    "min_range": "0.35",
    "max_obstacle_height": "2.0",
}


def create_launch_description(main: str, optional: tuple[str, ...] = ()) -> LaunchDescription:
    """Return a launch of `main`, the enabled `optional` nodes and, with a map, the localizer."""
    switches = [(s, "true", f"Also start {_NODE_NAMES.get(s, s)}.", _BOOLEANS) for s in optional]
    make_nodes = OpaqueFunction(function=_make_nodes, args=[main, optional])
    return _create_scope([*_ARGUMENTS, *switches], make_nodes)


def create_nav2_launch_description() -> LaunchDescription:
    """Return a launch of the localizer and of Nav2's navigation servers, each in its own scope."""
    arguments = [
        (name, _NAV2_DEFAULTS.get(name, default), *rest)
        for name, default, *rest in _ARGUMENTS
        if name != "global_tf"
    ]
    text = "Parameters for Nav2. params_file is the localizer's."
    arguments.append(("nav2_params_file", str(_CONFIG / "nav2.yaml"), text, None))
    return _create_scope(arguments, OpaqueFunction(function=_make_nav2_actions))


def _create_scope(arguments: list[Any], action: Action) -> LaunchDescription:
    """Launch files share one scope, in which Nav2 would take our `map` and `params_file`."""
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=text, choices=choices)
        for name, default, text, choices in arguments
    ]
    return LaunchDescription([GroupAction([*declarations, action])])


def _make_nav2_actions(context: LaunchContext) -> list[Action]:
    values = context.launch_configurations
    if not values["map"]:
        raise ValueError("set map:= to a file from `usip map`")
    try:
        nav2_directory = Path(get_package_share_directory("nav2_bringup"))
    except PackageNotFoundError:
        raise RuntimeError("Nav2 is missing; install ros-$ROS_DISTRO-nav2-bringup") from None
    params_file = _find_params_file(values, "nav2_params_file")
    # Nav2 pushes the namespace itself from Lyrical on; an absolute one can be pushed twice.
    parent = values.get("ros_namespace", "")
    namespace = posixpath.join("/", parent, values["namespace"]).rstrip("/")
    if not (values["odom_frame"] or values["odometry_topic"]):
        values["broadcast_odom"] = values["broadcast_odom"] or "true"
    if values["broadcast_odom"].lower() == "true":
        values["base_odometry_topic"] = "odom"
    # A costmap on Jazzy resolves a relative topic under its own name, so the file's are absolute.
    topics = {f"/usip/{n}": f"usip/{n}" for n in ("obstacles", "clearing", "occupancy_grid")}
    topics["/odom"] = values["odometry_topic"] or "odom"
    remappings = [
        SetRemap(old, posixpath.join(namespace or "/", new)) for old, new in topics.items()
    ]
    nav2_arguments = {
        "namespace": namespace,
        "use_sim_time": values["use_sim_time"],
        "params_file": str(params_file),
    }
    navigation = IncludeLaunchDescription(str(nav2_directory / "launch/navigation_launch.py"))
    nav2_actions = [PushRosNamespace(namespace or "/"), *remappings, navigation]
    nav2 = GroupAction(nav2_actions, forwarding=False, launch_configurations=nav2_arguments)
    return [*_make_nodes(context, "localizer", ()), nav2]


def _find_params_file(values: Any, name: str) -> Path:
    # launch_ros would only warn, and run with defaults that the user did not ask for.
    if not (path := expand_user_path(values[name])).is_file():
        raise FileNotFoundError(f"{name} {values[name]} does not exist")
    return path.absolute()


def _check_exit_code(event: Any, context: LaunchContext) -> None:
    """Without this, the other processes would keep running and the launch would exit with 0."""
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"{event.process_name} exited with {event.returncode}; see its log")


def _handle_player_exit(event: Any, context: LaunchContext) -> Shutdown | None:
    _check_exit_code(event, context)
    return None if context.is_shutdown else Shutdown(reason="the replay has ended")


def _make_nodes(context: LaunchContext, main: str, optional: tuple[str, ...]) -> list[Node]:
    values = context.launch_configurations
    params_file = _find_params_file(values, "params_file")
    enabled = {name for name, value in values.items() if str(value).lower() == "true"}
    clock = {"use_sim_time": "use_sim_time" in enabled}
    remappings = [("points", values["topic"]), ("usip/pose", values["pose_topic"])]
    remappings.append(("usip/base_odometry", values["base_odometry_topic"]))
    if "global_tf" not in enabled:
        remappings += [("/tf", "tf"), ("/tf_static", "tf_static")]
    make_node = partial(Node, namespace=values["namespace"] or None, remappings=remappings)

    def make_process(
        executable: str, overrides: Any, *names: str, on_exit: Any = _check_exit_code
    ) -> Node:
        return make_node(
            package="usip_ros",
            executable=executable,
            arguments=[*names, "--overrides", json.dumps(clock | overrides)],
            parameters=[str(params_file)],
            output="screen",
            on_exit=on_exit,
        )

    names = [main, *(_NODE_NAMES.get(name, name) for name in optional if name in enabled)]
    names += ["localizer"] * bool(values["map"])
    overrides = _get_pipeline_options(values, enabled)
    nodes = [make_process("pipeline", overrides, *dict.fromkeys(names))]
    if values["input"]:
        # With RViz open, the user ends the launch.
        on_exit = _check_exit_code if "rviz" in enabled else _handle_player_exit
        nodes.append(make_process("player", _get_replay_options(values, enabled), on_exit=on_exit))
    if "rviz" in enabled and main == "localizer":
        # Its fixed frame is the map's, so it need not wait for a scan's frame_id.
        rviz = {"arguments": ["-d", str(_CONFIG / "localizer.rviz")], "parameters": [clock]}
        nodes.append(make_node(package="rviz2", executable="rviz2", **rviz))
    elif "rviz" in enabled:
        nodes.append(make_process("viewer", {"config": str(_CONFIG / "usip.rviz")}))
    return nodes


def _get_pipeline_options(values: Any, enabled: set[str]) -> dict[str, Any]:
    overrides = {name: values[name] for name in _PIPELINE_ARGUMENTS if values[name]}
    overrides |= {name: float(values[name]) for name in _FLOAT_ARGUMENTS if values[name]}
    if values["broadcast_odom"]:
        overrides["broadcast_odom"] = "broadcast_odom" in enabled
    if values["input"]:
        # The player merges a bag's LiDARs, and publishes its IMU in the launch's namespace.
        overrides["extra_topics"] = ""
        with suppress(InputError, OSError):  # the player reports them
            player = PlayerOptions().replace_fields(_get_replay_options(values, enabled))
            if imu_topic := player.open_input().imu_topic:
                overrides["imu_topic"] = imu_topic.strip("/")
    return overrides


def _get_replay_options(values: Any, enabled: set[str]) -> dict[str, Any]:
    names = "input", "bag_topic", "extra_topics", "imu_topic", "layout"
    overrides = {name: values[name] for name in names if values[name]}
    overrides["publish_clock"] = "use_sim_time" in enabled
    if values["rate"]:
        overrides["rate"] = float(values["rate"])
    if values["loop"] or "rviz" in enabled:
        overrides["loop"] = "loop" in enabled or not values["loop"]
    return overrides
