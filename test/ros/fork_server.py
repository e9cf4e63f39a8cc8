"""The fork server imports this module once, and every forked node inherits what it loads."""

import torch

import usip_ros.host.node_group
import usip_ros.host.scan_host  # noqa: F401
from usip_core import Detector, Tracker
from usip_core.pipeline.graph import warm_up_stages
from usip_core.pipeline.stages import create_stages
from usip_core.runtime.memory import freeze_allocations

torch.set_num_threads(1)  # a fork does not inherit OpenMP's threads
with freeze_allocations():
    warm_up_stages(create_stages([Detector(device="cpu"), Tracker(device="cpu")]))
