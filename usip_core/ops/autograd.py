"""Differentiable segment maxima. The gradient goes to the first row that holds each maximum."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel


class GpuSegmentMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segment: Tensor, count: int) -> Tensor:
        if not rows.numel():
            return rows.new_zeros(count, rows.shape[1])
        maxima = cuda_ext.get_backend().segment_max(rows.contiguous(), segment.contiguous(), count)
        maxima = maxima.nan_to_num(neginf=0.0).to(rows.dtype)
        ctx.save_for_backward(rows, segment, maxima)
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, segment, maxima = ctx.saved_tensors
        indices = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows)
        candidates = indices.where(rows == maxima[segment], len(rows))
        argmax = torch.full_like(maxima, len(rows), dtype=torch.long)
        argmax.scatter_reduce_(0, segment[:, None].expand_as(rows), candidates, "amin")
        return gradient[segment].where(argmax[segment] == indices, 0), None, None


class CpuSegmentMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segment: Indices, count: int) -> Tensor:
        maxima = np.full((count, rows.shape[1]), -np.inf, np.float32)
        ctx.argmax, ctx.row_count = np.full(maxima.shape, -1, np.int32), len(rows)
        _reduce_argmax(as_float32(rows.detach().numpy()), segment, maxima, ctx.argmax)
        return torch.from_numpy(np.where(ctx.argmax < 0, np.float32(0), maxima))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        row_gradient = torch.zeros(ctx.row_count, gradient.shape[1])
        _scatter_gradient(as_float32(gradient.numpy()), ctx.argmax, row_gradient.numpy())
        return row_gradient, None, None


@kernel
def _reduce_argmax(rows: Floats, segment: Indices, maxima: Floats, argmax: Indices) -> None:
    for i in range(len(rows)):
        row, best, best_index = rows[i], maxima[segment[i]], argmax[segment[i]]
        for c in range(len(row)):
            is_larger = row[c] > best[c]
            best_index[c] = np.int32(i) if is_larger else best_index[c]
            best[c] = row[c] if is_larger else best[c]


@kernel
def _scatter_gradient(gradient: Floats, argmax: Indices, row_gradient: Floats) -> None:
    for s in range(len(gradient)):
        for c in range(gradient.shape[1]):
            if argmax[s, c] >= 0:
                row_gradient[argmax[s, c], c] = gradient[s, c]
