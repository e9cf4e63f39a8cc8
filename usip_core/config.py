"""Options as dataclasses: one declaration feeds YAML, flags, ROS parameters and weights files."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, cast

import yaml

from usip_core.errors import InputError, format_error

DEVICES = ("auto", "cpu", "cuda")


def option[Value](
    default: Value,
    description: str,
    limits: tuple[float, float] | None = None,
    *,
    choices: tuple[str, ...] | None = None,
    read_only: bool = False,
    parse: Callable[[Any], Any] | None = None,
) -> Value:
    """Return a dataclass field. `limits` are inclusive; a running node rejects `read_only` changes.

    A value must have the type of `default`, unless `parse` validates and converts it.
    """
    metadata: dict[str, Any] = {"description": description, "limits": limits, "choices": choices}
    metadata |= {"read_only": read_only, "parse": parse}
    return cast(Value, dataclasses.field(default=default, metadata=metadata))


@dataclasses.dataclass(frozen=True)
class Config:
    """Base class of all options. Construction validates every field."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _validate_value(field, getattr(self, field.name), field.default)
            object.__setattr__(self, field.name, value)
        self.check_consistency()

    def check_consistency(self) -> None:
        """Raise InputError if individually valid fields conflict."""

    def replace_fields(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides` applied. A nested Config takes a nested mapping."""
        if not isinstance(overrides, Mapping):
            raise InputError(f"expected settings as 'name: value', got {overrides!r}")
        names = [field.name for field in dataclasses.fields(self)]
        values = {}
        for name, value in overrides.items():
            if name not in names:
                nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)
                raise InputError(f"unknown setting '{name}'; did you mean '{nearest[0]}'?")
            current = getattr(self, name)
            values[name] = current.replace_fields(value) if isinstance(current, Config) else value
        return dataclasses.replace(self, **values)

    def replace_from_yaml(self, path: Path) -> Self:
        """Return a copy with the overrides in the YAML file at `path` applied."""
        try:
            return self.replace_fields(yaml.safe_load(path.read_bytes()) or {})
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {format_error(error)}") from error

    def select_fields[Base: Config](self, config_type: type[Base]) -> Base:
        """Return an instance of the base class `config_type` with this instance's values."""
        names = [field.name for field in dataclasses.fields(config_type)]
        return config_type(**{name: getattr(self, name) for name in names})

    def to_dict(self) -> dict[str, Any]:
        """Return the values by field name, with nested Configs as nested dictionaries."""
        return dataclasses.asdict(self)


def _validate_value(field: dataclasses.Field[Any], value: Any, default: Any) -> Any:
    name, metadata = field.name, field.metadata
    if parse := metadata.get("parse"):
        return parse(value)
    if isinstance(default, tuple):
        if not isinstance(value, tuple | list) or not value:
            raise InputError(f"{name} must be a list of one value or more, got {value!r}")
        return tuple(_validate_value(field, item, default[0]) for item in value)
    value = _convert_value(name, value, type(default))
    limits, choices = metadata.get("limits"), metadata.get("choices")
    if limits and not limits[0] <= value <= limits[1]:
        raise InputError(f"{name} must be between {limits[0]} and {limits[1]}, got {value}")
    if choices and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def _convert_value(name: str, value: Any, expected_type: type) -> Any:
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if expected_type is str and isinstance(value, Path):
        value = str(value)
    if expected_type is float and type(value) in (int, str):
        # YAML parses `1` as an integer and `1e-3` as a string.
        try:
            value = float(value)
        except (ValueError, OverflowError):
            raise InputError(f"{name} must be a number, got {value!r}") from None
    if type(value) is not expected_type:
        raise InputError(f"{name} must be of type {expected_type.__name__}, got {value!r}")
    return value


@dataclasses.dataclass(frozen=True)
class DeviceOptions(Config):
    device: str = option(
        "auto",
        "The inference device. auto selects a GPU that passes a self-test.",
        choices=DEVICES,
        read_only=True,
    )


@dataclasses.dataclass(frozen=True)
class ModelOptions(DeviceOptions):
    weights: str = option(
        "default", "A weights file, or the name of a shipped model.", read_only=True
    )
