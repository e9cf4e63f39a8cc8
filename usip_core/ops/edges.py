"""Per-edge steps of the local model's layers, on M nodes with K edges each. All are differentiable.

Inference runs them as kernels, since torch is slow on axes as short as x, y and z.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_checked_indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import is_cpu_float32, is_on_gpu
from usip_core.ops.lazy_torch import Tensor, torch
from usip_core.ops.segments import compute_group_max, take_rows

_SOFTENING = 0.01  # keeps the direction between coincident nodes finite
_MAX_LENGTH = 6.0
_MEAN_LENGTH = 1.5


def describe_edges(
    nodes: Tensor, vectors: Tensor, ends: Tensor, neighbors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (M, K, 3) directions, (M * K, 1 + 3 V) rotation invariants and (M * K, C) sums.

    `nodes` is (M, 3) and `vectors` (M, 3, V). Each sum adds the first half of the node's row of
    (M, 2 C) `ends` to the second half of its neighbor's.
    """
    (count, size), width = neighbors.shape, ends.shape[1] // 2
    fits_kernel = vectors.shape[2] <= simd.WIDTH and not width % simd.WIDTH
    if not (fits_kernel and all(map(is_cpu_float32, (vectors, ends)))):
        return run_differentiably(_edge_geometry, nodes, vectors, ends, neighbors)
    # The kernel's loads and stores extend past their rows, so the arrays have spare ones.
    spare = np.zeros((simd.WIDTH, *vectors.shape[1:]), np.float32)
    inputs = as_float32(nodes.numpy()), np.concatenate([vectors.numpy(), spare])
    widths = 3, 1 + 3 * vectors.shape[2], width
    outputs = tuple(np.empty((count * size + simd.WIDTH, n), np.float32) for n in widths)
    indices = as_checked_indices(neighbors.numpy(), count, count)
    _describe_edges((*inputs, as_float32(ends.numpy())), indices, outputs)
    directions, invariants, sums = (torch.from_numpy(rows[: -simd.WIDTH]) for rows in outputs)
    return directions.view(count, size, 3), invariants, sums


def pool_edges(edges: Tensor, weights: Tensor, sum_count: int) -> tuple[Tensor, Tensor]:
    """Return (M, 2 C) maxima and means of (M * K, C) `edges`, and (M, D, sum_count) sums.

    The sums are of the first `sum_count` columns, weighted by (M, K, D) `weights`.
    """
    (count, _, depth), width = weights.shape, edges.shape[1]
    fits_kernel = sum_count <= simd.WIDTH and not width % simd.WIDTH
    if fits_kernel and all(map(is_cpu_float32, (edges, weights))):
        pooled, sums = (
            np.empty((count, 2 * width), "f4"),
            np.empty((count, depth, simd.WIDTH), "f4"),
        )
        _pool_edges(as_float32(edges.numpy()), as_float32(weights.numpy()), pooled, sums)
        return torch.from_numpy(pooled), torch.from_numpy(sums[..., :sum_count])
    return run_differentiably(_edge_statistics, edges, weights, sum_count)


