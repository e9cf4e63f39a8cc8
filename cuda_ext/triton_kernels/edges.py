"""The local model's per-edge steps. A program handles a block of nodes, each with all its edges."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import INF, get_block_rows, load_points, store_points

_NODES = 8
_EDGES = 64


def edge_geometry(
    nodes: Tensor, vectors: Tensor, ends: Tensor, neighbors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (count, size), vector_count, width = neighbors.shape, vectors.shape[2], ends.shape[1] // 2
    outputs = [nodes.new_empty(count * size, n) for n in (3, 1 + 3 * vector_count, width)]
    inputs = nodes.contiguous(), vectors.contiguous(), ends.contiguous(), neighbors
    sizes = count * size, size, *neighbors.stride(), vector_count, width
    tile = map(triton.next_power_of_2, (vector_count, width))
    _describe_edges[(triton.cdiv(count * size, _EDGES),)](*inputs, *outputs, *sizes, *tile, _EDGES)
    return outputs[0].view(count, size, 3), outputs[1], outputs[2]


def edge_statistics(edges: Tensor, weights: Tensor, sum_count: int) -> tuple[Tensor, Tensor]:
    (count, size, depth), width = weights.shape, edges.shape[1]
    pooled, sums = edges.new_empty(count, 2 * width), edges.new_empty(count, depth, sum_count)
    tensors = edges.contiguous(), weights.contiguous(), pooled, sums
    tile = map(triton.next_power_of_2, (size, width))
    grid = (triton.cdiv(count, _NODES),)
    _pool_edges[grid](*tensors, count, size, width, depth, sum_count, *tile, _NODES)
    return pooled, sums


def member_features(points: Tensor, nodes: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    geometry, features = (nodes.new_empty(*members.shape, width) for width in (6, 10))
    tensors = points.contiguous(), nodes.contiguous(), members.contiguous(), geometry, features
    grid, tile = (triton.cdiv(len(nodes), _NODES),), triton.next_power_of_2(members.shape[1])
    _describe_members[grid](*tensors, *members.shape, tile, _NODES)
    return geometry, features


def corners(geometry: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    count, size, _ = geometry.shape
    shifts, conditioning = (geometry.new_empty(count, width) for width in (3, 4))
    tensors = geometry.contiguous(), weights.contiguous(), shifts, conditioning
    grid = (triton.cdiv(count, _NODES),)
    _solve_corners[grid](*tensors, count, size, triton.next_power_of_2(size), _NODES)
    return shifts, conditioning


def updated_vectors(vectors: Tensor, messages: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    count, _, width = vectors.shape
    outputs = torch.empty_like(vectors := vectors.contiguous()), vectors.new_empty(count, 2 * width)
    tensors = vectors, messages.contiguous(), updates.contiguous(), *outputs
    _update_vectors[(triton.cdiv(count * width, _EDGES),)](*tensors, count * width, width, _EDGES)
    return outputs


@triton.jit
def _load_vectors(vectors, offsets, width, mask):
    """Return x, y and z from an (M, 3, width) array."""
    x, y = tl.load(vectors + offsets, mask, 0.0), tl.load(vectors + offsets + width, mask, 0.0)
    return x, y, tl.load(vectors + offsets + 2 * width, mask, 0.0)


@triton.jit
def _clamp(values, low, high):
    """Unlike tl.minimum and tl.maximum, it keeps the NaN of a padding row."""
    return tl.where(values < low, low, tl.where(values > high, high, values))


@triton.jit
def _describe_edges(
    nodes, vectors, ends, neighbors, directions, invariants, sums,
    count, size, node_stride, slot_stride, vector_count, width,
    VECTORS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    edges = get_block_rows(BLOCK)
    is_edge, i = edges < count, edges // size
    j = tl.load(neighbors + i * node_stride + edges % size * slot_stride, is_edge, 0)
    xi, yi, zi = load_points(nodes, i, count // size)
    xj, yj, zj = load_points(nodes, j, count // size)
    x, y, z = xj - xi, yj - yi, zj - zi
    length = tl.sqrt(x * x + y * y + z * z + 0.01)
    x, y, z = x / length, y / length, z / length
    store_points(directions, edges, x, y, z, is_edge)
    rows = invariants + edges * (1 + 3 * vector_count)
    tl.store(rows, _clamp(length, 0.0, 6.0) - 1.5, is_edge)

    v = tl.arange(0, VECTORS)[None, :]
    mask, targets = is_edge[:, None] & (v < vector_count), rows[:, None] + 1 + v
    a, b, c = _load_vectors(vectors, 3 * vector_count * i[:, None] + v, vector_count, mask)
    d, e, f = _load_vectors(vectors, 3 * vector_count * j[:, None] + v, vector_count, mask)
    tl.store(targets, 2 * (a * x[:, None] + b * y[:, None] + c * z[:, None]), mask)
    tl.store(targets + vector_count, 2 * (d * x[:, None] + e * y[:, None] + f * z[:, None]), mask)
    tl.store(targets + 2 * vector_count, a * d + b * e + c * f, mask)

    columns = tl.arange(0, WIDTH)[None, :]
    is_column = is_edge[:, None] & (columns < width)
    receivers = tl.load(ends + 2 * width * i[:, None] + columns, is_column)
    senders = tl.load(ends + 2 * width * j[:, None] + width + columns, is_column)
    tl.store(sums + width * edges[:, None] + columns, receivers + senders, is_column)


@triton.jit
def _pool_edges(
    edges, weights, pooled, sums, count, size, width, depth, sum_count,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    nodes, columns = get_block_rows(BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    slots = tl.arange(0, SIZE)[None, :]
    rows, is_edge = nodes * size + slots, (nodes < count) & (slots < size)
    mask = is_edge[:, :, None] & (columns < width)[:, None, :]
    values = tl.load(edges + rows[:, :, None] * width + columns[:, None, :], mask, 0.0)
    targets, is_output = pooled + 2 * width * nodes + columns, (nodes < count) & (columns < width)
    tl.store(targets, tl.max(tl.where(mask, values, -INF), axis=1), is_output)
    tl.store(targets + width, tl.sum(values, axis=1) / size, is_output)
    for d in range(depth):
        total = tl.sum(values * tl.load(weights + rows * depth + d, is_edge, 0.0)[:, :, None], 1)
        offsets = (nodes * depth + d) * sum_count + columns
        tl.store(sums + offsets, total, is_output & (columns < sum_count))


@triton.jit
def _sum_members(values):
    return tl.sum(values, axis=1)[:, None]


@triton.jit
def _compute_moments(x, y, z, size):
    """Return each member's mean squared dot product with the members of its node."""
    squares = x * x * _sum_members(x * x) + y * y * _sum_members(y * y)
    products = x * y * _sum_members(x * y) + x * z * _sum_members(x * z)
    return (
        squares + z * z * _sum_members(z * z) + 2 * (products + y * z * _sum_members(y * z))
    ) / size


