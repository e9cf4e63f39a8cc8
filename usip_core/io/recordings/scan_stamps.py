"""The order, stamps and indices of scans, from their file names or from a stamp file."""

import calendar
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.errors import InputError
from usip_core.io.config import THRESHOLDS

# A ROS stamp stores its seconds in a signed 32-bit integer.
MAX_STAMP = 2**31 * NANOSECONDS_PER_SECOND
_DIGITS = re.compile(r"([0-9]+)")
_STAMP_LINE = re.compile(r"[-+.,:\d][-+.,:\deET ]*")

type _Matches = list[re.Match[str]]
# Returns one value per match, or none if the matches mean something else.
type _Parser = Callable[[_Matches], list[int]]


def infer_ticks_per_second(time: float | Decimal) -> int:
    """Return 1, 10**3, 10**6 or 10**9, by the magnitude of a Unix `time` in s, ms, µs or ns."""
    return next((n for n in (10**9, 10**6, 10**3) if time >= THRESHOLDS.min_unix_time * n), 1)


def make_natural_sort_key(name: str) -> list[str]:
    """Return a key that sorts scan9 before scan10."""
    return [part.zfill(32) if part.isdigit() else part for part in _DIGITS.split(name)]


def parse_scan_stamps(stems: Sequence[str]) -> list[int | None]:
    """Return each name's stamp in nanoseconds, or None. Most names need one for any to count."""
    for pattern, parse in _STAMP_FORMATS:
        for stamps in _parse_candidates(stems, re.compile(rf"(?a)(?<!\d){pattern}(?!\d)"), parse):
            if _is_time_series([stamp for stamp in stamps if stamp is not None]):
                return stamps
    return [None] * len(stems)


def parse_scan_indices(stems: Sequence[str]) -> list[int | None]:
    """Return the last number that distinguishes the names, as in scan_12_v2, or None."""
    for indices in _parse_candidates(stems, _DIGITS, lambda matches: [int(m[0]) for m in matches]):
        if len(set(indices) - {None}) == len(indices) - indices.count(None):
            return indices
    return [None] * len(stems)


def find_stamp_file(directory: Path) -> Path | None:
    """Return the times.txt or timestamps.txt in `directory`, or None."""
    return next(filter(Path.is_file, (directory / "times.txt", directory / "timestamps.txt")), None)


def read_stamps(path: Path, scan_indices: Sequence[int]) -> list[int]:
    """Return the stamp in nanoseconds of each of `scan_indices`."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    lines = list(itertools.dropwhile(lambda line: not _STAMP_LINE.fullmatch(line.strip()), lines))
    if path.name == "times.txt":
        # Only the raw data's timestamps.txt has an empty line for a dropped scan.
        lines = [line for line in lines if line.strip()]
    if (rows := map_indices_to_rows(scan_indices, len(lines))) is None:
        raise InputError(f"{path} has {len(lines)} stamps, so none for scan {max(scan_indices)}")
    return [_parse_stamp_line(path, lines[row].strip(), row) for row in rows]


def map_indices_to_rows(scan_indices: Sequence[int], row_count: int) -> list[int] | None:
    """Return each scan's row in a file with a row per index, or None if it is too short."""
    # Indices start at 0, unless the last one equals the row count.
    base = int(min(scan_indices) > 0 and max(scan_indices) == row_count)
    return [i - base for i in scan_indices] if max(scan_indices) - base < row_count else None


def _parse_stamp_line(path: Path, text: str, row: int) -> int:
    try:
        if ":" in text:
            stamp = int(np.datetime64(text, "ns").astype(np.int64))
        else:
            time = Decimal(text) * NANOSECONDS_PER_SECOND / infer_ticks_per_second(Decimal(text))
            stamp = round(min(time, Decimal(MAX_STAMP)))
    except (ValueError, ArithmeticError):
        stamp = -1
    if not 0 <= stamp < MAX_STAMP:
        expected = f"the time of scan {row}, in seconds or as 2011-09-26 13:02:25.5"
        raise InputError(f"{path}: expected {expected}, got {text[:40]!r}")
    return stamp


