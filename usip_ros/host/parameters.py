"""ROS parameters, declared from a Config dataclass."""

import dataclasses
import difflib
from typing import Any

from rcl_interfaces.msg import (
    FloatingPointRange,
    IntegerRange,
    ParameterDescriptor,
    SetParametersResult,
)
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter

from usip_core.config import Config
from usip_core.errors import InputError
from usip_ros.host.config import PARAMETER_NAMES

_MIN_SIMILARITY = 0.8  # difflib's ratio, from which an unknown name gets a suggestion
_BOOLEAN_WORDS = {True: ("y", "on"), False: ("off",)}


class ParameterGroup[AnyConfig: Config]:
    """Declares every field of `defaults` on `node`, and rejects changes that are not valid."""

    def __init__(self, node: Node, defaults: AnyConfig) -> None:
        self._node, self._defaults = node, defaults
        self._fields = {field.name: field for field in dataclasses.fields(defaults)}
        self._names = list(self._fields)
        for field in self._fields.values():
            override = getattr(node._parameter_overrides.get(field.name), "value", None)
            choice = _decode_boolean_choice(field, override)
            value, descriptor = choice or field.default, _make_descriptor(field)
            try:
                node.declare_parameter(field.name, value, descriptor, ignore_override=bool(choice))
            except ParameterException as error:
                raise InputError(str(error)) from error
        self._cache: tuple[list[Parameter], AnyConfig] = [], self._make_config([])
        node.add_on_set_parameters_callback(self._check_changes)

    @property
    def current(self) -> AnyConfig:
        """The values that the node has now, as a valid config."""
        # A change that passes `_check_changes` can still be rejected by another callback.
        if (parameters := self._node.get_parameters(self._names)) != self._cache[0]:
            self._cache = parameters, self._make_config(parameters)
        return self._cache[1]

    def _make_config(self, changes: list[Parameter]) -> AnyConfig:
        parameters = [*self._node.get_parameters(self._names), *changes]
        values = {
            p.name: _decode_boolean_choice(self._fields[p.name], p.value) or p.value
            for p in parameters
            if p.name in self._fields
        }
        return self._defaults.replace_fields(values)

    def _check_changes(self, changes: list[Parameter]) -> SetParametersResult:
        try:
            self._make_config(changes)
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)


def check_parameter_names(node: Node) -> None:
    """Raise InputError for a misspelled parameter, which ROS would ignore; log other unknown ones.

    One file often holds all of a robot's parameters under `/**`, so most belong to other nodes.
    """
    declared, log = list(node.get_parameters_by_prefix("")), node.get_logger()
    # rclpy has no public list of the overrides.
    for name in node._parameter_overrides.keys() - declared - PARAMETER_NAMES:
        matches = difflib.get_close_matches(name.lower(), declared, 1, _MIN_SIMILARITY)
        if not matches:
            log.info(f"parameter '{name}' is not one of this node's, and is ignored")
        elif is_misspelling(name.lower(), matches[0]):
            raise InputError(f"unknown parameter '{name}'; did you mean '{matches[0]}'?")
        else:
            log.warning(f"parameter '{name}' is ignored; did you mean '{matches[0]}'?")


def is_misspelling(name: str, declared: str) -> bool:
    """Return whether one letter is added, dropped, replaced or moved in a name of several words."""
    opcodes = difflib.SequenceMatcher(None, name, declared).get_opcodes()
    edit_count = sum(max(b - a, d - c) for tag, a, b, c, d in opcodes if tag != "equal")
    return "_" in declared and edit_count <= 1 + (sorted(name) == sorted(declared))


def _decode_boolean_choice(field: "dataclasses.Field[Any]", value: object) -> str:
    """Return the choice that ROS's YAML parser has read as the boolean `value`, or ""."""
    words = _BOOLEAN_WORDS[value] if isinstance(value, bool) else ()
    return next((word for word in words if word in (field.metadata["choices"] or ())), "")


def _make_descriptor(field: "dataclasses.Field[Any]") -> ParameterDescriptor:
    metadata = field.metadata
    descriptor = ParameterDescriptor(description=metadata["description"])
    descriptor.read_only = metadata["read_only"]
    descriptor.dynamic_typing = bool(metadata["parse"] or _decode_boolean_choice(field, True))
    if metadata["choices"]:
        descriptor.additional_constraints = f"One of: {', '.join(metadata['choices'])}"
    if metadata["limits"]:
        low, high = metadata["limits"]
        if isinstance(field.default, float):
            descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
        else:
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
    return descriptor
