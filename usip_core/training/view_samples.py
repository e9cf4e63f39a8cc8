"""Depth camera views of dense shapes, and other inputs that must be told apart from them.

All tensor sizes are fixed, as a CUDA graph requires. Lengths are in radii of the complete shape.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn import functional
from torch.nn.functional import normalize

from usip_core.completion import partial_shapes
from usip_core.completion.config import HOLE_PERCENTS, MAX_READ_POINT_COUNT, SCENE_CLASS, VIEW_CLASS
from usip_core.completion.frame_estimation import rotate_y
from usip_core.completion.view_estimation import FrameCues, ViewPose, rotate_into
from usip_core.networks.layers import get_constant
from usip_core.ops import gather_rows
from usip_core.training.shape_samples import BatchRandom, sort_true_first, warp_shapes

_HIDDEN_POINT_COUNT = 1536
_SURFACE_POINT_COUNT = 4096
_FLOOR_POINT_COUNT = 768
_CLUTTER_POINT_COUNT = 48
_MIN_POINT_COUNT = 150  # of a sparse input, and of one that occluders leave
_CAMERA_DISTANCES = (2.0, 9.0)
_MAX_NOISE = 0.02  # standard deviation along the ray
_MIN_EDGE_DEPTH = 0.2  # behind a pixel's neighbor, at which flying pixels occur
_WARP = 0.25
_SCENE_OBJECT_COUNT = 6
_SCENE_FRACTION = 0.25  # of the rows that are no views of one object
_IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
# Axes in terms of (right, up, backward): OpenGL's, a ROS optical frame's and a ROS body frame's.
_CONVENTIONS = (
    _IDENTITY,
    ((1.0, 0.0, 0.0), (0.0, -1.0, 0.0), (0.0, 0.0, -1.0)),
    ((0.0, 0.0, -1.0), (-1.0, 0.0, 0.0), (0.0, 1.0, 0.0)),
)


class ViewSamples(NamedTuple):
    """The first V of the B rows are views. Each cloud is normalized to the unit ball."""

    clouds: Tensor  # (B, MAX_READ_POINT_COUNT, 3)
    cues: FrameCues
    classes: Tensor  # (B,) an index into HOLE_PERCENTS, VIEW_CLASS or SCENE_CLASS
    pose: ViewPose  # (B, 1, ...) the truth; its camera is arbitrary for other inputs than views
    forward: Tensor  # (V, 1, 3) the shape's +x
    center: Tensor  # (V, 1, 3) the shape's centroid
    scale: Tensor  # (V, 1, 1) the shape's radius
    size: Tensor  # (V, 1) the longest side of the shape's bounding box, in its radii
    surface: Tensor  # (V, N, 3) the complete shape
    hidden: Tensor  # (V, M, 3) its points that the view lacks


def make_view_samples(
    dense: Tensor, sparse: Tensor, view_count: int, generator: torch.Generator | None = None
) -> ViewSamples:
    """Return views of the first `view_count` of (B, N, 3) `dense` shapes, then scenes, then holes.

    sparse: (B - view_count, 2048, 3) the same shapes as the rest, as the dataset has them.
    """
    scene_count = math.ceil(_SCENE_FRACTION * len(sparse))
    scene_rows = slice(view_count, view_count + scene_count)
    rng, view_rng = BatchRandom(dense, generator), BatchRandom(dense[:view_count], generator)
    scene_rng = BatchRandom(dense[scene_rows], generator)
    shapes, cameras = warp_shapes(dense[:view_count], _WARP, view_rng), _sample_cameras(rng)
    views, hidden = _render_views(shapes, cameras[:view_count], view_rng)
    # A scene's camera is above the support, and closer than that of one object.
    cameras[scene_rows, 1] = cameras[scene_rows, 1].abs() + 0.4
    cameras[scene_rows] *= 0.95 * cameras[scene_rows].norm(dim=1, keepdim=True) ** -0.55
    scenes = _render_scenes(dense[scene_rows], cameras[scene_rows], scene_rng)
    sparse = sparse[scene_count:]
    parts, classes = _cut_holes(dense[scene_rows.stop :], sparse, BatchRandom(sparse, generator))
    classes = functional.pad(classes, (scene_count, 0), value=SCENE_CLASS)
    classes = functional.pad(classes, (view_count, 0), value=VIEW_CLASS)
    is_view = (classes >= VIEW_CLASS)[:, None, None]

    clouds = torch.cat([views, scenes, parts])
    center = clouds.mean(dim=1, keepdim=True)
    radius = (clouds - center).norm(dim=2, keepdim=True).amax(dim=1, keepdim=True)
    axes, cues = _sample_input_frames(clouds, cameras[:, None], is_view, rng)

    def to_input(points: Tensor) -> Tensor:
        rows = slice(len(points))
        return rotate_into((points - center[rows]) / radius[rows], axes[rows])

    camera, views_only = to_input(cameras[:, None]), slice(view_count)
    distance = camera.norm(dim=2, keepdim=True)
    return ViewSamples(
        to_input(clouds),
        cues._replace(origin=to_input(cues.origin)),
        classes,
        ViewPose(axes.mT[:, 1:2], camera / distance, 1 / distance),
        axes.mT[views_only, :1],
        to_input(0 * center[views_only]),
        1 / radius[views_only],
        (shapes.amax(dim=1) - shapes.amin(dim=1)).amax(dim=1, keepdim=True),
        to_input(shapes[:, :_SURFACE_POINT_COUNT]),
        to_input(hidden),
    )


def _sample_cameras(rng: BatchRandom) -> Tensor:
    """Return (B, 3) positions, mostly 0 to 50 degrees above the horizon."""
    elevation = rng.sample_uniform(low=0.0, high=math.radians(50))
    steep = rng.sample_uniform(low=math.radians(-30), high=math.radians(82))
    elevation, azimuth = steep.where(rng.sample_mask(0.3), elevation), rng.sample_angle()
    cosine = elevation.cos()
    direction = torch.stack([cosine * azimuth.cos(), elevation.sin(), cosine * azimuth.sin()], 1)
    return direction * rng.sample_log_uniform(1, bounds=_CAMERA_DISTANCES)


def _render_views(shapes: Tensor, cameras: Tensor, rng: BatchRandom) -> tuple[Tensor, Tensor]:
    """Return the measured points, with the faults of a sensor and a crop, and the hidden points."""
    extras, has_extras = _sample_crop_residue(shapes, rng)
    scene = torch.cat([shapes, extras], dim=1)
    image = partial_shapes.render_depth_image(scene, cameras)
    is_visible = image.is_visible & torch.cat([torch.ones_like(shapes[..., 0]) > 0, has_extras], 1)
    is_measured = is_visible & ~_sample_dropouts(scene, image.coordinates, rng)
    is_measured = is_measured.where(is_measured.sum(1, keepdim=True) > _MIN_POINT_COUNT, is_visible)

    noise = _MAX_NOISE * rng.sample_uniform(1).square() * rng.sample_normal(scene.shape[1])
    noise += 0.015 * rng.sample_uniform(1) * _sample_smooth_field(image.coordinates, 8.0, rng)
    is_flying = rng.sample_uniform(scene.shape[1]) < rng.sample_uniform(1, low=-0.2, high=0.2)
    is_flying &= image.background_depths > _MIN_EDGE_DEPTH
    noise += 0.25 * rng.sample_uniform(1) * rng.sample_uniform(scene.shape[1]).square() * is_flying
    rays = normalize(scene - cameras[:, None], dim=2)
    measured = scene + rays * (noise * rng.sample_mask(0.88, 1))[..., None]
    is_hidden = ~is_measured[:, : shapes.shape[1]]
    hidden = _select_points(shapes, is_hidden, _HIDDEN_POINT_COUNT, rng)
    return _select_points(measured, is_measured, MAX_READ_POINT_COUNT, rng, 0.2), hidden


def _render_scenes(shapes: Tensor, cameras: Tensor, rng: BatchRandom) -> Tensor:
    """Return views of a table or a floor with up to six of `shapes`, walls and a lower floor."""
    up, pieces = get_constant(_IDENTITY[1], shapes.device), list[Tensor]()
    max_scale = rng.sample_log_uniform(1, 1, bounds=(0.06, 0.45))
    for index in range(_SCENE_OBJECT_COUNT):
        points = rotate_y(shapes[:, :512].roll(index, 0), rng.sample_angle(1, 1))
        points = (points - points.amin(dim=1, keepdim=True) * up) * max_scale
        points = points * rng.sample_uniform(1, 1, low=0.5)
        position = rng.sample_uniform(1, 3, low=-1.0) * (0.55 - max_scale) * (1 - up)
        is_used = rng.sample_mask(0.5 if index else 1.0, 1, 1)
        pieces.append((points + position).where(is_used, pieces[0] if index else points))
    size = rng.sample_uniform(1, 3, low=0.55, high=0.85)
    support = rng.sample_uniform(3072, 3, low=-1.0) * size * (1 - up)
    patch, has_floor = support[:, :1536], rng.sample_mask(0.6, 1, 1)
    # With a floor below it, the support is a table, which is smaller and nearer to the camera.
    scale = rng.sample_uniform(1, 1, low=0.2, high=0.9).where(has_floor, 1.0)
    shift = 0.7 * (1 - scale) * normalize(cameras[:, None] * (1 - up), dim=2)
    table = torch.cat([support, *pieces], dim=1) * scale + shift
    depth = rng.sample_uniform(1, low=0.4, high=1.1) * (scale * has_floor)[:, 0]
    x, _, z = (1.15 * patch).unbind(dim=2)
    far_x, far_z = (0 * x - size[..., axis] * cameras[:, axis, None].sign() for axis in (0, 2))
    height = rng.sample_uniform(1, low=0.25, high=0.7)
    planes = (
        (x, 0 * x - depth, z),
        (far_x, (x + size[..., 0]) * height - depth, z),
        (x, (z + size[..., 2]) * height - depth, far_z),
    )
    masks = has_floor, rng.sample_mask(0.4, 1, 1), rng.sample_mask(0.4, 1, 1)
    room = [
        torch.stack(plane, dim=2).where(mask, table[:, : x.shape[1]])
        for plane, mask in zip(planes, masks, strict=True)
    ]
    scene = torch.cat([*room, table], dim=1)

    image = partial_shapes.render_depth_image(scene, cameras)
    in_image = (image.coordinates.abs() < rng.sample_uniform(1, 2, low=0.7, high=1.5)).all(dim=2)
    has_return = _sample_smooth_field(scene, 5.0, rng) < rng.sample_uniform(1, low=0.8, high=2.5)
    noise = 0.01 * rng.sample_uniform(1, 1).square() * rng.sample_normal(scene.shape[1], 3)
    mask = image.is_visible & in_image & has_return
    return _select_points(scene + noise, mask, MAX_READ_POINT_COUNT, rng)


def _sample_crop_residue(shapes: Tensor, rng: BatchRandom) -> tuple[Tensor, Tensor]:
    """Return (B, M, 3) points of the floor and of a nearby object, and the (B, M) mask in use."""
    lowest, up = shapes.amin(dim=1, keepdim=True), get_constant(_IDENTITY[1], shapes.device)
    floor = shapes[:, :_FLOOR_POINT_COUNT] * rng.sample_uniform(1, 1, low=0.8, high=1.4)
    floor = (floor + 0.06 * rng.sample_normal(_FLOOR_POINT_COUNT, 3)).lerp(lowest, up)
    clutter = 0.04 * rng.sample_uniform(1, 3) * rng.sample_normal(_CLUTTER_POINT_COUNT, 3)
    clutter = clutter + shapes[:, :1] + 0.12 * rng.sample_normal(1, 3)
    has_floor = rng.sample_mask(0.12, 1).expand(-1, _FLOOR_POINT_COUNT)
    mask = torch.cat([has_floor, rng.sample_mask(0.12, 1).expand(-1, _CLUTTER_POINT_COUNT)], dim=1)
    # Unused points coincide with the shape's, so that they occlude nothing.
    return torch.cat([floor, clutter], 1).where(mask[..., None], shapes[:, : mask.shape[1]]), mask


def _sample_dropouts(points: Tensor, coordinates: Tensor, rng: BatchRandom) -> Tensor:
    """Return the (B, N) mask of points behind an occluder, without a return, or cropped."""
    normal = normalize(rng.sample_normal(1, 2), dim=2)
    offsets = (coordinates * normal).sum(dim=2)
    is_beyond_edge = offsets > rng.sample_uniform(1, low=0.0, high=0.7)
    is_in_strip = (offsets - 0.3 * rng.sample_normal(1)).abs() < rng.sample_uniform(1, high=0.2)
    field = _sample_smooth_field(points, 5.0, rng)
    has_no_return = field > rng.sample_uniform(1, low=0.4, high=1.6)
    heights = points[..., 1] - points[..., 1].amin(dim=1, keepdim=True)
    is_with_floor = heights < rng.sample_uniform(1, high=0.14)
    faults = (is_beyond_edge, 0.14), (is_in_strip, 0.1), (has_no_return, 0.3), (is_with_floor, 0.4)
    return torch.stack([mask & rng.sample_mask(rate, 1) for mask, rate in faults]).any(dim=0)


def _sample_smooth_field(positions: Tensor, frequency: float, rng: BatchRandom) -> Tensor:
    """Return (B, N) values of about unit variance, of four random waves at (B, N, C) positions."""
    phases = rotate_into(positions, frequency * rng.sample_normal(4, positions.shape[2]))
    return (phases + rng.sample_angle(1, 4)).sin().sum(dim=2) / math.sqrt(2)


def _cut_holes(dense: Tensor, sparse: Tensor, rng: BatchRandom) -> tuple[Tensor, Tensor]:
    """Return shapes with one hole or none, and their (B,) classes."""
    count = sparse.shape[1]
    tiled = sparse.repeat(1, 2, 1)
    shapes = dense[:, : 2 * count].where(rng.sample_mask(0.25, 1, 1), tiled)
    shapes = warp_shapes(shapes, _WARP, rng).where(rng.sample_mask(0.6, 1, 1), shapes)
    bounds = get_constant((0.3, 0.84, 0.93), dense.device)
    classes = torch.bucketize(rng.sample_uniform(), bounds)
    fractions = classes / len(HOLE_PERCENTS)
    fractions = fractions + (classes > 0) * rng.sample_mask(0.2) * (rng.sample_uniform() - 0.5) / 5
    viewpoints = rng.sample_hole_viewpoints(0.5)
    counts = (2 * count * fractions).long()
    keep_mask = partial_shapes.compute_outside_hole_mask(shapes, viewpoints, counts)
    noise = 0.015 * rng.sample_uniform(1, 1).square() * rng.sample_normal(2 * count, 3)
    shapes = shapes + noise * rng.sample_mask(0.2, 1, 1)
    return _select_points(shapes, keep_mask, MAX_READ_POINT_COUNT, rng, 0.1), classes


def _select_points(
    points: Tensor, mask: Tensor, count: int, rng: BatchRandom, sparse_rate: float = 0.0
) -> Tensor:
    """Return `count` random points of `mask`, repeated if too few or, at `sparse_rate`, fewer."""
    order, counts = sort_true_first(mask, rng.sample_shared_permutation(mask.shape[1]))
    limits = rng.sample_log_uniform(1, bounds=(_MIN_POINT_COUNT, count)).long()
    counts = counts.minimum(limits).where(rng.sample_mask(sparse_rate, 1), counts).clamp(min=2)
    return gather_rows(points, order.gather(1, torch.arange(count, device=mask.device) % counts))


def _sample_input_frames(
    clouds: Tensor, cameras: Tensor, is_view: Tensor, rng: BatchRandom
) -> tuple[Tensor, FrameCues]:
    """Return the (B, 3, 3) axes and the cues of frames in which users have such clouds."""
    device = clouds.device
    identity = get_constant(_IDENTITY, device).expand(len(clouds), -1, -1)

    def select_by_class(view_rate: float, other_rate: float) -> Tensor:
        return rng.sample_mask(view_rate, 1, 1).where(is_view, rng.sample_mask(other_rate, 1, 1))

    def make_axes(backward: Tensor, up: Tensor) -> Tensor:
        backward = normalize(backward, dim=2)
        right = normalize(cross(up, backward), dim=2)
        return torch.cat([right, cross(backward, right), backward], dim=1)

    # A camera is aimed near the object, and is slightly rolled.
    aim = normalize(cameras, dim=2) + 0.25 * rng.sample_uniform(1, 1) * rng.sample_normal(1, 3)
    up = identity[:, 1:2] + 0.15 * rng.sample_uniform(1, 1) * rng.sample_normal(1, 3)
    is_canonical = select_by_class(0.02, 0.4)
    level = rotate_y(identity, rng.sample_angle(1, 1) * rng.sample_mask(0.75, 1, 1))
    axes = make_axes(aim, up).where(select_by_class(0.7, 0.0), level)
    indices = rng.sample_uniform(high=len(_CONVENTIONS) - 1e-3).long()
    converted = rotate_into(get_constant(_CONVENTIONS, device)[indices], axes.mT)
    has_up = select_by_class(0.12, 0.1)
    axes = converted.where(~has_up & select_by_class(1.0, 0.45), axes)
    random_axes = make_axes(rng.sample_normal(1, 3), rng.sample_normal(1, 3))
    axes = random_axes.where(~has_up & select_by_class(0.12, 0.03), axes)

    box_center = (clouds.amin(dim=1, keepdim=True) + clouds.amax(dim=1, keepdim=True)) / 2
    origin = box_center.where(rng.sample_mask(0.3, 1, 1), clouds.mean(dim=1, keepdim=True))
    offset = rng.sample_normal(1, 3) * rng.sample_log_uniform(1, 1, bounds=(0.1, 50.0))
    origin = offset.where(rng.sample_mask(0.3, 1, 1), origin) * ~is_canonical
    is_at_camera = select_by_class(0.45, 0.0) & ~is_canonical
    has_viewpoint = is_at_camera & rng.sample_mask(0.4, 1, 1)
    cues = FrameCues(cameras.where(is_at_camera, origin), has_viewpoint.float(), has_up.float())
    return identity.where(is_canonical, axes), cues
