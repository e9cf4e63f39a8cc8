"""Runs an inference function on the requested device, with the CPU as a fallback."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import cuda_ext
from cuda_ext import plain
from usip_core import ops
from usip_core.arrays import Floats
from usip_core.errors import InputError, format_error, logger
from usip_core.runtime.config import THRESHOLDS
from usip_core.runtime.cuda_graphs import release_graphs, wrap_in_cuda_graph
from usip_core.runtime.device import (
    CPU,
    GPU,
    check_device,
    enter_inference_mode,
    find_missing_kernel_dependency,
    has_fast_bfloat16,
    is_transient_gpu_error,
)

type MakeInputs[Inputs] = Callable[[torch.device], Inputs]


class DeviceSelfTest[Inputs, Limits, Outputs](NamedTuple):
    """A built-in test case, for which the GPU must agree with the CPU."""

    make_inputs: MakeInputs[Inputs]
    limits: Limits
    get_landmarks: Callable[[Outputs], Floats]  # returns (K, 3) m, best first


class DeviceFunction[Inputs: tuple[Tensor, ...], Limits: Hashable, Outputs]:
    """A thread-safe function of inputs and limits on `device`; `device_choice` is the reason.

    make_function: returns the function for a device, with its own copies of the networks.
    has_fixed_shapes: whether no step reads a size on the host, which allows a CUDA graph.
    """

    def __init__(
        self,
        make_function: Callable[[torch.device], Callable[[Inputs, Limits], Outputs]],
        device: str,
        self_test: DeviceSelfTest[Inputs, Limits, Outputs],
        has_fixed_shapes: bool = True,
    ) -> None:
        check_device(device)
        self._make_function, self._uses_graph = make_function, has_fixed_shapes
        self.device, self._functions = CPU, {CPU: make_function(CPU)}
        self._backend: Any = None
        if device == "cpu":
            self.device_choice = "running on the CPU, as requested"
        elif not torch.cuda.is_available():
            self.device_choice = "running on the CPU: torch finds no GPU"
        elif not (failure := self._test_gpu(self_test, is_required=device == "cuda")):
            self.device, self.device_choice = GPU, "running on the GPU, which agrees with the CPU"
        elif device == "cuda":
            raise InputError(f"device is 'cuda' but the GPU is not usable: {failure}")
        else:
            self.device_choice = f"running on the CPU, as the GPU is not usable: {failure}"
            logger.warning(self.device_choice)

    def __call__(self, make_inputs: MakeInputs[Inputs], limits: Limits) -> Outputs:
        """Return the outputs, on the CPU. A fallback to the CPU calls `make_inputs` again."""
        try:
            return self._run_on(self.device, make_inputs, limits)
        except RuntimeError as error:
            if self.device == CPU or not is_transient_gpu_error(error):
                raise
            logger.warning(f"this scan runs on the CPU; GPU error: {format_error(error, 120)}")
        # Inside the except block, the traceback still references GPU tensors.
        release_graphs()
        return self._run_on(CPU, make_inputs, limits)

    @enter_inference_mode()
    def _run_on(self, device: torch.device, inputs: MakeInputs[Inputs], limits: Limits) -> Outputs:
        if device == CPU:
            return self._functions[CPU](inputs(CPU), limits)
        with cuda_ext.select_backend(self._backend or cuda_ext.get_backend()):
            outputs: Any = self._functions[device](inputs(device), limits)
        return outputs and outputs._make(tensor.cpu() for tensor in outputs)

    def _create_gpu_function(self) -> None:
        function = self._make_function(GPU)
        if self._uses_graph:
            function = wrap_in_cuda_graph(function, GPU, to_host=True)
        self._functions[GPU] = function

    def _test_gpu(self, test: DeviceSelfTest[Inputs, Limits, Outputs], is_required: bool) -> str:
        """Return why the GPU is not usable, or an empty string."""
        if missing := find_missing_kernel_dependency():
            # Without the kernels a scan takes about 24,000 launches, and is slower than on a CPU.
            if not is_required:
                return missing
            logger.warning(f"{missing}; falling back to plain torch, possibly slower than the CPU")
            self._backend = plain
        try:
            self._create_gpu_function()
            expected = test.get_landmarks(self._run_on(CPU, test.make_inputs, test.limits))
            actual = test.get_landmarks(self._run_on(GPU, test.make_inputs, test.limits))
        except Exception as error:  # drivers, Triton and its compilers raise unrelated types
            return f"{type(error).__name__}: {format_error(error)}"
        is_consistent = measure_agreement(expected, actual) >= THRESHOLDS.min_agreement
        return "" if is_consistent else "its result on a built-in scan differs from the CPU's"


def copy_to_device[Network: nn.Module](
    network: Network, device: torch.device, in_bfloat16: bool = False
) -> Network:
    """Return a copy of `network` on `device`. It stays float32 if bfloat16 is slow there."""
    network_copy: Any = copy.deepcopy(network)
    if in_bfloat16 and has_fast_bfloat16(device):
        network_copy.lower_precision(torch.bfloat16)
    return network_copy.to(device)


def measure_agreement(a: Floats, b: Floats) -> float:
    """Return the fraction of the best of two sorted (K, 3) landmark sets that the other has."""
    # The search covers all of the other set, since rounding reorders landmarks of similar rank.
    count, compute_distances = THRESHOLDS.landmark_count, ops.compute_nearest_distances
    distances = np.r_[compute_distances(a[:count], b), compute_distances(b[:count], a)]
    return float(np.mean(distances < THRESHOLDS.max_landmark_distance)) if len(distances) else 1.0
