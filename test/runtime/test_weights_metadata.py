"""Stored configs and license terms."""

import json
import os

import numpy as np
import pytest

from usip_core import Completer, Detector, InputError
from usip_core.mapping.map_file import read_map
from usip_core.runtime import weights
from usip_core.runtime.weights import PERMISSIVE_LICENSE, get_license_terms, read_weights

NON_COMMERCIAL = "non-commercial, with attribution, share alike"


def replace_config(kind, changes):
    file = read_weights("default", kind)
    config = weights.parse_stored_config(file)
    assert changes.keys() <= config.keys()
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    return file._replace(metadata=file.metadata | {"config": json.dumps(config)})


def make_trained_weights(recipe):
    """Return detector weights that equal no shipped file, with `recipe` in their metadata."""
    file = read_weights("simulated", "detector")
    tensors = file.tensors | {"output.bias": file.tensors["output.bias"] + 1}
    return file._replace(tensors=tensors, metadata=file.metadata | {"recipe": json.dumps(recipe)})


def test_object_model_uses_stored_config(drive, completer):
    points = drive[0].points
    taller = replace_config("vehicles", {"vehicle": {"typical_size": [4.2, 1.72, 1.9]}})
    heights = [
        np.median([vehicle.box[5] for vehicle in model(points)])
        for model in (completer, Completer(weights=taller))
    ]
    assert heights[1] > 1.1 * heights[0]
    assert not Completer(weights=replace_config("vehicles", {"vehicle": {"bias": -50.0}}))(points)


def test_descriptor_uses_stored_config(drive):
    files = [replace_config("descriptor", edit) for edit in ({}, {"bev_levels": [0.5, 1.0, 1.5]})]
    a, b = (Detector(descriptors=True, descriptor_weights=file)(drive[0].points) for file in files)
    assert np.abs(a.descriptors - b.descriptors).mean() > 0.01


def test_non_utf8_weights_path_raises_input_error(tmp_path):
    path = tmp_path / os.fsdecode(b"Stra\xdfe#1.safetensors")
    path.write_bytes(read_weights("default", "detector").path.read_bytes())
    with pytest.raises(InputError, match="UTF-8"):
        read_weights(path, "detector")


def test_shipped_terms_match_model_card(request):
    model_card = (request.config.rootpath / "docs/model-card.md").read_text().splitlines()
    paths = sorted(weights.SHIPPED_WEIGHTS_DIRECTORY.glob("*.safetensors"))
    assert paths
    for path in paths:
        kind, name = path.stem.split("_", 1)
        row = next(line for line in model_card if line.startswith(f"| `{path.name}`"))
        terms = get_license_terms(name, kind)
        assert get_license_terms(path, kind) == terms
        assert terms.startswith("Apache-2.0" if "Apache-2.0" in row else "non-commercial")


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ({"start_from": "default"}, NON_COMMERCIAL),
        ({"start_from": "simulated"}, PERMISSIVE_LICENSE),
        ({"start_from": "tuned.safetensors", "inherited_terms": NON_COMMERCIAL}, NON_COMMERCIAL),
        ({"start_from": "tuned.safetensors"}, "unknown"),
        ({"start_from": "none"}, "unknown"),
        ([], "unknown"),
    ],
)
def test_trained_weights_inherit_terms_of_initial_weights(recipe, expected):
    terms = get_license_terms(make_trained_weights(recipe), "detector")
    assert terms == f"initial weights: {expected}; training data: unknown"


def test_terms_of_weights_in_released_maps_outlive_shipped_files(releases, monkeypatch, tmp_path):
    monkeypatch.setattr(weights, "SHIPPED_WEIGHTS_DIRECTORY", tmp_path)
    assert releases
    for release in releases:
        files = read_map(release / "kitti_00.map").weights
        terms = {kind: get_license_terms(file, kind) for kind, file in files.items()}
        assert terms == {"detector": NON_COMMERCIAL, "descriptor": NON_COMMERCIAL}