def _is_time_series(stamps: list[int]) -> bool:
    intervals = [b - a for a, b in itertools.pairwise(sorted(set(stamps)))]
    if min(stamps) < THRESHOLDS.min_unix_time * NANOSECONDS_PER_SECOND:
        # A simulation clock starts at zero, but so do names such as run1.1 and run1.10.
        is_valid = 0 < len(intervals) == len(stamps) - 1
    else:
        is_valid = max(stamps) < MAX_STAMP and (bool(intervals) or len(stamps) == 1)
    period = statistics.median_low(intervals or [NANOSECONDS_PER_SECOND])
    return is_valid and THRESHOLDS.min_scan_period <= period <= THRESHOLDS.max_scan_period


def _parse_candidates(
    stems: Sequence[str], pattern: re.Pattern[str], parse: _Parser
) -> Iterator[list[int | None]]:
    """Yield the values at each match position that most names have, starting from the last."""
    all_matches = [list(pattern.finditer(stem))[::-1] for stem in stems]
    for position in range(statistics.median_low(map(len, all_matches))):
        if values := parse([row[position] for row in all_matches if len(row) > position]):
            remaining = iter(values)
            yield [next(remaining) if len(row) > position else None for row in all_matches]


def _add_fractions(seconds: list[int], matches: _Matches) -> list[int]:
    """Return stamps in ns. A fraction is either decimals or a count of ms, µs or ns."""
    texts = [match["fraction"] or "0" for match in matches]
    width = max(map(len, texts))
    # C++ that prints `sec << "." << nsec` drops leading zeros, so 50 ms reads .50000000.
    is_unpadded = (
        width == 9
        and all(text == str(int(text)) for text in texts)
        and statistics.median_low(len(text) for text in texts if text != "0") >= 8
    )
    if width > 9 or (any(match["mark"] in (".", ",") for match in matches) and not is_unpadded):
        fractions = [int(text[:9].ljust(9, "0")) for text in texts]
    else:
        fractions = [int(text) * 1000 ** (3 - math.ceil(width / 3)) for text in texts]
    return [s * NANOSECONDS_PER_SECOND + ns for s, ns in zip(seconds, fractions, strict=True)]


def _parse_seconds(matches: _Matches) -> list[int]:
    return _add_fractions([int(match[1]) for match in matches], matches)


def _parse_ticks(matches: _Matches) -> list[int]:
    counts = [int(match[1]) for match in matches]
    ticks_per_second = infer_ticks_per_second(min(counts))
    return [count * NANOSECONDS_PER_SECOND // ticks_per_second for count in counts]


def _parse_utc_dates(matches: _Matches) -> list[int]:
    seconds = [calendar.timegm(tuple(map(int, match.groups()[:6]))) for match in matches]
    return _add_fractions(seconds, matches)


def _parse_simulation_times(matches: _Matches) -> list[int]:
    """A small number is a time only if it has a fraction and a constant prefix."""
    prefixes = {match.string[: match.start()] for match in matches}
    has_fractions = 2 * sum(bool(match["fraction"]) for match in matches) >= len(matches)
    return _parse_seconds(matches) if has_fractions and len(prefixes) == 1 else []


_DATE = "[-_.:T ]?".join(
    (r"(20[0-3]\d)", "(0[1-9]|1[0-2])", r"([0-3]\d)", r"([0-2]\d)", r"([0-5]\d)", r"([0-5]\d)")
)
_FRACTION = r"(?:(?P<mark>[-_.,]?)(?P<fraction>\d+))?"
_DECIMALS = r"(?:(?P<mark>[.,])(?P<fraction>\d+))?"
_STAMP_FORMATS: list[tuple[str, _Parser]] = [
    (r"0*([1-9]\d{11,18})", _parse_ticks),
    (r"0*([1-9]\d{9})(?!\d)" + _FRACTION, _parse_seconds),
    # The number after the seconds may also be a counter.
    (r"0*([1-9]\d{9})" + _DECIMALS, _parse_seconds),
    (_DATE + _FRACTION, _parse_utc_dates),
    (r"(\d{1,9})(?P<mark>_)(?P<fraction>\d{9})", _parse_simulation_times),
    (r"(\d{1,10})" + _DECIMALS, _parse_simulation_times),
]
