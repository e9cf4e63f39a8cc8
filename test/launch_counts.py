"""Counts a stage's GPU kernel launches on meta tensors. As a script, it lists them by function.

Each Triton launch and each torch operation that writes memory counts once. torch runs a few
operations, such as a sort, as several kernels, so a profiler counts somewhat more.
"""

import sys
from collections import Counter
from unittest import mock

import torch
from meta_steps import build_meta_steps
from torch.utils._python_dispatch import TorchDispatchMode

from usip_core.ops.dispatch import enable_fixed_shapes

_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "scalar_tensor", "lift_fresh", "resize_")


class LaunchCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_metadata = function.is_view or torch.Tag.inplace_view in function.tags
        if not is_metadata and not function.__name__.startswith(_ALLOCATIONS):
            self.count_launch()
        return function(*args, **(kwargs or {}))

    def count_launch(self, *_, **__):
        frame = sys._getframe()
        while not frame.f_globals["__name__"].startswith("usip_core."):
            frame = frame.f_back
        self.counts[f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"] += 1


def count_launches(step):
    """Return the launches of the second call of `step`, by the function that issues them."""
    counter = LaunchCounter()
    launcher = "triton.runtime.jit.KernelInterface.__getitem__"
    # Unlike inference mode, no_grad splits composite operations into those that run.
    with torch.no_grad(), enable_fixed_shapes(), mock.patch(launcher) as get_launcher:
        step()
        get_launcher.return_value = counter.count_launch
        with counter:
            step()
    return counter.counts


if __name__ == "__main__":
    for stage, step in build_meta_steps().items():
        if stage in (sys.argv[1:] or [stage]):
            counts = count_launches(step)
            print(f"{stage}: {counts.total()}")
            print(*(f"{count:7} {name}" for name, count in counts.most_common()), sep="\n")
