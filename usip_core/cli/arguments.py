"""Flags that several commands share, and flags generated from Config dataclasses."""

import argparse
import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import usip_core
from usip_core.config import Config, ModelOptions
from usip_core.io.paths import expand_user_path
from usip_core.io.recordings.scans import NO_IMU, Recording


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[Namespace], None], has_csv: bool = False
) -> ArgumentParser:
    """Return a subparser that calls `run`. It has --json, and with `has_csv` also --format csv."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.register("type", Path, expand_user_path)  # expands `~` in every `type=Path` argument
    styles = parser.add_mutually_exclusive_group()
    styles.add_argument("--json", action="store_true", help="Print JSON, not text.")
    if has_csv:
        styles.add_argument("--format", choices=("csv",), help="Print one CSV table, not text.")
    return parser


def add_option_flags(
    parser: argparse._ActionsContainer, *configs: Config, exclude: tuple[str, ...] = ()
) -> None:
    """Add a flag for each field of `configs`. Nested Configs can be set only through YAML."""
    for config in configs:
        for field in dataclasses.fields(config):
            default, choices = getattr(config, field.name), field.metadata.get("choices")
            if isinstance(default, Config) or field.name in exclude:
                continue
            metavar = None if choices else type(default).__name__.upper()
            keywords: Any = {"type": type(default), "choices": choices, "metavar": metavar}
            if isinstance(default, bool):
                keywords = {"action": argparse.BooleanOptionalAction}
            elif field.name == "origin":
                keywords = {"type": float, "nargs": 3, "metavar": ("X", "Y", "Z")}
            text = f"{field.metadata['description']} Default: {default}.".replace("%", "%%")
            parser.add_argument("--" + field.name.replace("_", "-"), help=text, **keywords)


def apply_flags[AnyConfig: Config](config: AnyConfig, args: Namespace) -> AnyConfig:
    """Return a copy of `config` with the flags that the user passed."""
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(config)}
    overrides = {name: value for name, value in values.items() if value is not None}
    return config.replace_fields(overrides)


def get_model_keywords(options: Config, args: Namespace) -> dict[str, Any]:
    """Return a model constructor's keywords: `weights`, `device` and the fields of `options`."""
    return apply_flags(ModelOptions(), args).to_dict() | apply_flags(options, args).to_dict()


def add_source_flags(parser: ArgumentParser, has_bags: bool = True, has_imu: bool = False) -> None:
    """Add --layout, with `has_bags` also --bag-topic, and with `has_imu` also --imu-topic."""
    if has_bags:
        text = "The cloud topic, if not unique. Repeat it to merge several LiDARs by static TF."
        parser.add_argument("--bag-topic", action="append", default=[], help=text)
    if has_imu:
        text = f"The bag's Imu topic, or {NO_IMU}. Default: its only one."
        parser.add_argument("--imu-topic", default="", help=text)
    parser.add_argument(
        "--layout",
        default="",
        help="The fields of .bin files or unnamed columns: a name (kitti, nuscenes, xyz, nclt, "
        "helipr-ouster, ...) or a list such as 'float32 x y z intensity uint16 ring'. Default: "
        "nuscenes for .pcd.bin, kitti for other .bin files, and 'x y z [intensity]' for tables.",
    )


def open_source(args: Namespace, path: Path | None = None) -> Recording:
    """Return the recording at `path` (default: `args.source`), read with the source flags.

    A command without --imu-topic has no odometry, so it processes alternating frames separately.
    """
    has_imu = hasattr(args, "imu_topic")
    imu_topic, path = args.imu_topic if has_imu else NO_IMU, path or args.source
    return usip_core.open_recording(
        path, args.bag_topic, args.layout, imu_topic, merge_frames=has_imu
    )


def add_storage_flag(parser: ArgumentParser) -> None:
    """Add --storage."""
    text = "The bag's storage format. Default: sqlite3, which every ROS 2 release can play."
    parser.add_argument("--storage", choices=("sqlite3", "mcap"), default="sqlite3", help=text)


def is_map_file(path: Path) -> bool:
    """Return whether `path` starts with a safetensors header. A map may have any file name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(24)[8:] == b'{"__metadata__":'
