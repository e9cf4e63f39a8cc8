"""The flag `--plot` of `usip eval`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path, open_atomic_output


def add_plot_flags(parser: ArgumentParser, subject: str) -> None:
    """Add --plot and --overwrite."""
    parser.add_argument("--plot", type=Path, help=f"Draw {subject} into this .png, .svg or .pdf.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing plot.")


def check_plot_path(args: Namespace) -> None:
    """Raise InputError if --plot could not be written. Call it before the evaluation."""
    if args.plot:
        check_output_path(args.plot, args.overwrite)
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot must end in .png, .svg or .pdf, got {args.plot}")


def save_plot(args: Namespace, draw_plot: Callable[..., None], *contents: Any) -> None:
    """Write --plot atomically with `draw_plot(path, *contents)`."""
    with open_atomic_output(args.plot, args.overwrite) as temporary_path:
        draw_plot(temporary_path, *contents)
