"""Point-in-box queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import load_points

_BLOCK = 2048


def first_box(points: Tensor, boxes: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    box_indices = torch.empty(len(points), dtype=torch.int32, device=points.device)
    sizes = box_indices.new_zeros(len(boxes), dtype=torch.long)
    grid = (triton.cdiv(len(points), _BLOCK),)
    _assign_boxes[grid](
        points, boxes, box_indices, sizes, *points.shape, len(boxes), margin, _BLOCK
    )
    return box_indices, sizes


def sample_boxes(
    points: Tensor, inner: Tensor, outer: Tensor, count: int, quota: int
) -> tuple[Tensor, Tensor]:
    out = torch.zeros((len(inner), count), dtype=torch.long, device=points.device)
    counts = out.new_empty(len(inner), 2)
    arguments = points, inner, outer, out, counts, *points.shape, count, quota, _BLOCK
    _sample_boxes[(len(inner),)](*arguments, num_warps=8)
    return out, counts


@triton.jit
def _is_inside(xs, ys, zs, box, margin):
    x, y, z = xs - tl.load(box), ys - tl.load(box + 1), zs - tl.load(box + 2)
    cos, sin = tl.cos(tl.load(box + 6)), tl.sin(tl.load(box + 6))
    return (
        (tl.abs(cos * x + sin * y) <= tl.load(box + 3) / 2 + margin)
        & (tl.abs(cos * y - sin * x) <= tl.load(box + 4) / 2 + margin)
        & (tl.abs(z) <= tl.load(box + 5) / 2 + margin)
    )


@triton.jit
def _assign_boxes(
    points, boxes, box_indices, sizes, count, width, box_count, margin, BLOCK: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    xs, ys, zs = load_points(points, rows, count, width)
    box_index = tl.full([BLOCK], -1, tl.int32)
    for box in range(box_count):
        inside = _is_inside(xs, ys, zs, boxes + 7 * box, margin)
        box_index = tl.where(inside & (box_index < 0), box, box_index)
        size = tl.sum(inside.to(tl.int32), axis=0)
        tl.atomic_add(sizes + box, size.to(tl.int64), size > 0, sem="relaxed")
    tl.store(box_indices + rows, box_index, rows < count)


@triton.jit
def _test_boxes(points, rows, size, width, inner, outer):
    xs, ys, zs = load_points(points, rows, size, width)
    is_outer = _is_inside(xs, ys, zs, outer, 0.0)
    is_inner = is_outer & _is_inside(xs, ys, zs, inner, 0.0)
    return is_inner.to(tl.int32), (is_outer & ~is_inner).to(tl.int32)


@triton.jit
def _take_rows(out, rows, is_member, offset, total, size):
    """Store this block's part of an even sample, and return the running count of members."""
    rank = (offset + tl.cumsum(is_member, axis=0)).to(tl.int64)
    slot = rank * size // tl.maximum(total, 1)
    is_chosen = (is_member > 0) & (slot > (rank - 1) * size // tl.maximum(total, 1))
    tl.store(out + slot - 1, rows, is_chosen)
    return offset + tl.sum(is_member, axis=0)


@triton.jit
def _sample_boxes(
    points, inner, outer, out, counts, size, width, count, quota, BLOCK: tl.constexpr
):
    box = tl.program_id(0)
    inner, outer, out = inner + 7 * box, outer + 7 * box, out + box * count
    inner_counts, shell_counts = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, size, BLOCK):
        is_inner, is_shell = _test_boxes(
            points, start + tl.arange(0, BLOCK), size, width, inner, outer
        )
        inner_counts += is_inner
        shell_counts += is_shell
    inner_sum, shell_sum = tl.sum(inner_counts, axis=0), tl.sum(shell_counts, axis=0)
    n_inner = tl.minimum(inner_sum, quota)
    n_shell = tl.minimum(shell_sum, count - n_inner)
    tl.store(counts + 2 * box, n_inner)
    tl.store(counts + 2 * box + 1, n_inner + n_shell)

    inner_seen, shell_seen = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, size, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        is_inner, is_shell = _test_boxes(points, rows, size, width, inner, outer)
        if tl.max(is_inner + is_shell, axis=0) > 0:
            inner_seen = _take_rows(out, rows, is_inner, inner_seen, inner_sum, n_inner)
            shell_seen = _take_rows(out + n_inner, rows, is_shell, shell_seen, shell_sum, n_shell)