def update_vectors(vectors: Tensor, messages: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the softly normalized `vectors + updates`, and (M, 2 V) rotation invariants.

    All three are (M, 3, V). The first vector is the normal, which stays unchanged.
    """
    if not all(map(is_cpu_float32, (vectors, messages, updates))):
        return run_differentiably(_updated_vectors, vectors, messages, updates)
    inputs = tuple(as_float32(tensor.numpy()) for tensor in (vectors, messages, updates))
    updated, invariants = inputs[0].copy(), np.empty((len(inputs[0]), 2, vectors.shape[2]), "f4")
    _update_vectors(inputs, updated, invariants)
    return torch.from_numpy(updated), torch.from_numpy(invariants).flatten(1)


def normalize_softly(vectors: Tensor) -> Tensor:
    """Return (M, 3, V) `vectors` with lengths below 1. A short one stays short."""
    return vectors * (vectors.square().sum(dim=1, keepdim=True) + 0.25).rsqrt()


def run_differentiably[Result](gpu_kernel: Callable[..., Result], *arguments: Any) -> Result:
    """Return the result of a `define_kernel` function, by its torch form if training needs that."""
    tensors = [value for value in arguments if torch.is_tensor(value) and value.is_floating_point()]
    is_inference = all(t.dtype == torch.float32 and not t.requires_grad for t in tensors)
    is_fused = is_inference and is_on_gpu(tensors[0])
    return gpu_kernel(*arguments) if is_fused else inspect.unwrap(gpu_kernel)(*arguments)


@cuda_ext.define_kernel
def _edge_geometry(
    nodes: Tensor, vectors: Tensor, ends: Tensor, neighbors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (count, size), width = neighbors.shape, ends.shape[1] // 2
    geometry = torch.cat([nodes[..., None], vectors], dim=2)
    others = take_rows(geometry.flatten(1), neighbors.flatten()).view(count, size, 3, -1)
    offsets, others = others[..., 0] - nodes[:, None], others[..., 1:]
    lengths = (offsets.square().sum(dim=2, keepdim=True) + _SOFTENING).sqrt()
    directions = offsets / lengths
    doubled = 2 * directions
    columns = [
        lengths.clamp(max=_MAX_LENGTH) - _MEAN_LENGTH,
        doubled @ vectors,
        (others * doubled[..., None]).sum(dim=2),
        (others * vectors[:, None]).sum(dim=2),
    ]
    sums = (
        take_rows(ends[:, width:], neighbors.flatten()).view(count, size, -1)
        + ends[:, None, :width]
    )
    return directions, torch.cat(columns, dim=2).flatten(0, 1), sums.flatten(0, 1)


@cuda_ext.define_kernel
def _edge_statistics(edges: Tensor, weights: Tensor, sum_count: int) -> tuple[Tensor, Tensor]:
    (count, size, _), width = weights.shape, edges.shape[1]
    groups = edges.view(count, size, width)
    pooled_edges = torch.cat([compute_group_max(edges, size), groups.mean(dim=1)], dim=1)
    return pooled_edges, weights.mT @ groups[..., :sum_count]


@cuda_ext.define_kernel
def _updated_vectors(vectors: Tensor, messages: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    invariants = [messages.square().sum(dim=1).add(1e-3).sqrt(), (updates * vectors).sum(dim=1)]
    updated = normalize_softly(vectors + updates)
    return torch.cat([vectors[..., :1], updated[..., 1:]], dim=2), torch.cat(invariants, dim=1)


@subroutine
def _load_vectors(vectors: Floats, node: int) -> tuple[simd.Vector, simd.Vector, simd.Vector]:
    start, count = 3 * node * vectors.shape[2], vectors.shape[2]
    x, y = simd.load(vectors, start), simd.load(vectors, start + count)
    return x, y, simd.load(vectors, start + 2 * count)


@kernel
def _describe_edges(inputs: tuple, neighbors: Indices, outputs: tuple) -> None:
    """Each SIMD element holds one vector feature. Later stores overwrite the surplus elements."""
    (nodes, vectors, ends), (directions, invariants, sums) = inputs, outputs
    count, width, edge = vectors.shape[2], sums.shape[1], 0
    for i in range(len(nodes)):
        a, b, c = _load_vectors(vectors, i)
        for j in neighbors[i]:
            x, y = nodes[j, 0] - nodes[i, 0], nodes[j, 1] - nodes[i, 1]
            z = nodes[j, 2] - nodes[i, 2]
            length = math.sqrt(x * x + y * y + z * z + np.float32(_SOFTENING))
            x, y, z = x / length, y / length, z / length
            directions[edge, 0], directions[edge, 1], directions[edge, 2] = x, y, z
            invariants[edge, 0] = min(length, _MAX_LENGTH) - _MEAN_LENGTH
            u, v, w = simd.splat(x + x), simd.splat(y + y), simd.splat(z + z)
            (d, e, f), start = _load_vectors(vectors, j), edge * invariants.shape[1] + 1
            simd.store(invariants, start, a * u + b * v + c * w)
            simd.store(invariants, start + count, d * u + e * v + f * w)
            simd.store(invariants, start + 2 * count, a * d + b * e + c * f)
            for column in range(0, width, simd.WIDTH):
                sender = simd.load(ends, (2 * j + 1) * width + column)
                receiver = simd.load(ends, 2 * i * width + column)
                simd.store(sums, edge * width + column, sender + receiver)
            edge += 1


@kernel
def _update_vectors(inputs: tuple, updated: Floats, invariants: Floats) -> None:
    vectors, messages, updates = inputs
    for i in range(len(vectors)):
        for v in range(vectors.shape[2]):
            squared_message, dot, squared = np.float32(1e-3), np.float32(0), np.float32(0.25)
            for axis in range(3):
                old, update = vectors[i, axis, v], updates[i, axis, v]
                squared_message += messages[i, axis, v] * messages[i, axis, v]
                dot, squared = dot + old * update, squared + (old + update) * (old + update)
            invariants[i, 0, v], invariants[i, 1, v] = math.sqrt(squared_message), dot
            scale = np.float32(1) / math.sqrt(squared)
            for axis in range(3 if v else 0):
                updated[i, axis, v] = (vectors[i, axis, v] + updates[i, axis, v]) * scale


@kernel
def _pool_edges(edges: Floats, weights: Floats, pooled: Floats, sums: Floats) -> None:
    (count, size, depth), width = weights.shape, edges.shape[1]
    for i in range(count):
        for column in range(0, width, simd.WIDTH):
            maximum, total = simd.splat(-np.inf), simd.splat(0)
            for edge in range(i * size, (i + 1) * size):
                values = simd.load(edges, edge * width + column)
                maximum, total = simd.maximum(maximum, values), total + values
            simd.store(pooled, 2 * i * width + column, maximum)
            simd.store(pooled, (2 * i + 1) * width + column, total / simd.splat(size))
        for d in range(depth):
            total = simd.splat(0)
            for edge in range(i * size, (i + 1) * size):
                weight = simd.load_splat(weights, edge * depth + d)
                total = total + weight * simd.load(edges, edge * width)
            simd.store(sums, (i * depth + d) * simd.WIDTH, total)
