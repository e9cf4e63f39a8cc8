"""Extension of a trained object model: by a user's classes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from usip_core.arrays import Floats
from usip_core.datasets.boxes import KNOWN_LABELS, LabeledBoxes
from usip_core.errors import InputError, logger
from usip_core.objects.config import VehicleConfig
from usip_core.objects.network import VehicleNetwork
from usip_core.training.config import OBJECT_THRESHOLDS as THRESHOLDS

_MAX_CLASS_COUNT = 64
_LOG_SIZE_MARGIN = 0.1


def add_new_classes(config: VehicleConfig, scans: Iterable[LabeledBoxes]) -> VehicleConfig:
    """Return `config` with each unknown label of `scans` in the class group that fits its size."""
    sizes: defaultdict[str, list[Floats]] = defaultdict(list)
    for scan in scans:
        for label, box in zip(scan.labels.tolist(), scan.boxes, strict=True):
            if label not in KNOWN_LABELS and label not in config.labels:
                sizes[label].append(box[3:6])
    if (count := len(config.labels) + len(sizes)) > _MAX_CLASS_COUNT:
        raise InputError(f"the labels name {count} classes, and the limit is {_MAX_CLASS_COUNT}")
    for label in sorted(sizes):
        is_small = np.median(sizes[label], axis=0)[:2].max() <= THRESHOLDS.max_person_group_length
        name = "person" if is_small and config.finds_people else "vehicle"
        group = getattr(config, name)
        log_sizes = np.log(np.quantile(sizes[label], [0.05, 0.95], axis=0) / group.typical_size)
        low = min(group.log_size_limits[0], log_sizes.min() - _LOG_SIZE_MARGIN)
        high = max(group.log_size_limits[1], log_sizes.max() + _LOG_SIZE_MARGIN)
        limits = np.clip([low, high], -5, 5).tolist()
        overrides = {"extra_labels": [*group.extra_labels, label], "log_size_limits": limits}
        config = config.replace_fields({name: overrides})
        logger.warning(f"the label '{label}' becomes a new class, with {len(sizes[label])} boxes")
    return config


def load_extended_network(network: VehicleNetwork, stored: Mapping[str, Tensor]) -> None:
    """Load `stored` into a `network` that may have more classes or more person subcells.

    The added outputs start without effect. Raise RuntimeError if anything else differs.
    """
    current, tensors = network.state_dict(), dict(stored)
    for name in stored.keys() & current.keys():
        old, new = stored[name], current[name].clone()
        if not old.ndim or len(old) >= len(new) or old.shape[1:] != new.shape[1:]:
            continue
        if "box_head.labels." in name:
            new[: len(old)], new[len(old) :] = old, (old.min() if old.ndim == 1 else 0)
            tensors[name] = new
        elif name.startswith("proposer.people_head.1."):
            tensors[name] = old[np.arange(len(new)) % len(old)]
    network.load_state_dict(tensors)
