"""Dispatch between an operation's CPU and GPU implementations, and the fixed-shape mode.

In fixed-shape mode, operations fill dropped rows with NaN and pad index lists with -1. Every GPU
implementation ignores such rows.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol, overload

import numpy as np

from usip_core.ops.lazy_torch import Tensor, torch

_is_emulating = contextvars.ContextVar("is_emulating", default=False)
_has_fixed_shapes = contextvars.ContextVar("has_fixed_shapes", default=False)


@contextlib.contextmanager
def _set_flag(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def enable_fixed_shapes() -> contextlib.AbstractContextManager[None]:
    """Return a context in which no shape depends on the data, as a CUDA graph requires."""
    return _set_flag(_has_fixed_shapes)


def emulate_gpu() -> contextlib.AbstractContextManager[None]:
    """Return a context in which CPU tensors use the GPU implementations, for testing."""
    return _set_flag(_is_emulating)


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is dispatched to the GPU implementations."""
    return not tensor.is_cpu or _is_emulating.get()


def is_cpu_float32(tensor: Tensor) -> bool:
    """Return whether `tensor` is float32, is on the CPU and requires no gradient."""
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad
    return is_plain and not _is_emulating.get()


class Operation[**ArrayParams, ArrayResult, **TensorParams, TensorResult](Protocol):
    """A function that returns arrays for arrays and tensors for tensors."""

    @overload
    def __call__(self, *args: ArrayParams.args, **kwargs: ArrayParams.kwargs) -> ArrayResult: ...
    @overload
    def __call__(self, *args: TensorParams.args, **kwargs: TensorParams.kwargs) -> TensorResult: ...


class _Decorator[**TensorParams, TensorResult](Protocol):
    def __call__[**ArrayParams, ArrayResult](
        self, cpu_function: Callable[ArrayParams, ArrayResult], /
    ) -> Operation[ArrayParams, ArrayResult, TensorParams, TensorResult]: ...


def operation[**TensorParams, TensorResult](
    gpu_function: Callable[TensorParams, TensorResult],
) -> _Decorator[TensorParams, TensorResult]:
    """Return a decorator that makes a NumPy function accept tensors too, without gradients.

    If the first argument is on a GPU, `gpu_function` runs. It must have the same parameter names.
    """

    def wrap_function(cpu_function: Callable[..., Any]) -> Any:
        @functools.wraps(cpu_function)
        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            first = args[0] if args else next(iter(kwargs.values()))
            if isinstance(first, np.ndarray):
                return cpu_function(*args, **kwargs)
            if not first.is_cpu or _is_emulating.get():
                return _call_on_gpu(gpu_function, cpu_function, first.device, args, kwargs)
            return _call_with_arrays(cpu_function, args, kwargs)

        return dispatch_call

    return wrap_function


def _call_on_gpu(gpu_function: Any, cpu_function: Any, device: Any, args: Any, kwargs: Any) -> Any:
    if all(value.numel() for value in (*args, *kwargs.values()) if torch.is_tensor(value)):
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            return gpu_function(*args, **kwargs)
    # Only the CPU implementations handle empty input.
    result = _call_with_arrays(cpu_function, args, kwargs)
    return tuple(part.to(device) for part in result) if type(result) is tuple else result.to(device)


def _call_with_arrays(function: Any, args: Any, kwargs: Any) -> Any:
    """Return as CPU tensors the result of `function` for arrays in place of tensors."""
    tensor_types = torch.Tensor, torch.nn.Parameter
    # force=True costs four calls into torch, and a scan needs hundreds of these conversions.
    arrays = [
        value.numpy(force=value.requires_grad or not value.is_cpu)
        if type(value) in tensor_types
        else value
        for value in ((*args, *kwargs.values()) if kwargs else args)
    ]
    if kwargs:
        arrays, kwargs = arrays[: len(args)], dict(zip(kwargs, arrays[len(args) :], strict=True))
    result = function(*arrays, **kwargs)
    return (
        tuple(map(torch.from_numpy, result)) if type(result) is tuple else torch.from_numpy(result)
    )


def as_contiguous_float32(values: Tensor) -> Tensor:
    """Return `values` in the layout that the GPU kernels require for coordinates."""
    return values.float().contiguous()


def find_true_rows(mask: Tensor, multiple: int = 1) -> Tensor:
    """Return ascending indices that include every true row of (N,) `mask`; mask the others.

    Index 0 pads the length to a `multiple`, since bfloat16 layers are recompiled for each size.
    """
    if _has_fixed_shapes.get():
        return torch.arange(len(mask), device=mask.device)
    indices = mask.nonzero()[:, 0]
    return torch.nn.functional.pad(indices, (-len(indices) % multiple, 0))


def filter_rows(rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (M, C) rows of (N, C) `rows` where `mask` is true, and their (M,) indices."""
    indices = find_true_rows(mask)
    if _has_fixed_shapes.get():
        return rows.where(mask[:, None], math.nan), indices
    return rows.index_select(0, indices), indices


def remove_nan_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `filter_rows` does, for (N, C) `rows` whose dropped ones are already NaN."""
    if _has_fixed_shapes.get():
        return rows, torch.arange(len(rows), device=rows.device)
    return filter_rows(rows, ~rows[:, 0].isnan())


def select_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]` for (N, C) `rows`, with NaN where `index` is padding."""
    if _has_fixed_shapes.get():
        return rows[index].where(index[:, None] >= 0, math.nan)
    return rows.index_select(0, index)


def remove_padding_rows(rows: Tensor) -> Tensor:
    """Return (N, C) `rows` without those of NaN, or unchanged in fixed-shape mode."""
    return rows if _has_fixed_shapes.get() else rows[~rows[:, 0].isnan()]


def remove_padding(index: Tensor) -> Tensor:
    """Return `index` without its -1 entries, or unchanged in fixed-shape mode."""
    return index if _has_fixed_shapes.get() else index[index >= 0]
