"""Training samples from complete shapes. All tensor sizes are fixed, as a CUDA graph requires."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from usip_core.completion import partial_shapes
from usip_core.completion.config import SHAPE_POINT_COUNT as POINT_COUNT
from usip_core.completion.frame_estimation import ShapeFrame
from usip_core.networks.layers import get_constant
from usip_core.ops import gather_rows
from usip_core.training.recipes import ShapeRecipe

_MIN_POINT_COUNT = 160  # of a sparse input
_MAX_NOISE = 0.015  # standard deviation, in radii of the unit sphere
_HOLE_FRACTION_RANGE = (0.08, 0.6)
_FLYING_PIXEL_FRACTION = 0.005  # of a depth camera's points, which lie between surfaces
_FLYING_PIXEL_SIGMA = 0.06  # radii along the ray
_MAX_TILT = math.radians(4)


class ShapeSamples(NamedTuple):
    partial: Tensor  # (B, N, 3)
    missing: Tensor  # (B, count, 3)
    frame: ShapeFrame  # ShapeNet's, in the coordinates of `partial` and `missing`
    is_declared_framed: Tensor  # (B,) the network's input flag
    is_framed: Tensor  # (B,) whether the sample has ShapeNet's frame and the stated hole size
    is_view: Tensor  # (B,) whether it is a depth camera view
    is_whole: Tensor  # (B,) whether nothing is missing


class BatchRandom:
    """Samples random tensors with one row per shape."""

    def __init__(self, shapes: Tensor, generator: torch.Generator | None) -> None:
        self._row_count, self._device, self._generator = len(shapes), shapes.device, generator

    def sample_uniform(self, *size: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        values = torch.empty(self._row_count, *size, device=self._device)
        return values.uniform_(low, high, generator=self._generator)

    def sample_normal(self, *size: int) -> Tensor:
        return torch.randn(self._row_count, *size, device=self._device, generator=self._generator)

    def sample_mask(self, probability: float, *size: int) -> Tensor:
        return self.sample_uniform(*size) < probability

    def sample_angle(self, *size: int) -> Tensor:
        return self.sample_uniform(*size, high=2 * math.pi)

    def sample_log_uniform(self, *size: int, bounds: tuple[float, float]) -> Tensor:
        return self.sample_uniform(*size, low=math.log(bounds[0]), high=math.log(bounds[1])).exp()

    def sample_hole_viewpoints(self, random_rate: float) -> Tensor:
        """Return (B, 3) of PF-Net's viewpoints or, at `random_rate`, random ones."""
        published = get_constant(partial_shapes.VIEWPOINTS, self._device)
        published = published[self.sample_uniform(high=len(published) - 1e-3).long()]
        directions = functional.normalize(self.sample_normal(3), dim=1)
        viewpoints = directions * self.sample_uniform(1, low=0.8, high=1.5)
        return viewpoints.where(self.sample_mask(random_rate, 1), published)

    def sample_shared_permutation(self, count: int) -> Tensor:
        return torch.rand(count, device=self._device, generator=self._generator).argsort()


