"""The `usip` command. Each command imports torch itself, so that --help and --version are fast."""

from argparse import ArgumentParser
from collections.abc import Sequence

from usip_core import __version__
from usip_core.cli import bench, data, evaluate, inference, locate, maps, track, train, view
from usip_core.cli.console import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: sys.argv) and return its exit status."""
    description = "Keypoints, objects, tracks and poses from LiDAR scans."
    parser = ArgumentParser(prog="usip", description=description)
    parser.add_argument("--version", action="version", version=f"usip {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (inference, track, maps, locate, view, data, train, evaluate, bench):
        module.add_commands(commands)
    return run_command(parser.parse_args(arguments))
