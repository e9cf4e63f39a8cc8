"""Shared Triton helpers. Triton interprets annotations, so only constants have them."""

import math

import triton
import triton.language as tl

INF = tl.constexpr(math.inf)


@triton.jit
def load_points(points, rows, count, width=3):
    """Return x, y and z at `rows` of a (count, width) array; NaN past its end."""
    inside = rows < count
    x = tl.load(points + width * rows, inside, float("nan"))
    y = tl.load(points + width * rows + 1, inside, float("nan"))
    z = tl.load(points + width * rows + 2, inside, float("nan"))
    return x, y, z


@triton.jit
def get_block_rows(BLOCK: tl.constexpr):
    """Return the (BLOCK,) indices that this program handles."""
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def store_points(points, rows, x, y, z, mask, width=3):
    """Write x, y and z to the `rows` of a (count, width) array where `mask` is true."""
    tl.store(points + width * rows, x, mask)
    tl.store(points + width * rows + 1, y, mask)
    tl.store(points + width * rows + 2, z, mask)


@triton.jit
def compute_pair_distances(x, y, z, xs, ys, zs):
    """Return the (A, B) squared distances between (A,) and (B,) points."""
    dx, dy, dz = xs[None, :] - x[:, None], ys[None, :] - y[:, None], zs[None, :] - z[:, None]
    return dx * dx + dy * dy + dz * dz
