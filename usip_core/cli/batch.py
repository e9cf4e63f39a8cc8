"""Runs a model over a scan, a recording or a data set, and saves the results that are missing."""

import functools
import itertools
import json
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from usip_core.cli.arguments import add_source_flags, add_storage_flag, open_source
from usip_core.cli.console import print_line
from usip_core.cli.distributed import Worker
from usip_core.cli.output_paths import (
    FILE_FORMATS,
    check_new_directory,
    is_single_file,
    list_output_files,
    resolve_output_format,
)
from usip_core.cli.scan_report import ScanReport, get_output_style
from usip_core.cli.table_output import RESULT_MISMATCH, Columns, open_csv_writer
from usip_core.errors import InputError
from usip_core.io.atomic import check_output_path
from usip_core.io.formats.clouds import read_fields, write_cloud
from usip_core.io.formats.pointcloud2 import stack_field_columns
from usip_core.io.recordings.result_digest import compute_result_digest, read_result_digest
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.progress import show_progress
from usip_core.runtime.memory import freeze_allocations

type Arrays = dict[str, np.ndarray]


class ResultFormats(NamedTuple):
    """One scan's result in each printed format."""

    summary: str
    get_json_fields: Callable[[], dict[str, Any]]
    csv_columns: Columns


class BatchJob(NamedTuple):
    """The model-specific part of a batch."""

    load_model: Callable[[], Any]  # called only if a result must be computed
    create_runner: Callable[[Any, Recording], Callable[[Scan], Arrays]]  # takes that model
    format_result: Callable[[Arrays], ResultFormats]
    serialize_settings: Callable[[], bytes]  # all but the scan that a result depends on
    topic: str  # in an output bag
    npz_only: tuple[str, ...]  # arrays that lack a row for each point


class _Segment(NamedTuple):
    """One recording of the batch."""

    recording: Recording
    prefix: Path  # relative to the source
    start_index: int  # of its first scan in the batch
    output_files: list[Path]


def add_batch_arguments(parser: ArgumentParser) -> None:
    """Add the source, the output and the flags that `Batch` reads."""
    parser.add_argument("source", type=Path, help="A cloud, a bag, or a directory of either.")
    text = "A directory, a .csv table of all scans, or a .npz, .pcd or .ply file for one scan."
    parser.add_argument("output", type=Path, nargs="?", help=text)
    parser.add_argument(
        "--format",
        choices=(*FILE_FORMATS, "bag"),
        help="The content of an output directory: a file for each scan, or a ROS 2 bag. "
        "Default: npz. With no output, csv prints one table.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Recompute and replace all files.")
    add_storage_flag(parser)
    add_source_flags(parser)


