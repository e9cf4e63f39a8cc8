"""Device capabilities and errors."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator

import torch

import cuda_ext
from usip_core.config import DEVICES
from usip_core.errors import InputError

CPU = torch.device("cpu")
GPU = torch.device("cuda")

# On a Jetson, torch reports exhausted memory as a failed NVML assertion (pytorch issue 185240).
# Another thread's use of CUDA can invalidate a graph capture.
_TRANSIENT_ERRORS = re.compile("out of memory|NVML_SUCCESS|_ALLOC_FAILED|captur", re.IGNORECASE)


@contextlib.contextmanager
def enter_inference_mode() -> Iterator[None]:
    """Disable gradients, and any autocast that the caller has enabled."""
    with torch.inference_mode(), contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def check_device(name: str) -> None:
    """Raise InputError if the device `name` is unknown or unavailable."""
    if name not in DEVICES:
        raise InputError(f"device must be one of {', '.join(DEVICES)}, got {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda' but torch finds no usable GPU; use 'cpu' or 'auto'")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def find_missing_kernel_dependency() -> str:
    """Return why the Triton kernels cannot run, or an empty string."""
    if not cuda_ext.HAS_TRITON:
        return "Triton is not installed"
    has_compiler = any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang")))
    return "" if has_compiler else "Triton finds no C compiler; install gcc and python3-dev"


def is_transient_gpu_error(error: RuntimeError) -> bool:
    """Return whether the GPU is likely to work again for the next scan."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_TRANSIENT_ERRORS.search(str(error)))
