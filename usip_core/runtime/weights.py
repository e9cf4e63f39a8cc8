"""Weights files: safetensors with the model's kind, config, training recipe and format version."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn, uint8

from usip_core.config import Config
from usip_core.errors import InputError, format_error
from usip_core.io.atomic import open_atomic_output
from usip_core.io.paths import expand_user_path, require_utf8_path
from usip_core.networks.layers import fold_for_inference
from usip_core.runtime.memory import raise_malloc_thresholds

FORMAT_VERSION = 1
SHIPPED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
PERMISSIVE_LICENSE = "Apache-2.0, any use"
# Shipped names by content digest. Maps embed these weights, and outlive their replacement.
_RELEASED_NAMES = dict.fromkeys(
    ("08c28a6d", "ba94d573", "d921a51d", "4b213001", "ac62d72e"), "default"
)
_RELEASED_NAMES |= dict.fromkeys(("7dafc69c", "22333d4e", "c34c595f", "732272ac"), "simulated")


class TensorFile(NamedTuple):
    """The content of a safetensors file."""

    path: Path
    metadata: dict[str, str]
    tensors: dict[str, Tensor]


WeightsSource = str | Path | TensorFile  # a shipped model's name, a path, or a file's content


def save_weights(
    path: Path, kind: str, network: nn.Module, config: Config, recipe: Mapping[str, Any]
) -> None:
    """Write a weights file. `recipe` records the training; inference does not need it."""
    metadata = {"format_version": str(FORMAT_VERSION), "kind": kind}
    metadata |= {"config": json.dumps(config.to_dict()), "recipe": json.dumps(recipe)}
    tensors = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    write_tensor_file(TensorFile(path, metadata, tensors), overwrite=True)


def write_tensor_file(file: TensorFile, overwrite: bool) -> None:
    """Write atomically, with a checksum: safetensors detects truncation but not corruption."""
    metadata = file.metadata | {"checksum": _compute_checksum(file)}
    with open_atomic_output(file.path, overwrite) as temporary_path:
        temporary_path.write_bytes(save(file.tensors, metadata))


def read_tensor_file(path: Path) -> TensorFile:
    """Return the content of a safetensors file, after verifying its checksum if it has one."""
    try:
        with safe_open(require_utf8_path(path), framework="pt") as reader:
            tensors = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
            file = TensorFile(path, reader.metadata() or {}, tensors)
    except SafetensorError as error:
        raise InputError(f"{path} is not a valid safetensors file: {format_error(error)}") from None
    if "checksum" in file.metadata and file.metadata["checksum"] != _compute_checksum(file):
        raise InputError(f"{path} is damaged: its checksum does not match its content")
    return file


def read_weights(weights: WeightsSource, kind: str) -> TensorFile:
    """Return the content of `weights`, after checking its kind and format version."""
    if not isinstance(weights, TensorFile):
        shipped = list_shipped_weights(kind)
        if not (path := shipped.get(str(weights), expand_user_path(weights))).is_file():
            names = ", ".join(sorted(shipped))
            raise InputError(f"weights '{weights}' is neither a file nor a shipped model ({names})")
        weights = read_tensor_file(path)
    if (stored_kind := weights.metadata.get("kind", "unknown")) != kind:
        raise InputError(f"{weights.path} holds {stored_kind} weights, expected {kind} weights")
    if (version := weights.metadata.get("format_version")) != str(FORMAT_VERSION):
        raise InputError(
            f"{weights.path} has format version {version}, not {FORMAT_VERSION}; upgrade usip_ros"
        )
    return weights


def list_shipped_weights(kind: str) -> dict[str, Path]:
    """Return the paths of the shipped weights of `kind`, by name."""
    paths = SHIPPED_WEIGHTS_DIRECTORY.glob(f"{kind}_*.safetensors")
    return {path.stem.removeprefix(f"{kind}_"): path for path in paths}


def parse_stored_config(file: TensorFile) -> Any:
    """Return the model config in a weights file's metadata, as parsed JSON."""
    try:
        return json.loads(file.metadata["config"])
    except (KeyError, ValueError) as error:
        raise InputError(f"{file.path} is damaged: its config is missing or not JSON") from error


def load_for_inference[AnyConfig: Config, Network: nn.Module](
    weights: WeightsSource, kind: str, defaults: AnyConfig, build: Callable[[AnyConfig], Network]
) -> tuple[Network, AnyConfig]:
    """Return the folded network on the CPU, and its config: `defaults` with the stored keys."""
    path, _, tensors = file = read_weights(weights, kind)
    stored_config = parse_stored_config(file)
    try:
        config = defaults.replace_fields(stored_config)
        network = build(config)
        network.load_state_dict(tensors)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{path} does not match its config: {format_error(error)}") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} holds weights that are not finite; its training diverged")
    fold_for_inference(network)
    raise_malloc_thresholds()
    return network, config


def get_license_terms(weights: WeightsSource, kind: str) -> str:
    """Return the license terms of `weights` as one line; docs/model-card.md has the sources."""
    file = read_weights(weights, kind)
    if name := _find_shipped_name(file, kind):
        return _get_shipped_terms(name, kind)
    return f"initial weights: {get_inherited_terms(file, kind)}; training data: unknown"


def get_inherited_terms(weights: WeightsSource, kind: str) -> str:
    """Return the terms of the shipped model that `weights` is or descends from, or "unknown"."""
    file = read_weights(weights, kind)
    if name := _find_shipped_name(file, kind):
        return _get_shipped_terms(name, kind)
    try:
        recipe = json.loads(file.metadata["recipe"])
        if recipe["start_from"] in list_shipped_weights(kind):
            return _get_shipped_terms(recipe["start_from"], kind)
        return str(recipe["inherited_terms"])
    except (KeyError, TypeError, ValueError):
        return "unknown"


def compute_content_digest(file: TensorFile) -> str:
    """Return a hexadecimal CRC-32 of the tensors, independent of the metadata."""
    return _compute_checksum(file._replace(metadata={}))


def _compute_checksum(file: TensorFile) -> str:
    metadata = sorted(item for item in file.metadata.items() if item[0] != "checksum")
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for _, tensor in sorted(file.tensors.items()):
        if tensor.numel():  # An empty tensor may have a stride that `view` rejects.
            checksum = zlib.crc32(tensor.flatten().view(uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _find_shipped_name(file: TensorFile, kind: str) -> str | None:
    digest, paths = compute_content_digest(file), list_shipped_weights(kind)
    # "simulated" comes first, so that identifying it opens no non-commercial file.
    names = sorted(paths, key=lambda name: name != "simulated")
    matches = (name for name in names if compute_content_digest(read_weights(name, kind)) == digest)
    return _RELEASED_NAMES.get(digest) or next(matches, None)


def _get_shipped_terms(name: str, kind: str) -> str:
    if name == "simulated" or kind == "local":
        return PERMISSIVE_LICENSE
    if kind in ("shapes", "views"):
        return "non-commercial research and education"
    return "non-commercial, with attribution, share alike"