@triton.jit
def _describe_members(
    points, nodes, members, geometry, features, count, size,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    indices, slots = get_block_rows(BLOCK)[:, None], tl.arange(0, SIZE)[None, :]
    rows, mask = indices * size + slots, (indices < count) & (slots < size)
    sources = 9 * tl.load(members + rows, mask, 0)
    x, y, z = _load_vectors(points, sources, 1, mask)
    cx, cy, cz = _load_vectors(nodes, 3 * indices + 0 * slots, 1, mask)
    x, y, z = x - cx, y - cy, z - cz
    a, b, c = _load_vectors(points, sources + 3, 1, mask)
    store_points(geometry, rows, x, y, z, mask, 6)
    store_points(geometry + 3, rows, a, b, c, mask, 6)
    ma, mb, mc = _sum_members(a) / size, _sum_members(b) / size, _sum_members(c) / size
    alignment = (x * _sum_members(x) + y * _sum_members(y) + z * _sum_members(z)) / size
    targets = features + 10 * rows
    tl.store(targets, _clamp(2 * tl.sqrt(x * x + y * y + z * z) - 1.5, -2.0, 6.0), mask)
    tl.store(targets + 1, 3 * _clamp(a * x + b * y + c * z, -2.0, 2.0), mask)
    tl.store(targets + 2, 4 * _clamp(ma * x + mb * y + mc * z, -2.0, 2.0), mask)
    tl.store(targets + 3, 2 * (ma * a + mb * b + mc * c) - 1, mask)
    tl.store(targets + 4, 2 / (1 + tl.exp(-12 * alignment)) - 1, mask)
    tl.store(targets + 5, tl.log(tl.abs(_compute_moments(x, y, z, size)) + 0.02) / 2 + 1, mask)
    tl.store(targets + 6, 3 * _compute_moments(a, b, c, size) - 0.5, mask)
    u, v, w = _load_vectors(points, sources + 6, 1, mask)
    store_points(features + 7, rows, u, v, w, mask, 10)


@triton.jit
def _solve_corners(
    geometry, weights, shifts, conditioning, count, size, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    nodes, slots = get_block_rows(BLOCK)[:, None], tl.arange(0, SIZE)[None, :]
    rows, mask = nodes * size + slots, (nodes < count) & (slots < size)
    x, y, z = _load_vectors(geometry, 6 * rows, 1, mask)
    a, b, c = _load_vectors(geometry, 6 * rows + 3, 1, mask)
    plane, point = (
        tl.load(weights + 2 * rows, mask, 0.0),
        tl.load(weights + 2 * rows + 1, mask, 0.0),
    )
    u, v, w, distance = 20 * plane * a, 20 * plane * b, 20 * plane * c, a * x + b * y + c * z
    xx, yy, zz = _sum_members(u * a) + 1, _sum_members(v * b) + 1, _sum_members(w * c) + 1
    xy, xz, yz = _sum_members(u * b), _sum_members(u * c), _sum_members(v * c)
    rx, ry = _sum_members(u * distance + point * x), _sum_members(v * distance + point * y)
    rz = _sum_members(w * distance + point * z)
    # The adjugate of the symmetric matrix.
    ax, ay, az = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    axy, axz, ayz = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    determinant = xx * ax + xy * axy + xz * axz
    sx = (ax * rx + axy * ry + axz * rz) / determinant
    sy = (axy * rx + ay * ry + ayz * rz) / determinant
    sz = (axz * rx + ayz * ry + az * rz) / determinant
    store_points(shifts, nodes, sx, sy, sz, nodes < count)
    residual, targets = distance - a * sx - b * sy - c * sz, conditioning + 4 * nodes
    tl.store(targets, tl.log(determinant) / 3, nodes < count)
    tl.store(targets + 1, tl.log(xx + yy + zz - 2) / 3, nodes < count)
    tl.store(targets + 2, tl.log(ax + ay + az) / 3, nodes < count)
    tl.store(
        targets + 3, tl.log(_sum_members(plane * residual * residual) + 1e-4) / 3, nodes < count
    )


@triton.jit
def _update_vectors(vectors, messages, updates, out, invariants, count, width, BLOCK: tl.constexpr):
    indices = get_block_rows(BLOCK)
    nodes, columns, mask = indices // width, indices % width, indices < count
    offsets = 3 * width * nodes + columns
    x, y, z = _load_vectors(vectors, offsets, width, mask)
    a, b, c = _load_vectors(messages, offsets, width, mask)
    u, v, w = _load_vectors(updates, offsets, width, mask)
    targets = invariants + 2 * width * nodes + columns
    tl.store(targets, tl.sqrt(a * a + b * b + c * c + 1e-3), mask)
    tl.store(targets + width, u * x + v * y + w * z, mask)
    u, v, w = x + u, y + v, z + w
    length = tl.sqrt(u * u + v * v + w * w + 0.25)
    tl.store(out + offsets, tl.where(columns > 0, u / length, x), mask)
    tl.store(out + offsets + width, tl.where(columns > 0, v / length, y), mask)
    tl.store(out + offsets + 2 * width, tl.where(columns > 0, w / length, z), mask)
