"""Row gathers and per-segment reductions. (N,) `segment` holds each row's segment index."""

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, Mask, as_checked_indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import is_cpu_float32, is_on_gpu, operation
from usip_core.ops.lazy_torch import Tensor, torch

_EMPTY_BITS = -(2**15)


@cuda_ext.define_kernel
def _segment_mean(rows: Tensor, segment: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values = torch.nn.functional.pad(rows.double(), (0, 1), value=1.0)
    values = values.where(~rows[:, :1].isnan(), 0)
    sums = values.new_zeros(count, values.shape[1]).index_add_(0, segment, values)
    return (sums[:, :-1] / sums[:, -1:]).float(), sums[:, -1].long()


@operation(_segment_mean)
def compute_segment_mean(rows: Floats, segment: Indices, count: int) -> tuple[Floats, Indices]:
    """Return (count, C) means of (N, C) `rows`, NaN for an empty segment, and (count,) sizes."""
    sizes = np.bincount(segment, minlength=count)
    sums = np.stack([np.bincount(segment, column, count) for column in rows.T], axis=1)
    return (sums / np.where(sizes > 0, sizes, np.nan)[:, None]).astype(np.float32), sizes


def _count_per_segment_gpu(segment: Tensor, count: int) -> Tensor:
    return segment.new_zeros(count).index_add_(0, segment, torch.ones_like(segment)).long()


@operation(_count_per_segment_gpu)
def count_per_segment(segment: Indices, count: int) -> Indices:
    """Return the (count,) number of rows in each segment."""
    return np.bincount(segment, minlength=count)


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]` for (N, C) `rows`. Differentiable."""
    if is_on_gpu(rows) or rows.requires_grad or not len(index):
        return rows.index_select(0, index)
    # NumPy copies short rows faster. It has no bfloat16, so that is viewed as int16.
    if rows.dtype == torch.bfloat16:
        return take_rows(rows.view(torch.int16), index).view(torch.bfloat16)
    return torch.from_numpy(rows.numpy().take(index.numpy(), axis=0))


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Return (B, ..., C) `rows[b, index[b, ...]]` for (B, N, C) `rows`. Differentiable."""
    batch_size, count, width = rows.shape
    if batch_size > 1:
        starts = torch.arange(0, batch_size * count, count, device=rows.device)
        index = index + starts.view(-1, *[1] * (index.ndim - 1))
    return take_rows(rows.reshape(-1, width), index.flatten()).view(*index.shape, width)


def compute_segment_max(rows: Tensor, segment: Tensor, count: int) -> Tensor:
    """Return (count, C) maxima of (N, C) `rows`, 0 for an empty segment. Differentiable."""
    from usip_core.ops import autograd

    if is_on_gpu(rows):
        return autograd.GpuSegmentMax.apply(rows, segment, count)
    indices = as_checked_indices(segment.numpy(), len(rows), count)
    if rows.dtype == torch.bfloat16 and not rows.requires_grad:
        bits = np.full((count, rows.shape[1]), _EMPTY_BITS, np.int16)
        _reduce_max_bfloat16(rows.contiguous().view(torch.int16).numpy(), indices, bits)
        return torch.from_numpy(bits).view(torch.bfloat16)
    if is_cpu_float32(rows) and not rows.shape[1] % simd.WIDTH:
        maxima = np.zeros((count, rows.shape[1]), np.float32)
        _reduce_max_simd(as_float32(rows.numpy()), indices, np.zeros(count, bool), maxima)
        return torch.from_numpy(maxima)
    return autograd.CpuSegmentMax.apply(rows.float(), indices, count).to(rows.dtype)


def compute_group_max(rows: Tensor, size: int) -> Tensor:
    """Return the (N / size, C) maxima over each `size` consecutive rows. Differentiable."""
    if size == 1:
        return rows
    if is_on_gpu(rows):
        return rows.view(-1, size, rows.shape[1]).amax(dim=1)
    # torch's amax is slower on a CPU, especially in bfloat16 and in the backward pass.
    segment = torch.from_numpy(np.arange(len(rows) // size).repeat(size))
    return compute_segment_max(rows, segment, len(rows) // size)


@kernel
def _reduce_max_simd(rows: Floats, segment: Indices, is_visited: Mask, maxima: Floats) -> None:
    width = rows.shape[1]
    for i in range(len(rows)):
        start, is_first = segment[i] * width, not is_visited[segment[i]]
        for column in range(0, width, simd.WIDTH):
            values = simd.load(rows, i * width + column)
            values = values if is_first else simd.maximum(values, simd.load(maxima, start + column))
            simd.store(maxima, start + column, values)
        is_visited[segment[i]] = True


@subroutine
def _to_sortable(bits: np.int16) -> np.int16:
    """Flip a negative float's bits, so that the integers sort like the floats. Self-inverse."""
    return np.int16(bits ^ ((bits >> 15) & 0x7FFF))


@kernel
def _reduce_max_bfloat16(rows: Indices, segment: Indices, maxima: Indices) -> None:
    """numba has no bfloat16, so `rows` and `maxima` are int16 views."""
    for i in range(len(rows)):
        m = np.uint64(segment[i])
        for c in range(rows.shape[1]):
            maxima[m, c] = max(maxima[m, c], _to_sortable(rows[i, c]))
    flat = maxima.reshape(-1)
    for i in range(len(flat)):
        flat[i] = 0 if flat[i] == _EMPTY_BITS else _to_sortable(flat[i])
