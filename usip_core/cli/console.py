"""Terminal output and exit statuses."""

import io
import json
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from usip_core.errors import InputError, format_import_error, logger

type Rows = Mapping[str, Mapping[str, float]]

INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141
# Flags inside backticks belong to another command line, and match with an empty group.
_FLAG = re.compile(r"`[^`]*`|(?<![\w/-])--(?:no-)?([a-z][a-z-]*)")


class _ConsoleHandler(logging.Handler):
    def __init__(self, program: str, args: Namespace) -> None:
        super().__init__()
        self._program, self._args = program, args

    def emit(self, record: logging.LogRecord) -> None:
        self.print_message(f"note: {record.getMessage()}")

    def print_message(self, message: str) -> None:
        print_line(f"{self._program}: {remove_unsupported_advice(message, self._args)}", sys.stderr)


def run_command(args: Namespace, program: str = "usip") -> int:
    """Call `args.run(args)` and return the exit status. A user's error prints one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.addHandler(handler := _ConsoleHandler(program, args))
    try:
        args.run(args)
    except BrokenPipeError:
        # The reader closed the pipe, as `| head` does. Python's final flush would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (InputError, OSError) as error:
        handler.print_message(str(error))
        return 1
    except ImportError as error:
        handler.print_message(format_import_error(error))
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    finally:
        logger.removeHandler(handler)
    return 0


def remove_unsupported_advice(message: str, args: Namespace) -> str:
    """Return "cause; remedy; ..." without the remedies that name a flag which `args` lacks.

    Library code is shared by commands with different flags, and cannot know which one runs.
    """
    cause, *remedies = message.split("; ")

    def is_supported(remedy: str) -> bool:
        return all(flag.replace("-", "_") in args for flag in _FLAG.findall(remedy) if flag)

    return "; ".join([cause, *filter(is_supported, remedies)])


def print_line(line: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Print above any progress bar, in one write, since several processes may share `stream`."""
    from tqdm import tqdm

    stream = stream or sys.stdout
    tqdm.write(line + end, stream, end="")
    stream.flush()


def print_written(args: Namespace, output: Path, **counts: int) -> None:
    """Print the path of a written `output` and its item `counts`, as text or JSON."""
    amounts = "".join(f"{count} {name} to " for name, count in counts.items() if count != 1)
    summary = {"output": str(output), **counts}
    print(json.dumps(summary) if args.json else f"wrote {amounts}{output}")


def print_table(title: str, rows: Rows, digits: int = 1) -> None:
    """Print `rows` in aligned columns, with `digits` decimals."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))

    def format_cell(value: object) -> str:
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    lines = [[title, *columns]]
    for name, row in rows.items():
        lines.append([name, *(format_cell(row.get(column, "")) for column in columns)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def print_tables(args: Namespace, tables: Mapping[str, Rows], digits: int = 1) -> None:
    """Print `tables` under their titles, or as one JSON object."""
    if args.json:
        print(json.dumps(tables))
        return
    for index, (title, rows) in enumerate(tables.items()):
        print(end="\n" if index else "")
        print_table(title, rows, digits)
