"""Errors for unusable weights files."""

import pytest
import safetensors.torch

from usip_core import Completer, Detector, InputError
from usip_core.runtime.weights import SHIPPED_WEIGHTS_DIRECTORY


def test_invalid_weights_errors_name_the_cause(tmp_path):
    shipped, path = (
        SHIPPED_WEIGHTS_DIRECTORY / "detector_default.safetensors",
        tmp_path / "w.safetensors",
    )
    with pytest.raises(InputError, match=r"neither a file nor a shipped model \(default"):
        Detector(weights=path)
    with pytest.raises(InputError, match="holds detector weights"):
        Completer(weights=shipped)
    path.write_bytes(shipped.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a valid safetensors"):
        Detector(weights=path)
    for version, message in (("2", "upgrade"), ("1", "does not match")):
        metadata = {"kind": "detector", "format_version": version, "config": "{}"}
        safetensors.torch.save_file({}, path, metadata)
        with pytest.raises(InputError, match=message):
            Detector(weights=path)
