"""Users' saved results hold a digest, so its input must not change between releases."""

import hashlib
import json
import zlib

import numpy as np
import pytest

from usip_core.runtime.weights import SHIPPED_WEIGHTS_DIRECTORY

SCAN_OPTIONS = {"min_range": 1.0, "max_range": 0.0, "up": "auto", "unit": "auto", "origin": "auto"}


def hash_weights(name):
    content = (SHIPPED_WEIGHTS_DIRECTORY / f"{name}.safetensors").read_bytes()
    return hashlib.sha256(content).hexdigest()


def get_released_settings(command):
    if command == "complete --shape":
        options = {"missing": 0, "up": "auto", "fit": False}
        options |= {"view_weights": hash_weights("views_default"), "viewpoint": None}
        return {"model": "ShapeCompleter", "weights": hash_weights("shapes_default"), **options}
    options = SCAN_OPTIONS | {"precision": "auto"}
    if command == "complete":
        model = {"model": "ObjectDetector", "weights": hash_weights("vehicles_default")}
        return model | options | {"min_score": 0.5, "whole_scan": False}
    has_descriptors = command == "detect --descriptors"
    return {
        "model": "auto",
        "weights": hash_weights("detector_default"),
        **options,
        "cell": 0.0,
        "local_weights": hash_weights("local_default") + "auto",
        "max_keypoints": 256,
        "nms_radius": 1.0,
        "max_cloud_distance": 0.75,
        "descriptors": has_descriptors,
        "descriptor_weights": hash_weights("descriptor_default") if has_descriptors else "default",
    }


@pytest.mark.parametrize(
    "command", ["detect", "detect --descriptors", "complete", "complete --shape"]
)
def test_digest_matches_released_format(usip, drive, tmp_path, command):
    np.save(tmp_path / "scan.npy", points := drive[0].points[::40])
    usip(*command.split(), tmp_path / "scan.npy", tmp_path / "result.npz")
    settings = json.dumps(get_released_settings(command))
    content = f"{settings}{points.shape} {zlib.crc32(points.tobytes())};"
    expected = f"usip-{hashlib.sha256(content.encode()).hexdigest()[:20]}"
    assert expected.encode() in (tmp_path / "result.npz").read_bytes()
