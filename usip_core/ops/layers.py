"""Fused network layers for CPU inference, where torch's would be limited by memory bandwidth."""

import math

import numpy as np

from usip_core.arrays import Floats, Indices, as_checked_indices, as_float32
from usip_core.jit import kernel
from usip_core.ops import simd
from usip_core.ops.dispatch import is_cpu_float32
from usip_core.ops.lazy_torch import Tensor, torch
from usip_core.ops.segments import gather_rows

_MAX_WEIGHT_COUNT = 1 << 16  # a larger matrix exceeds the CPU cache, and is left to torch
_LOG2_E = math.log2(math.e)
_NO_INDEX = np.zeros(0, np.int64)


def pack_weight_panels(weight: Tensor) -> Tensor | None:
    """Return (outputs, inputs) `weight` in `apply_linear`'s layout, or None if unsupported."""
    if len(weight) % simd.WIDTH or weight.numel() > _MAX_WEIGHT_COUNT:
        return None
    return weight.detach().view(-1, simd.WIDTH, weight.shape[1]).mT.contiguous()


def apply_linear(
    rows: Tensor, panels: Tensor, bias: Tensor, index: Tensor | None, relu: bool, group: int = 1
) -> Tensor:
    """Return (N / group, outputs): `rows @ weight.T + bias[index]`, max-pooled over `group` rows.

    With `index=None`, all rows get the same bias. (N, C) `rows` may omit the last inputs.
    """
    (count, depth), width, indices = rows.shape, bias.shape[-1], _NO_INDEX
    if index is not None:
        indices = as_checked_indices(index.numpy(), count, bias.shape[0])
    if depth > panels.shape[1] or width != simd.WIDTH * panels.shape[0] or count % group:
        raise ValueError(f"rows {rows.shape} and bias {bias.shape} do not fit {panels.shape}")
    outputs = np.empty((count // group, width), np.float32)
    arrays = as_float32(rows.numpy()), panels.numpy(), as_float32(bias.numpy()).reshape(-1)
    _apply_linear((*arrays, indices), 0.0 if relu else -np.inf, group, outputs)
    return torch.from_numpy(outputs)


def gather_neighborhoods(xyz: Tensor, features: Tensor, neighbors: Tensor) -> Tensor:
    """Return (B * M, K * (3 + C)) rows of each neighbor's offset and (B, N, C) `features`.

    (B, M, K) `neighbors` belong to the first M points of `xyz`. Differentiable in `features`.
    """
    if is_cpu_float32(features) and not features.shape[2] % simd.WIDTH:
        if features.shape[:2] != xyz.shape[:2]:
            raise IndexError(f"features {features.shape} do not match xyz {xyz.shape}")
        index = as_checked_indices(neighbors.numpy(), len(xyz), xyz.shape[1])
        rows = np.empty(index.size * (3 + features.shape[2]), np.float32)
        _gather_neighborhoods(as_float32(xyz.numpy()), as_float32(features.numpy()), index, rows)
        return torch.from_numpy(rows.reshape(-1, index.shape[2] * (3 + features.shape[2])))
    offsets = gather_rows(xyz, neighbors) - xyz[:, : neighbors.shape[1], None]
    parts = [offsets.to(features.dtype), gather_rows(features, neighbors)]
    return torch.cat(parts, dim=-1).flatten(2).flatten(0, 1)


def apply_channel_attention(rows: Tensor) -> Tensor:
    """Return (B, T, C) `rows` after self-attention across channels. Differentiable."""
    if not is_cpu_float32(rows) or rows.shape[2] % simd.WIDTH:
        return rows @ torch.softmax((rows.mT / rows.shape[1]) @ rows, dim=-1).mT
    outputs, weights = np.empty(rows.shape, "f4"), np.empty((rows.shape[2], simd.WIDTH), "f4")
    _apply_channel_attention(as_float32(rows.numpy()), weights, outputs)
    return torch.from_numpy(outputs)


@kernel
def _apply_linear(inputs: tuple, min_output: float, group: int, outputs: Floats) -> None:
    """Four rows at a time keep accumulators in eight of AVX's sixteen registers."""
    rows, panels, bias, index = inputs
    (count, depth), width, low = rows.shape, outputs.shape[1], simd.splat(min_output)
    i0, output, last = 0, 0, (count if group == 1 else group) - 1
    while i0 < count:
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        for column in range(0, width, simd.WIDTH):
            if len(index):
                s0 = simd.load(bias, index[i0] * width + column)
                s1 = simd.load(bias, index[i1] * width + column)
                s2 = simd.load(bias, index[i2] * width + column)
                s3 = simd.load(bias, index[i3] * width + column)
            else:
                s0 = s1 = s2 = s3 = simd.load(bias, column)
            for k in range(depth):
                weights = simd.load(panels, column * panels.shape[1] + k * simd.WIDTH)
                s0 = s0 + simd.load_splat(rows, i0 * depth + k) * weights
                s1 = s1 + simd.load_splat(rows, i1 * depth + k) * weights
                s2 = s2 + simd.load_splat(rows, i2 * depth + k) * weights
                s3 = s3 + simd.load_splat(rows, i3 * depth + k) * weights
            if group > 1:
                pooled = low if i0 == last + 1 - group else simd.load(outputs, output + column)
                s0 = simd.maximum(simd.maximum(s0, s1), simd.maximum(s2, s3))
                simd.store(outputs, output + column, simd.maximum(pooled, s0))
                continue
            simd.store(outputs, i0 * width + column, simd.maximum(low, s0))
            simd.store(outputs, i1 * width + column, simd.maximum(low, s1))
            simd.store(outputs, i2 * width + column, simd.maximum(low, s2))
            simd.store(outputs, i3 * width + column, simd.maximum(low, s3))
        i0 = i3 + 1
        if i3 == last:
            output, last = output + width, last + group


@kernel
def _gather_neighborhoods(xyz: Floats, features: Floats, index: Indices, output: Floats) -> None:
    (batch_size, count, neighbor_count), width, start = index.shape, features.shape[2], 0
    for b in range(batch_size):
        for i in range(count):
            for k in range(neighbor_count):
                j = index[b, i, k]
                for axis in range(3):
                    output[start + axis] = xyz[b, j, axis] - xyz[b, i, axis]
                for column in range(0, width, simd.WIDTH):
                    values = simd.load(features, (b * xyz.shape[1] + j) * width + column)
                    simd.store(output, start + 3 + column, values)
                start += 3 + width


@kernel
def _apply_channel_attention(rows: Floats, weights: Floats, outputs: Floats) -> None:
    """Each SIMD element holds one channel, so that the softmax needs no horizontal sum."""
    batch_size, count, width = rows.shape
    zero, scale = simd.splat(0), simd.splat(_LOG2_E / count)
    for b in range(batch_size):
        start = b * count * width
        for column in range(0, width, simd.WIDTH):
            max_logit = simd.splat(-np.inf)
            for key in range(0, width, 2):
                even = odd = zero
                for row in range(start, start + count * width, width):
                    query = simd.load(rows, row + column)
                    even = even + simd.load_splat(rows, row + key) * query
                    odd = odd + simd.load_splat(rows, row + key + 1) * query
                simd.store(weights, key * simd.WIDTH, even)
                simd.store(weights, (key + 1) * simd.WIDTH, odd)
                max_logit = simd.maximum(max_logit, simd.maximum(even, odd))
            total = zero
            for slot in range(0, weights.size, simd.WIDTH):
                weight = simd.exp2((simd.load(weights, slot) - max_logit) * scale)
                simd.store(weights, slot, weight)
                total = total + weight
            for row in range(start, start + count * width, width):
                even = odd = zero
                for key in range(0, width, 2):
                    slot, next_slot = key * simd.WIDTH, (key + 1) * simd.WIDTH
                    even = even + simd.load_splat(rows, row + key) * simd.load(weights, slot)
                    odd = odd + simd.load_splat(rows, row + key + 1) * simd.load(weights, next_slot)
                simd.store(outputs, row + column, (even + odd) / total)
