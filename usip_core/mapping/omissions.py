"""The scans that a map omits, and why."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

EMPTY = "too few points"
UNREGISTERED = "no registration on the neighboring scans"
DEGENERATE = "degenerate geometry, such as a corridor or traffic, leaves the motion unknown"
UNJOINED = "no verified registration joins their segment to the map"
# The other reasons skip single scans, across which the trajectory is known.
_INCOMPLETE_REASONS = DEGENERATE, UNJOINED
_MAX_LISTED_COUNT = 10  # ranges per reason


@dataclass(eq=False)
class ScanStatus:
    name: str
    omission_reason: str = ""  # later scans can set it


class Omission(NamedTuple):
    """Consecutive scans that the map and the trajectory lack."""

    first_name: str
    last_name: str
    scan_count: int
    reason: str


def group_omissions(statuses: Iterable[ScanStatus]) -> tuple[Omission, ...]:
    """Return the runs of omitted scans that share a reason."""
    omissions = []
    for reason, group in itertools.groupby(statuses, lambda status: status.omission_reason):
        if reason:
            run = list(group)
            omissions.append(Omission(run[0].name, run[-1].name, len(run), reason))
    return tuple(omissions)


def is_incomplete(omissions: Iterable[Omission]) -> bool:
    """Return whether a part of the recorded path is missing from the map."""
    return any(omission.reason in _INCOMPLETE_REASONS for omission in omissions)


def describe_omissions(omissions: Sequence[Omission], scan_count: int) -> list[str]:
    """Return one line per reason, with its count of the `scan_count` scans and their names."""
    counts, ranges = Counter[str](), dict[str, list[str]]()
    for first_name, last_name, count, reason in omissions:
        counts[reason] += count
        text = f"{first_name} to {last_name}" if count > 1 else first_name
        ranges.setdefault(reason, []).append(text)
    lines = []
    for reason, texts in ranges.items():
        names = ", ".join(texts[:_MAX_LISTED_COUNT] + ["..."] * (len(texts) > _MAX_LISTED_COUNT))
        lines.append(f"{counts[reason]} of {scan_count} scans are omitted ({names}): {reason}")
    return lines