def make_samples(
    shapes: Tensor, count: int, recipe: ShapeRecipe, generator: torch.Generator | None = None
) -> ShapeSamples:
    """Return samples with `count` missing points, from (B, 2048, 3) shapes in ShapeNet's frame."""
    rng = BatchRandom(shapes, generator)
    if recipe.warp:
        shapes = warp_shapes(shapes, recipe.warp, rng)
    # Rendering is the costliest step, so it runs on the first rows only; their order is random.
    view_count = math.ceil(recipe.depth_views * len(shapes))
    is_view = torch.arange(len(shapes), device=shapes.device) < view_count
    is_whole = rng.sample_mask(recipe.whole_shapes / (1 - recipe.depth_views)) & ~is_view
    is_visible, has_stated_size = _sample_holes(shapes, count, recipe, rng)
    is_visible |= is_whole[:, None]
    cameras = partial_shapes.compute_camera_positions(rng.sample_uniform(3))
    if recipe.depth_views:
        shapes, rows = _tilt_shapes(shapes, is_view, rng), slice(view_count)
        is_visible[rows] = partial_shapes.compute_visibility_mask(shapes[rows], cameras[rows])

    is_noisy = rng.sample_mask(recipe.rough_shapes)
    noise = _MAX_NOISE * rng.sample_uniform(1, 1).square() * rng.sample_normal(POINT_COUNT, 3)
    noise = noise * is_noisy[:, None, None]
    if recipe.depth_views:
        noise = _sample_depth_noise(shapes, cameras, rng).where(is_view[:, None, None], noise)
    is_sparse = is_noisy | (is_view & rng.sample_mask(0.5))
    visible, hidden = _split_indices(is_visible, count, is_sparse, rng)
    partial, missing = gather_rows(shapes + noise, visible), gather_rows(shapes, hidden)

    keeps_frame = ~rng.sample_mask(recipe.unframed)
    is_framed = keeps_frame & has_stated_size & ~is_view & ~is_whole
    is_declared = torch.ones_like(keeps_frame) if recipe.model.framing_layers else is_framed
    frame = _sample_frame(partial, shapes, bool(recipe.model.framing_layers), rng)
    frame = frame.reset_to_identity((keeps_frame & is_declared)[:, None, None])
    partial, missing = frame.to_input(partial), frame.to_input(missing)
    return ShapeSamples(partial, missing, frame, is_declared, is_framed, is_view, is_whole)


def _sample_holes(
    shapes: Tensor, count: int, recipe: ShapeRecipe, rng: BatchRandom
) -> tuple[Tensor, Tensor]:
    """Return the (B, 2048) mask of visible points, and the (B,) mask of holes of `count` points."""
    viewpoints = rng.sample_hole_viewpoints(recipe.random_holes)
    # Only the default count can be wrong: a caller who requests another knows what is missing.
    is_resized = rng.sample_mask(recipe.other_shares * (count == recipe.model.generated[0]))
    fractions = rng.sample_uniform(low=_HOLE_FRACTION_RANGE[0], high=_HOLE_FRACTION_RANGE[1])
    counts = (POINT_COUNT * fractions).long().where(is_resized, count)
    return partial_shapes.compute_outside_hole_mask(shapes, viewpoints, counts), ~is_resized


def sort_true_first(mask: Tensor, permutation: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N,) `permutation` for each row of (B, N) `mask`, true first, and (B, 1) counts."""
    mask, slots = mask[:, permutation], torch.arange(len(permutation), device=mask.device)
    ranks = mask.cumsum(dim=1)
    positions = (ranks - 1).where(mask, ranks[:, -1:] + slots - ranks)
    order = torch.empty_like(positions).scatter_(1, positions, permutation.expand_as(positions))
    return order, ranks[:, -1:]


def _split_indices(
    is_visible: Tensor, count: int, is_sparse: Tensor, rng: BatchRandom
) -> tuple[Tensor, Tensor]:
    """Return shuffled indices of the visible and of the hidden points, repeated to fixed sizes."""
    slots = torch.arange(POINT_COUNT, device=is_visible.device)
    order, counts = sort_true_first(is_visible, rng.sample_shared_permutation(POINT_COUNT))
    counts = counts.clamp(2, POINT_COUNT - 1)
    limits = rng.sample_log_uniform(1, bounds=(_MIN_POINT_COUNT, POINT_COUNT))
    used_counts = counts.minimum(limits.long()).where(is_sparse[:, None], counts)
    hidden = counts + slots[:count] % (POINT_COUNT - counts)
    return order.gather(1, slots[: POINT_COUNT - count] % used_counts), order.gather(1, hidden)


def _sample_depth_noise(points: Tensor, cameras: Tensor, rng: BatchRandom) -> Tensor:
    errors = _MAX_NOISE * rng.sample_uniform(1) * rng.sample_normal(POINT_COUNT)
    is_flying = rng.sample_mask(_FLYING_PIXEL_FRACTION, POINT_COUNT) & rng.sample_mask(0.4, 1)
    errors = errors + _FLYING_PIXEL_SIGMA * rng.sample_normal(POINT_COUNT) * is_flying
    return functional.normalize(points - cameras[:, None], dim=2) * errors[..., None]


def _tilt_shapes(shapes: Tensor, is_tilted: Tensor, rng: BatchRandom) -> Tensor:
    """A camera's up axis is inexact. For small angles, a cross product approximates a rotation."""
    axis = rng.sample_uniform(1, 3, low=-_MAX_TILT, high=_MAX_TILT) * rng.sample_uniform(1, 1)
    return shapes + torch.linalg.cross(axis * is_tilted[:, None, None], shapes)


