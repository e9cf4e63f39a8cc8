"""Point-in-box queries. A box is upright: (x, y, z, length, width, height, yaw) in m and rad."""

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import as_contiguous_float32, operation
from usip_core.ops.lazy_torch import Tensor, torch

NO_BOX = -1
_CHUNK_SIZE = 4 * simd.WIDTH


def find_points_in_box(points: Floats, box: Floats, margin: float = 0.0) -> Indices:
    """Return the indices of the (N, 3) `points` within `margin` of a (7,) `box`."""
    box_indices, _ = assign_points_to_boxes(points, np.asarray(box)[None], margin)
    return np.flatnonzero(box_indices != NO_BOX)


def _assign_points_gpu(points: Tensor, boxes: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    tensors = map(as_contiguous_float32, (points, boxes))
    return cuda_ext.get_backend().first_box(*tensors, float(margin))


@operation(_assign_points_gpu)
def assign_points_to_boxes(points: Floats, boxes: Floats, margin: float) -> tuple[Indices, Indices]:
    """Return each point's first box within `margin` or NO_BOX, (N,), and (B,) counts of points."""
    box_indices, counts = np.full(len(points), NO_BOX, np.int32), np.zeros(len(boxes), np.int64)
    outputs = np.empty(len(points), np.int64), box_indices, counts
    _assign_points(*_split_into_chunks(points), as_float32(boxes), np.float32(margin), outputs)
    return box_indices, counts


def _sample_boxes_gpu(
    points: Tensor, inner: Tensor, outer: Tensor, count: int, quota: int
) -> tuple[Tensor, Tensor]:
    tensors = map(as_contiguous_float32, (points, inner, outer))
    samples, counts = cuda_ext.get_backend().sample_boxes(*tensors, count, quota)
    slots = torch.arange(count, device=points.device) % counts[:, 1:].clamp(min=1)
    return samples.gather(1, slots), counts[:, 0]


@operation(_sample_boxes_gpu)
def sample_boxes(
    points: Floats, inner: Floats, outer: Floats, count: int, quota: int
) -> tuple[Indices, Indices]:
    """Return (B, count) point indices, and (B,) how many leading ones lie in the `inner` box.

    Up to `quota` are sampled evenly from each inner box, and the rest from the shell between it
    and its `outer` box. Too few points are repeated; with none, the indices are 0.
    """
    outputs = np.zeros((len(inner), count), np.int64), np.zeros(len(inner), np.int64)
    scratch = *np.empty((2, len(points)), np.int64), np.zeros(len(points), bool)
    boxes = as_float32(inner), as_float32(outer)
    _sample_boxes(_split_into_chunks(points), boxes, quota, scratch, outputs)
    return outputs


def _split_into_chunks(points: Floats) -> tuple[Floats, Floats]:
    """Return (3, N) coordinates padded with NaN, and (4, chunks) min x, min y, max x and max y.

    Consecutive points follow a scan line, so a box query can skip most chunks.
    """
    chunk_count = -(-len(points) // (_CHUNK_SIZE * simd.WIDTH)) * simd.WIDTH
    xyz = np.empty((3, chunk_count * _CHUNK_SIZE), np.float32)
    xyz[:, len(points) :] = np.nan
    _fill_chunks(as_float32(points), xyz, bounds := np.empty((4, chunk_count), np.float32))
    return xyz, bounds


@kernel
def _fill_chunks(points: Floats, xyz: Floats, bounds: Floats) -> None:
    size = xyz.shape[1]
    for i in range(len(points)):
        xyz[0, i], xyz[1, i], xyz[2, i] = points[i, 0], points[i, 1], points[i, 2]
    for axis in range(2):
        for chunk in range(bounds.shape[1]):
            low, high = simd.splat(np.inf), simd.splat(-np.inf)
            for i in range(chunk * _CHUNK_SIZE, (chunk + 1) * _CHUNK_SIZE, simd.WIDTH):
                values = simd.load(xyz, axis * size + i)
                low, high = simd.minimum(values, low), simd.maximum(values, high)
            bounds[axis, chunk] = -simd.reduce_max(simd.splat(0) - low)
            bounds[2 + axis, chunk] = simd.reduce_max(high)


@subroutine
def _query_box(xyz: Floats, bounds: Floats, box: Floats, margin: np.float32, hits: Indices) -> int:
    """Write the ascending indices within `margin` of `box` to `hits`, and return their count."""
    size, chunk_count, count, zero = xyz.shape[1], bounds.shape[1], 0, simd.splat(0)
    half = np.float32(0.5)
    max_x, max_y, max_z = box[3] * half + margin, box[4] * half + margin, box[5] * half + margin
    x0, y0, z0 = simd.splat(box[0]), simd.splat(box[1]), simd.splat(box[2])
    cos, sin = simd.splat(np.cos(box[6])), simd.splat(np.sin(box[6]))
    radius = simd.splat(1.001 * np.hypot(max_x, max_y))
    for start in range(0, chunk_count, simd.WIDTH):
        chunk_bits = simd.to_bits(
            (simd.load(bounds, start) - x0 <= radius)
            & (simd.load(bounds, chunk_count + start) - y0 <= radius)
            & (x0 - simd.load(bounds, 2 * chunk_count + start) <= radius)
            & (y0 - simd.load(bounds, 3 * chunk_count + start) <= radius)
        )
        while chunk_bits:
            chunk = start + simd.find_first_set(chunk_bits)
            chunk_bits &= chunk_bits - 1
            for i in range(chunk * _CHUNK_SIZE, (chunk + 1) * _CHUNK_SIZE, simd.WIDTH):
                dx, dy = simd.load(xyz, i) - x0, simd.load(xyz, size + i) - y0
                x, y = cos * dx + sin * dy, cos * dy - sin * dx
                z = simd.load(xyz, 2 * size + i) - z0
                bits = simd.to_bits(
                    (simd.maximum(x, zero - x) <= simd.splat(max_x))
                    & (simd.maximum(y, zero - y) <= simd.splat(max_y))
                    & (simd.maximum(z, zero - z) <= simd.splat(max_z))
                )
                while bits:
                    hits[count], bits = i + simd.find_first_set(bits), bits & (bits - 1)
                    count += 1
    return count


@kernel
def _assign_points(
    xyz: Floats, bounds: Floats, boxes: Floats, margin: np.float32, outputs: tuple[Indices, ...]
) -> None:
    hits, box_indices, counts = outputs
    for b in range(len(boxes) - 1, -1, -1):
        counts[b] = _query_box(xyz, bounds, boxes[b], margin, hits)
        for i in range(counts[b]):
            box_indices[hits[i]] = b


@kernel
def _sample_boxes(chunks: tuple, boxes: tuple, quota: int, scratch: tuple, outputs: tuple) -> None:
    (xyz, bounds), (inner, outer) = chunks, boxes
    (inner_hits, shell_hits, is_inner), (samples, inner_counts) = scratch, outputs
    for b in range(len(inner)):
        hit_count, shell_count = _query_box(xyz, bounds, inner[b], np.float32(0), inner_hits), 0
        for i in range(hit_count):
            is_inner[inner_hits[i]] = True
        for i in range(_query_box(xyz, bounds, outer[b], np.float32(0), shell_hits)):
            shell_hits[shell_count] = shell_hits[i]
            shell_count += not is_inner[shell_hits[i]]
        for i in range(hit_count):
            is_inner[inner_hits[i]] = False
        inner_counts[b] = count = _sample_evenly(inner_hits[:hit_count], samples[b, :quota])
        count += _sample_evenly(shell_hits[:shell_count], samples[b, count:])
        for slot in range(count, samples.shape[1] if count else 0):
            samples[b, slot] = samples[b, slot - count]


@subroutine
def _sample_evenly(indices: Indices, samples: Indices) -> int:
    count = min(len(indices), len(samples))
    for slot in range(count):
        samples[slot] = indices[((slot + 1) * len(indices) - 1) // count]
    return count
