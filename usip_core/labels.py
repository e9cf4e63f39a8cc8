"""The object class labels. Tables store a label as its index in the detector's `labels`.

Those start with LABELS, and continue with the classes that a fine-tuning has added.
"""

from typing import Any

from usip_core.errors import InputError

VEHICLE_LABELS = ("car", "truck", "bus")
PERSON_LABELS = ("pedestrian", "cyclist")
LABELS = VEHICLE_LABELS + PERSON_LABELS


def normalize_label(name: str) -> str:
    """Return `name` in lowercase, with an underscore for each run of whitespace."""
    return "_".join(name.lower().split())


def parse_labels(value: Any) -> tuple[str, ...]:
    """Return the normalized labels of a setting whose `value` is a possibly empty list of names."""
    if not isinstance(value, tuple | list) or not all(isinstance(name, str) for name in value):
        raise InputError(f"expected a list of class names, got {value!r}")
    return tuple(map(normalize_label, value))