class Batch:
    """Applies a BatchJob to this process's scans, and skips results whose digest matches."""

    def __init__(self, args: Namespace, job: BatchJob) -> None:
        self._args, self._job, self._format = args, job, resolve_output_format(args)
        self._worker, self._get_settings = Worker(), functools.cache(job.serialize_settings)
        self._get_runner = functools.lru_cache(1)(
            lambda scans: job.create_runner(self._model, scans)
        )
        self._is_single_table = self._format == "csv" and is_single_file(args.output)
        self._style = get_output_style(args) if args.json or not args.output else "text"
        if self._worker.world_size > 1 and (self._is_single_table or self._style == "csv"):
            raise InputError("several processes cannot share one table; name an output directory")

    def process_scans(self) -> None:
        """Process every usable scan, then raise InputError if any was skipped."""
        recordings, errors = self._open_recordings()
        *starts, total = itertools.accumulate(map(len, recordings.values()), initial=0)
        segments = [
            _Segment(scans, prefix, start, list_output_files(self._args, prefix, scans, total))
            for (prefix, scans), start in zip(recordings.items(), starts, strict=True)
        ]
        self._report = ScanReport(total, self._style, errors)
        self._indices = self._worker.select_indices(total)
        with show_progress(total=len(self._indices)) as self._progress_bar:
            if self._is_single_table:
                self._write_table(segments)
            else:
                for segment in segments:
                    (self._write_bag if self._format == "bag" else self._write_files)(segment)
        self._worker.report_exit(self._report.has_errors)
        self._report.raise_errors()

    @functools.cached_property
    def _model(self) -> Any:
        with freeze_allocations():
            self._worker.select_gpu()
            return self._job.load_model()

    def _open_recordings(self) -> tuple[dict[Path, Recording], list[str]]:
        """Return the recordings by their path under the source, and the errors of any others."""
        from usip_core.io.recordings.discovery import find_recordings

        source, output = self._args.source, self._args.output
        paths = find_recordings(source)
        # An output directory inside the source is not an input.
        if output and not source.resolve().is_relative_to(output.resolve()):
            paths = [path for path in paths if not path.resolve().is_relative_to(output.resolve())]
        recordings, errors = {}, []
        for path in paths or [source]:
            try:
                recordings[path.relative_to(source)] = open_source(self._args, path)
            except InputError as error:
                errors.append(str(error))
        return recordings, errors

    def _write_files(self, segment: _Segment) -> None:
        overwrite = self._args.overwrite
        for index, name, scan in self._read_scans(segment):
            path, digest = segment.output_files[index] if segment.output_files else None, ""
            if path and self._format != "csv":
                digest = compute_result_digest(self._get_settings(), _hash_points(scan))
                if not overwrite and _is_current_file(path, digest):
                    self._print_saved_result(segment, name, scan, path)
                    continue
                check_output_path(path, overwrite, RESULT_MISMATCH)
            if arrays := self._compute_result(segment, name, scan):
                if path and digest:
                    write_cloud(path, self._select_saved_arrays(arrays), overwrite, digest)
                elif path:
                    with open_csv_writer(path, overwrite) as write_rows:
                        write_rows(name, scan, self._job.format_result(arrays).csv_columns)
                self._print_result(name, scan, arrays)

    def _write_table(self, segments: list[_Segment]) -> None:
        results = itertools.chain.from_iterable(map(self._compute_results, segments))
        check_output_path(self._args.output, overwrite=True)
        if first_result := next(results, None):
            with open_csv_writer(self._args.output, self._args.overwrite) as write_rows:
                for name, scan, arrays in itertools.chain([first_result], results):
                    write_rows(name, scan, self._job.format_result(arrays).csv_columns)
                    self._print_result(name, scan, arrays)

    def _write_bag(self, segment: _Segment) -> None:
        from usip_core.io.recordings.bag_writer import write_bag

        args, worker, hashes = self._args, self._worker, list[bytes]()
        path = args.output / segment.prefix / (f"part_{worker.rank}" * (worker.world_size > 1))

        def compute_digest() -> str:
            return compute_result_digest(self._get_settings(), args.storage.encode(), *hashes)

        def generate_clouds() -> Iterator[Scan]:
            for name, scan, arrays in self._compute_results(segment):
                names, columns = stack_field_columns(self._select_saved_arrays(arrays))
                yield Scan(columns, scan.stamp, scan.frame_id, extra_names=names[3:])
                hashes.append(_hash_scan(scan))
                self._print_result(name, scan, arrays)

        check_new_directory(path)
        if args.overwrite or not read_result_digest(path):
            write_bag(path, generate_clouds(), self._job.topic, args.storage, compute_digest)
            return
        hashes += [_hash_scan(scan) for _, _, scan in self._read_scans(segment)]
        if read_result_digest(path) != compute_digest() or not _is_complete_bag(path, len(hashes)):
            raise InputError(
                f"{path} is an existing directory whose bag lacks scans or is from another source, "
                "other options or other weights; delete it or choose another name"
            )
        if args.json:
            for name, scan, arrays in self._compute_results(segment):
                self._print_result(name, scan, arrays, skipped=True)
        else:
            print_line(f"{path}: {'left unchanged' if self._report.has_errors else 'up to date'}")

    def _read_scans(self, segment: _Segment) -> Iterator[tuple[int, str, Scan]]:
        def is_selected(index: int) -> bool:
            return segment.start_index + index in self._indices

        for item in self._report.read_scans(segment.recording, segment.prefix, is_selected):
            yield item
            self._progress_bar.update()

    def _compute_results(self, segment: _Segment) -> Iterator[tuple[str, Scan, Arrays]]:
        for _, name, scan in self._read_scans(segment):
            if arrays := self._compute_result(segment, name, scan):
                yield name, scan, arrays

    def _compute_result(self, segment: _Segment, name: str, scan: Scan) -> Arrays | None:
        # Outside `skip_on_error`: a failure to load the model is not this scan's error.
        run_model = self._get_runner(segment.recording)
        with self._report.skip_on_error(name):
            return run_model(scan)
        return None

    def _select_saved_arrays(self, arrays: Arrays) -> Arrays:
        excluded = () if self._format == "npz" else self._job.npz_only
        return {name: array for name, array in arrays.items() if name not in excluded}

    def _print_result(self, name: str, scan: Scan, arrays: Arrays, **extra_fields: bool) -> None:
        summary, get_json_fields, columns = self._job.format_result(arrays)
        json_fields = get_json_fields() | extra_fields if self._args.json else {}
        self._report.print_result(name, scan, summary, json_fields, columns)

    def _print_saved_result(self, segment: _Segment, name: str, scan: Scan, path: Path) -> None:
        """Only a .npz holds every array that --json prints, so other formats are recomputed."""
        if not self._args.json:
            print_line(f"{name}: up to date")
        elif self._format == "npz":
            with np.load(path) as saved:
                self._print_result(name, scan, dict(saved), skipped=True)
        elif arrays := self._compute_result(segment, name, scan):
            self._print_result(name, scan, arrays, skipped=True)


def _hash_points(scan: Scan) -> bytes:
    points = scan.points
    return f"{points.shape} {zlib.crc32(points.tobytes())};".encode()


def _hash_scan(scan: Scan) -> bytes:
    """A result in a bag also depends on the stamp and the frame."""
    return json.dumps([scan.stamp, scan.frame_id]).encode() + _hash_points(scan)


def _is_current_file(path: Path, digest: str) -> bool:
    """The file is read too: writes are atomic, but a user's copy may be truncated."""
    if read_result_digest(path) == digest:
        with suppress(InputError):
            read_fields(path)
            return True
    return False


def _is_complete_bag(path: Path, scan_count: int) -> bool:
    from usip_core.io.recordings.bags import BagRecording

    with suppress(InputError):
        return sum(1 for _ in BagRecording(path)) == scan_count
    return False
