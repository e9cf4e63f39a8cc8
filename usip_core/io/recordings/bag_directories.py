"""The files that make up a bag, whose metadata.yaml may be missing, empty or stale."""

import itertools
import os
import re
from collections import Counter
from pathlib import Path

import yaml

METADATA_NAME = "metadata.yaml"
_TIME = r"_[0-9]{4}(_[0-9]{2}){2}-[0-9]{2}(_[0-9]{2}){2}"
# A part is NAME_N, or since Lyrical N_NAME_TIME. ROS 1 appends .active until the bag is closed.
_FILE_NAME = re.compile(
    rf"((?P<prefix>[0-9]+)_)?(?P<series>.*?)(?(prefix){_TIME}|(_(?P<suffix>[0-9]+))?)"
    r"\.(?P<storage>mcap|db3|bag)(\.zstd|\.active)?",
    re.IGNORECASE | re.DOTALL,
)
_ROOT_KEY = "rosbag2_bagfile_information"


def is_bag_file(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a storage format."""
    return bool(_FILE_NAME.fullmatch(path.name)) and path.is_file()


def has_metadata(directory: Path) -> bool:
    """Return whether `directory` has rosbag2's metadata.yaml, as opposed to a data set's."""
    return _ROOT_KEY.encode() in _read_metadata_bytes(directory)


def is_bag_without_metadata(directory: Path) -> bool:
    """Return whether the file names indicate one ROS 2 bag, not a data set of several."""
    names = _match_file_names(directory)
    if not is_single_series(directory) or names[0]["storage"].lower() == "bag":
        return False
    has_same_name = directory.resolve().name in (names[0]["series"], names[0][0].split(".")[0])
    is_only_part = len(names) == 1 and (names[0]["suffix"] == "0" or names[0]["storage"] == "db3")
    is_rosbag2_name = has_same_name or is_only_part or bool(names[0]["prefix"])
    return is_rosbag2_name or (directory / METADATA_NAME).is_file()


def is_single_series(directory: Path) -> bool:
    """Return whether the bag files differ only in their part index, as in a split bag."""
    return len(set(map(_get_series, _match_file_names(directory)))) == 1


def find_bag_parts(path: Path) -> tuple[list[Path], list[str], Counter[str]]:
    """Return the files in recording order, the missing files and the declared counts by topic."""
    if path.is_file():
        return [path], [], Counter()
    declared, declared_counts = _read_metadata(path)
    ranks = {_get_series(name): rank for rank, name in enumerate(declared)}
    all_names = _match_file_names(path)
    matching = [name for name in all_names if _get_series(name) in ranks]
    # A recorder that is killed while compressing leaves the complete uncompressed file too.
    parts = {_get_part(n): n for n in sorted(matching or all_names, key=lambda n: -len(n[0]))}
    names = [parts[key] for key in sorted(parts, key=lambda key: (ranks.get(key[0], 0), key))]
    is_renamed = not matching and len(names) >= len(declared)
    missing = [name[0] for name in declared if _get_part(name) not in parts and not is_renamed]
    files = [path / name[0] for name in names]
    return files, missing if declared else _find_skipped_parts(names), declared_counts


def _find_skipped_parts(names: list[re.Match[str]]) -> list[str]:
    pairs = itertools.pairwise(name for name in names if _get_index(name) >= 0)
    return [f"the part after {a[0]}" for a, b in pairs if _get_index(b) > _get_index(a) + 1]


def _match_file_names(directory: Path) -> list[re.Match[str]]:
    names = (_FILE_NAME.fullmatch(path.name) for path in directory.glob("[!.]*"))
    return [name for name in names if name and (directory / name[0]).is_file()]


def _get_series(name: re.Match[str]) -> tuple[str, str]:
    return name["series"], name["storage"].lower()


def _get_part(name: re.Match[str]) -> tuple[tuple[str, str], int]:
    return _get_series(name), _get_index(name)


def _get_index(name: re.Match[str]) -> int:
    return int(name["prefix"] or name["suffix"] or -1)


def _read_metadata_bytes(directory: Path) -> bytes:
    return path.read_bytes() if os.path.isfile(path := directory / METADATA_NAME) else b""


def _read_metadata(directory: Path) -> tuple[list[re.Match[str]], Counter[str]]:
    """Return the declared files and message counts, which serve only to detect missing data."""
    counts = Counter[str]()
    try:
        # BaseLoader returns only strings, so no name is parsed as a number or a date.
        metadata = yaml.load(_read_metadata_bytes(directory), yaml.BaseLoader)[_ROOT_KEY]
        names = [_FILE_NAME.fullmatch(Path(name).name) for name in metadata["relative_file_paths"]]
        for topic in metadata["topics_with_message_count"]:
            counts[topic["topic_metadata"]["name"]] += int(topic["message_count"])
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return [], Counter()
    return [name for name in names if name], counts
