"""Operations with one independent result for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import get_block_rows, load_points, store_points

_BLOCK = 512


def mask_by_range(points: Tensor, low: float, high: float) -> Tensor:
    out, grid = points.new_empty(len(points), 3), (triton.cdiv(len(points), _BLOCK),)
    _mask_by_range[grid](points, out, *points.shape, low, high, _BLOCK)
    return out


def mask_by_height(points: Tensor, heights: Tensor, low: float, high: float, far: float) -> Tensor:
    out, grid = points.new_empty(len(points), 4), (triton.cdiv(len(points), _BLOCK),)
    _mask_by_height[grid](points, heights, out, *points.shape, low, high, far, _BLOCK)
    return out


def even_rows(rows: Tensor, count: int) -> Tensor:
    ranks = (rows[:, 0] == rows[:, 0]).cumsum(dim=0)
    out = rows.new_empty(min(count, len(rows)), rows.shape[1])
    sizes = *rows.shape, len(out), len(rows).bit_length()
    _take_evenly[(triton.cdiv(len(out), _BLOCK),)](rows, ranks, out, *sizes, _BLOCK)
    return out


def local_points(points: Tensor, index: Tensor, origins: Tensor, yaws: Tensor) -> Tensor:
    points, origins = (
        rows if rows.stride(1) == 1 else rows.contiguous() for rows in (points, origins)
    )
    out, inputs = (
        points.new_empty(len(points), 3, dtype=torch.float32),
        (points, index, origins, yaws),
    )
    strides = (tensor.stride(0) for tensor in inputs)
    _to_local[(triton.cdiv(len(out), _BLOCK),)](*inputs, *strides, out, len(out), _BLOCK)
    return out


@triton.jit
def _mask_values(values, mask):
    return tl.where(mask, values, float("nan"))


@triton.jit
def _mask_by_range(points, out, count, width, low, high, BLOCK: tl.constexpr):
    rows = get_block_rows(BLOCK)
    x, y, z = load_points(points, rows, count, width)
    squared = x * x + y * y + z * z
    mask = (squared > low * low) & (squared <= high * high)
    x, y, z = _mask_values(x, mask), _mask_values(y, mask), _mask_values(z, mask)
    store_points(out, rows, x, y, z, rows < count)


@triton.jit
def _mask_by_height(points, heights, out, count, width, low, high, far, BLOCK: tl.constexpr):
    rows = get_block_rows(BLOCK)
    x, y, z = load_points(points, rows, count, width)
    height, is_far = tl.load(heights + rows, rows < count, 0.0), x * x + y * y > far * far
    mask = ((height > low) | (is_far & (height > -low))) & (height < high)
    x, y, z = _mask_values(x, mask), _mask_values(y, mask), _mask_values(z, mask)
    store_points(out, rows, x, y, z, rows < count, 4)
    tl.store(out + 4 * rows + 3, _mask_values(height, mask), rows < count)


@triton.jit
def _take_evenly(values, ranks, out, size, width, count, step_count, BLOCK: tl.constexpr):
    slots, total = get_block_rows(BLOCK), tl.load(ranks + size - 1)
    target = slots * total // tl.maximum(tl.minimum(total, count), 1) + 1
    # A binary search for the number of rows whose rank is below the target.
    rows = tl.zeros([BLOCK], tl.int32)
    step = tl.full([], 1, tl.int32) << step_count
    while step > 1:
        step = step >> 1
        is_below = tl.load(ranks + rows + step - 1, rows + step <= size, 2**31) < target
        rows = tl.where(is_below, rows + step, rows)
    for column in range(width):
        value = tl.load(values + rows * width + column, rows < size, float("nan"))
        tl.store(out + slots * width + column, value, slots < count)


@triton.jit
def _to_local(
    points, index, origins, yaws, point_stride, index_stride, origin_stride, yaw_stride, out, count,
    BLOCK: tl.constexpr,
):  # fmt: skip
    rows = get_block_rows(BLOCK)
    frames = tl.load(index + rows * index_stride, rows < count, 0)
    x, y, z = load_points(points, rows, count, point_stride)
    origin, yaw = origins + frames * origin_stride, tl.load(yaws + frames * yaw_stride)
    x, y, z = x - tl.load(origin), y - tl.load(origin + 1), z - tl.load(origin + 2)
    cos, sin = tl.cos(yaw.to(tl.float32)), tl.sin(yaw.to(tl.float32))
    store_points(out, rows, cos * x + sin * y, cos * y - sin * x, z, rows < count)
