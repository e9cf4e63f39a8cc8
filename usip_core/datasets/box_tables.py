"""Boxes in a `boxes.tsv` table, in the frame of their scans."""

from pathlib import Path

from usip_core.datasets.boxes import BoxRecord, parse_box_record
from usip_core.datasets.tables import read_numbered_rows
from usip_core.errors import InputError
from usip_core.io.recordings.directories import find_cloud_files

BOX_TABLE = "boxes.tsv"
_BOX_COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw")


def read_box_table(path: Path) -> dict[Path, list[BoxRecord]]:
    """Return the boxes of each scan beside the table at `path`; a scan with no row has none."""
    files = {file.name: file for file in find_cloud_files(path.parent) if file.name != path.name}
    records: dict[Path, list[BoxRecord]] = {file: [] for file in files.values()}
    for line_number, row in read_numbered_rows(path, ("scan", "label", *_BOX_COLUMNS)).items():
        location = f"{path}, line {line_number}"
        if row["scan"] not in files:
            raise InputError(f"{location}: the scan '{row['scan']}' does not exist")
        values, track_id = [row[name] for name in _BOX_COLUMNS], row.get("track") or location
        record = parse_box_record(location, row["label"], track_id, values, row.get("points", ""))
        records[files[row["scan"]]].append(record)
    return records