def _sample_frame(partial: Tensor, full: Tensor, is_varied: bool, rng: BatchRandom) -> ShapeFrame:
    """Return ShapeNet's frame relative to the normalized part, or to other plausible frames."""
    center, heading = partial.mean(dim=1, keepdim=True), 0 * partial[:, :1, :1]
    if is_varied:
        partial_center, full_center = (
            (cloud.amin(1, keepdim=True) + cloud.amax(1, keepdim=True)) / 2
            for cloud in (partial, full)
        )
        up = get_constant((0.0, 1.0, 0.0), partial.device)
        base = full_center.lerp(full.amin(dim=1, keepdim=True), up)
        offset = rng.sample_normal(1, 3) * rng.sample_uniform(1, 1, low=0.04, high=0.3)
        for divisor, option in ((2, partial_center), (3, full_center), (4, base), (4, offset)):
            center = option.where(rng.sample_mask(1 / divisor, 1, 1), center)
        is_rotated, is_only_rotated = rng.sample_mask(0.4, 1, 1), rng.sample_mask(0.1, 1, 1)
        heading = rng.sample_uniform(1, 1, low=0.1, high=2 * math.pi - 0.1)
        heading = heading * (is_rotated | is_only_rotated)
    scale = 1 / (partial - center).norm(dim=2, keepdim=True).amax(dim=1, keepdim=True)
    if is_varied:
        factor = rng.sample_uniform(1, 1, low=0.4, high=1.05).where(rng.sample_mask(0.6, 1, 1), 1.0)
        center, scale = center * ~is_only_rotated, (scale * factor).where(~is_only_rotated, 1.0)
    frame = ShapeFrame(0 * center, scale, heading)
    return frame._replace(origin=frame.to_input(-center))


def warp_shapes(shapes: Tensor, strength: float, rng: BatchRandom) -> Tensor:
    """Mirror, stretch, taper and bulge the shapes, all of which preserves their symmetries."""
    x, y, z = shapes.unbind(dim=2)
    gains = rng.sample_uniform(7, 1, low=-strength, high=strength) * rng.sample_uniform(1, 1).sqrt()
    x_gain, y_gain, z_gain, taper, bulge, y_wave, z_wave = gains.unbind(dim=1)
    # Most shapes keep their planar faces, so that the network can rely on planarity.
    is_bent = rng.sample_mask(0.3, 1)
    bulge, y_wave, z_wave = bulge * is_bent, y_wave * is_bent, z_wave * is_bent
    bulge_phase, y_phase = rng.sample_uniform(2, 1, high=2 * math.pi).unbind(dim=1)
    # Rotational symmetry is common, and survives only if x and z scale alike.
    is_isotropic = rng.sample_mask(0.5, 1)
    x_gain, z_wave = z_gain.where(is_isotropic, x_gain), z_wave * ~is_isotropic
    girth = 1 + taper * y + bulge / 2 * (4 * y + bulge_phase).sin()
    new_x, new_y = x * (girth + x_gain), y * (1 + y_gain) + y_wave / 3 * (3 * y + y_phase).sin()
    new_z = z * (girth + z_gain + z_wave / 2 * (3 * x).cos()) * (1 - 2 * rng.sample_mask(0.5, 1))
    warped = torch.stack([new_x, new_y, new_z], dim=2)
    # A sample's centroid lies slightly off the origin, as in the test shapes; keep that offset.
    warped = warped - (warped - shapes).mean(dim=1, keepdim=True)
    return warped / warped.norm(dim=2, keepdim=True).amax(dim=1, keepdim=True)
