"""Per-scan output of a command: each scan's result or error."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from usip_core.cli.console import print_line
from usip_core.cli.table_output import Columns, format_csv, get_scan_fields
from usip_core.errors import InputError
from usip_core.io.recordings.scans import Recording, Scan


def get_output_style(args: Namespace) -> str:
    """Return the format of the standard output: "text", "json" or "csv"."""
    return "json" if args.json else getattr(args, "format", None) or "text"


class ScanReport:
    """Reports and skips unusable scans. `raise_errors` then makes the exit status 1.

    scan_count: if it is 1, that scan's error is the command's error.
    style: "text", "json" or "csv", for standard output. Errors go to standard error.
    errors: the messages of recordings that could not be opened.
    """

    def __init__(self, scan_count: int, style: str = "text", errors: Iterable[str] = ()) -> None:
        self._scan_count, self._style, self._has_header = scan_count, style, False
        self._failed_scans: set[str] = set()
        self._errors = list(errors)

    @property
    def has_errors(self) -> bool:
        return bool(self._failed_scans or self._errors)

    def read_scans(
        self,
        recording: Recording,
        prefix: Path = Path(),
        is_selected: Callable[[int], bool] = lambda _: True,
    ) -> Iterator[tuple[int, str, Scan]]:
        """Yield (index, `prefix`/name, scan) for each readable scan whose index is selected."""
        names = recording.names
        try:
            for index, load_scan in enumerate(recording.iterate_loaders()):
                if is_selected(index):
                    name, scan = str(prefix / names[index]), None
                    with self.skip_on_error(name):
                        scan = load_scan()
                    if scan:
                        yield index, name, scan
        except InputError as error:  # of the whole recording, such as a truncated bag
            self._errors.append(str(error))

    @contextmanager
    def skip_on_error(self, name: str) -> Iterator[None]:
        """Suppress an InputError, and report it once as the error of the scan `name`."""
        try:
            yield
        except InputError as error:
            if self._scan_count == 1:
                self._errors.append(str(error))
            elif name not in self._failed_scans:
                self._failed_scans.add(name)
                print_line(f"usip: {name}: {error}", sys.stderr)
                if self._style == "json":
                    print_line(json.dumps({"scan": name, "error": str(error)}))

    def print_result(
        self, name: str, scan: Scan, summary: str, json_fields: Mapping[str, Any], columns: Columns
    ) -> None:
        """Print `summary` as text, `json_fields` as JSON or `columns` as CSV, by the style."""
        if self._style == "csv":
            print_line(format_csv(name, scan, columns, not self._has_header), end="")
            self._has_header = True
        elif self._style == "json":
            print_line(json.dumps({**get_scan_fields(name, scan), **json_fields}))
        else:
            print_line(f"{name}: {summary}")

    def add_error(self, message: str) -> None:
        """Record an error of the whole recording, for `raise_errors`."""
        self._errors.append(message)

    def raise_errors(self) -> None:
        """Raise InputError if a scan or a recording was skipped."""
        errors = list(dict.fromkeys(self._errors))
        if self._failed_scans:
            errors.append(
                f"{len(self._failed_scans)} of {self._scan_count} scans could not be used"
            )
        for error in errors[:-1]:
            print_line(f"usip: {error}", sys.stderr)
        if errors:
            raise InputError(errors[-1])
