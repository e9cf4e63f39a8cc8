"""Output formats and paths, which are validated before any scan is processed."""

from argparse import Namespace
from pathlib import Path

from usip_core.errors import InputError
from usip_core.io.formats.clouds import BAG_SUFFIXES, CLOUD_WRITERS
from usip_core.io.recordings.scans import Recording

FILE_FORMATS = (*(suffix[1:] for suffix in CLOUD_WRITERS), "csv")


def resolve_output_format(args: Namespace) -> str:
    """Return one of FILE_FORMATS, "bag", or "" if the batch saves nothing."""
    output = args.output
    if output is None:
        if args.format not in (None, "csv"):
            raise InputError(f"--format {args.format} needs an output")
        if args.format and args.json:
            raise InputError("--format csv and --json both print; name an output for the table")
        return ""
    suffix = _get_file_suffix(output)
    if suffix in FILE_FORMATS:
        if args.format not in (None, suffix):
            raise InputError(f"{output} conflicts with --format {args.format}")
        return suffix
    if f".{suffix}" in BAG_SUFFIXES:
        raise InputError(f"{output}: a ROS 2 bag is a directory; name one, and pass --format bag")
    if suffix and not args.format:
        remedy = "use .npz, .pcd, .ply or .csv, or pass --format to write a directory"
        raise InputError(f"{output} has an unknown suffix; {remedy}")
    return args.format or "npz"


def is_single_file(output: Path | None) -> bool:
    """Return whether `output` names one result file, and not a directory."""
    return output is not None and _get_file_suffix(output) in FILE_FORMATS


def list_output_files(
    args: Namespace, prefix: Path, recording: Recording, batch_size: int
) -> list[Path]:
    """Return a path for each scan of the recording at `args.source`/`prefix`, or one for all."""
    source, output, suffix = args.source, args.output, resolve_output_format(args)
    if suffix not in FILE_FORMATS:
        return []
    if not is_single_file(output):
        paths = [output / prefix / f"{name}.{suffix}" for name in recording.names]
    elif batch_size == 1 or suffix == "csv":
        paths = [output]
    else:
        raise InputError(f"{source} holds several scans; name a directory or a .csv as the output")
    if len(set(paths)) < len(paths):
        raise InputError(f"{source / prefix} holds scans whose names differ only in their suffix")
    _check_outside_inputs(args, prefix, list_scan_files(recording), paths)
    return paths


def _check_outside_inputs(
    args: Namespace, prefix: Path, inputs: list[Path], paths: list[Path]
) -> None:
    source, output, directory = args.source, args.output, paths[0].parent.resolve()
    if {path.resolve() for path in paths} & {path.resolve() for path in inputs}:
        raise InputError(f"{output} would replace the input; choose another name")
    if not inputs and directory == (source / prefix).resolve():
        raise InputError(f"{source / prefix} is a bag; name an output outside it")
    is_among_scans = inputs and source.is_dir() and directory == inputs[0].parent.resolve()
    if is_among_scans and _get_file_suffix(output) != "csv":
        raise InputError(f"{output} holds the scans, so results there would be read as scans")


def list_scan_files(recording: Recording) -> list[Path]:
    """Return the cloud files of a directory recording; a bag has none."""
    return getattr(recording, "files", [])


def check_new_directory(path: Path) -> None:
    """Raise InputError if `path` is a file. No flag lets a bag or a sequence replace one."""
    if path.is_file():
        raise InputError(f"{path} already exists; delete it or choose another name")


def _get_file_suffix(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()[1:]
