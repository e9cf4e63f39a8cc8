"""Each stage's GPU work for one scan, on meta tensors, which have shapes but no values."""

import torch

from usip_core.completion.config import CompletionConfig
from usip_core.completion.hole_completer import HoleInputs, infer_hole
from usip_core.completion.network import ShapeNetwork
from usip_core.keypoints.config import DescriptorConfig, DetectorConfig, LocalConfig
from usip_core.keypoints.descriptor import DescriptorNetwork
from usip_core.keypoints.local_network import LocalNetwork
from usip_core.keypoints.models import infer_local_keypoints, infer_street_keypoints
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.selection import SelectionLimits
from usip_core.objects.config import VehicleConfig
from usip_core.objects.inference import DetectionQuery, infer_objects
from usip_core.objects.network import VehicleNetwork
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.runtime.weights import load_for_inference


def build_meta_steps():
    detector, descriptor, vehicles = (
        load_for_inference("default", kind, config, network)[0].to("meta")
        for kind, config, network in (
            ("detector", DetectorConfig(), DetectorNetwork),
            ("descriptor", DescriptorConfig(), DescriptorNetwork),
            ("vehicles", VehicleConfig(), VehicleNetwork),
        )
    )
    local = load_for_inference("default", "local", LocalConfig(), LocalNetwork)[0].to("meta")
    fast = load_for_inference("fast", "detector", DetectorConfig(), DetectorNetwork)[0].to("meta")
    scan = torch.empty(1 << 17, 3, device="meta")
    shapes = load_for_inference("default", "shapes", CompletionConfig(), ShapeNetwork)[0].to("meta")
    part = HoleInputs(scan[None, :512], scan[None, :1], scan[:1, 0].bool())
    return {
        "shape": lambda: infer_hole(shapes, part, 512),
        "keypoints": lambda: infer_street_keypoints(
            detector, descriptor, make_level_cloud(scan, 1, 60), SelectionLimits()
        ),
        "local": lambda: infer_local_keypoints(
            local, make_level_cloud(scan, 1, 60), SelectionLimits()
        ),
        "keypoints alone": lambda: infer_street_keypoints(
            detector, None, make_level_cloud(scan, 1, 60), SelectionLimits()
        ),
        "fast": lambda: infer_street_keypoints(
            fast, None, make_level_cloud(scan, 1, 60), SelectionLimits()
        ),
        "vehicles": lambda: infer_objects(
            vehicles, make_level_cloud(scan, 1, 60), DetectionQuery(0.5, 0.2, False)
        ),
    }
