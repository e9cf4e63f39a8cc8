"""Column names of a table, from its header, a stated layout or the default."""

import re

from usip_core.arrays import Floats
from usip_core.io.formats.layouts import Layout, make_layout_error
from usip_core.io.formats.raw_clouds import find_layout_conflict

_UNIT = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])|(?<=\w)[ _/]{1,3}(in )?([cm]?m|met[er]+s?) ?$")
# In order of precedence. The last matching group identifies the axis.
_AXIS_PATTERNS = (
    r"([xyz])",
    # "pos_x", "Points:x", "cartesianX" and "px", but not "nx" or "Ori_x".
    r"(?:(?:pos(?:ition)?|points?|coord(?:inate)?s?|cartesian|field|xyz)[\W_]*|p_?)([xyz])",
    # Ouster numbers its returns.
    r"([xyz])[\W_]*(?:1|coord\w*|pos\w*)",
    # ParaView, and thus VeloView, LidarView, RSView and Ouster Studio, number the axes.
    r"(?:points?(?:[_ ]m[_ ]xyz)?|xyz)[:_ ]+([012])",
    r"(?:(east|north)(?:ing)?|(elev)(?:ation)?|(height|alt)(?:itude)?)",
)
_AXES = {"0": "x", "1": "y", "2": "z", "east": "x", "north": "y"}
_AXES |= dict.fromkeys(("elev", "height", "alt"), "z")
_NON_CARTESIAN_NAME = re.compile(
    r"(?<![a-z])(range|dist(ance)?|radius|r|rho|theta|phi|az(i|im|imuth)?|el(ev(ation)?)?|angle|"
    r"bearing|zenith|yaw|pitch|lat(itude)?|lon(g|gitude)?|lng)(?![a-z])"
)
_NUMBERED_NAME = re.compile(r"(v|col(umn)?|field)?[_ ]?\d+")
_SEPARATORS = (",", ";", "\t", None)
_MAX_HEADER_LENGTH = 20_000


def resolve_column_names(
    header: str, separator: str | None, width: int, layout: Layout | None
) -> list[str]:
    """Return column names that include x, y and z, or [] if the columns are unnamed."""
    cells = _split_header(header, separator, width)
    names = _normalize_axis_names(cells)
    # A preset describes binary files, which may be read along with this table.
    if layout and not (names and layout.preset):
        return get_layout_names(layout, width, cells if len(cells) == width else [])
    if not names:
        return _resolve_header_without_axes(cells, width)
    if len(names) != width and (len(names) < width or names[:3] != ["x", "y", "z"]):
        advice = "if the commas are decimal marks, separate the columns by semicolons"
        raise make_layout_error(f"names {len(names)} columns but has {width} ({advice})")
    return names[:width]


def has_axis_names(header: str) -> bool:
    """Return whether `header` names x, y and z, with any separator."""
    return any(_normalize_axis_names(_split_header(header, mark, 0)) for mark in _SEPARATORS)


def get_layout_names(layout: Layout, width: int, header_names: list[str]) -> list[str]:
    """Return the layout's names, then the header's others. A layout cannot hide `generated`."""
    if len(layout.names) > width:
        raise ValueError(f"has {width} columns, but the layout names {len(layout.names)}")
    names = [*layout.names, *header_names[len(layout.names) :]]
    if "generated" in header_names and names[header_names.index("generated")] not in tuple("xyz"):
        names[header_names.index("generated")] = "generated"
    return names


def check_unnamed_columns(width: int, sample: Floats) -> None:
    """Raise ValueError unless `width` is 3, or is 4 and the `sample` rows are x y z intensity."""
    if width > 4:
        raise make_layout_error(f"has {width} unnamed columns")
    if width == 4 and (conflict := find_layout_conflict(sample)):
        raise make_layout_error(f"has 4 unnamed columns, and {conflict}")


def _resolve_header_without_axes(cells: list[str], width: int) -> list[str]:
    if len(cells) >= max(width, 3) and all(map(_NUMBERED_NAME.fullmatch, cells[1:])):
        # pandas and R leave the name of the index column empty.
        return ["_", *"xyz"] if width == 4 and cells[0] in ("", "unnamed: 0") else []
    listing = ", ".join(cells)[:80]
    if len(cells) <= width and len(_NON_CARTESIAN_NAME.findall(listing)) > 1:
        raise make_layout_error(f"has columns {listing}, which are not Cartesian")
    if len(cells) == width > 3 or "generated" in cells[3:width]:
        raise make_layout_error(f"has columns {listing}, and needs x, y and z")
    return []


def _split_header(header: str, separator: str | None, width: int) -> list[str]:
    """Return lowercase names without units. The header may use another separator than the rows."""
    header = header[:_MAX_HEADER_LENGTH].lower().lstrip("#/% ")
    header = re.sub(r"^(columns|fields|format):\s", "", _UNIT.sub("", header)).rstrip(" \t,;|")
    splits = [header.split(mark) for mark in (separator, *_SEPARATORS)]
    cells = next((split for split in splits if len(split) == width), splits[0])
    return [_UNIT.sub("", cell).strip(" \t',;") for cell in cells]


def _normalize_axis_names(cells: list[str]) -> list[str]:
    for pattern in _AXIS_PATTERNS:
        matches = [re.fullmatch(pattern, cell) for cell in cells]
        labels = [match[match.lastindex or 0] if match else "" for match in matches]
        axes = [_AXES.get(label, label) for label in labels]
        if set(axes) >= set("xyz"):
            other_names = ["_" if cell in ("x", "y", "z") else cell for cell in cells]
            return [axis or name for axis, name in zip(axes, other_names, strict=True)]
    return []
