"""The score that selects object weights: average precision on held-out scans."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.datasets.boxes import LabeledBoxes, SectorView
from usip_core.evaluation.average_precision import BoxDetections, score_boxes, stack_detections
from usip_core.evaluation.config import THRESHOLDS
from usip_core.objects.detector import build_objects
from usip_core.objects.inference import DetectionQuery, DetectionTensors, infer_objects
from usip_core.objects.network import VehicleNetwork
from usip_core.preprocessing.preprocessed_scan import LevelCloud, make_level_cloud
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.training.object_pools import SourcePools
from usip_core.training.object_scenes import SceneGenerator

type ValidationScan = tuple[Floats, LabeledBoxes]  # (N, 3) points in the level frame


def simulate_validation_scans(
    pools: SourcePools, generator: SceneGenerator, count: int
) -> Iterator[ValidationScan]:
    """Yield `count` scans of `pools` with pasted actors, and their exact boxes."""
    rng, view = np.random.default_rng(0), SectorView()
    for _ in range(count):
        points, objects = generator.paste_actors(pools.sample_source(rng), rng)
        boxes, labels = np.array([o.box for o in objects]), np.array([o.label for o in objects])
        is_evaluated = view.select_evaluated_boxes(
            boxes, ops.assign_points_to_boxes(points, boxes, 0.0)[1]
        )
        yield points, LabeledBoxes(labels, labels, boxes, is_evaluated, view)


def detect_boxes(network: VehicleNetwork, points: Floats) -> BoxDetections:
    """Return what `network`, in eval mode on any device, detects in (N, 3) level `points`."""
    device, min_score = next(network.parameters()).device, THRESHOLDS.min_ranked_score
    cloud = make_level_cloud(torch.from_numpy(points), 1.0, network.config.input_range)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        cloud = LevelCloud(*(tensor.to(device) for tensor in cloud))
        tensors = infer_objects(network, cloud, DetectionQuery(min_score, min_score))
    tensors = DetectionTensors(*(tensor.cpu() for tensor in tensors))
    objects = build_objects(tensors, SensorFrame(), network.config.labels)
    return stack_detections(objects, [len(item.indices) for item in objects])


def compute_validation_scores(
    samples: Sequence[tuple[BoxDetections, LabeledBoxes]],
) -> dict[str, float]:
    """Return each class's AP in percent, averaged over its two IoU thresholds, and their mean."""
    table = score_boxes(samples, THRESHOLDS.min_ranked_score)["average precision"]
    rows = {label: row for label, row in table.items() if " to " not in label}
    scores = {
        f"{label} AP": float(np.mean([value for key, value in row.items() if key.startswith("AP")]))
        for label, row in rows.items()
    }
    # The root keeps a class with a few boxes from deciding, and cars from deciding alone.
    weights = np.sqrt([row["boxes"] for row in rows.values()])
    return {"AP": float(weights @ list(scores.values()) / max(weights.sum(), 1)), **scores}
