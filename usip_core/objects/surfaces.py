"""Vehicle surface prediction, from one scan or from points accumulated over several."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.objects.config import THRESHOLDS
from usip_core.objects.crops import CropFrames, Crops, extract_crops, make_crop_frames
from usip_core.objects.network import VehicleNetwork
from usip_core.objects.non_ground import NonGround
from usip_core.runtime.device import enter_inference_mode


@dataclass(frozen=True)
class SurfaceCompletionModel:
    """Completes vehicles from their accumulated points, on the CPU. It has no mutable state."""

    network: VehicleNetwork

    @enter_inference_mode()
    def complete_clouds(self, clouds: Sequence[Floats], boxes: Floats) -> tuple[Floats, Floats]:
        """Return (V, M, 3) surfaces and (V, 7) refined boxes, in the inputs' level frame (m)."""
        network, proposals = self.network, torch.from_numpy(as_float32(boxes))
        empty_image, parts = ops.render_range_image(proposals[:0, :3]), []
        for cloud, box in zip(map(as_float32, clouds), proposals, strict=True):
            voxels = ops.downsample_voxels(torch.from_numpy(cloud), network.config.voxel_size)
            voxels = torch.column_stack([voxels, voxels[:, 2] - box[2] + box[5] / 2])
            parts.append(extract_crops(voxels, empty_image, box[None], network.group))
        crop_parts, frame_parts = zip(*parts, strict=True)
        frames = CropFrames(*map(torch.cat, zip(*frame_parts, strict=True)))
        prediction, codes = network(Crops(*map(torch.cat, zip(*crop_parts, strict=True))))
        refined = frames.to_scan_boxes(prediction.decode_boxes(network.group.object_class))
        slopes = frames.to_scan_slopes(prediction.slopes)
        surfaces = _transform_to_boxes(network.decode_full_surfaces(codes), refined, slopes)
        return surfaces.numpy(), refined.numpy()


def generate_surfaces(
    network: VehicleNetwork, codes: Tensor, boxes: Tensor, slopes: Tensor, scan: NonGround
) -> tuple[Tensor, Tensor]:
    """Return (V, M, 3) points in the level frame, and a (V, M) mask of those no ray passed or hit.

    The mask is all false for a vehicle that lies mostly in observed free space.
    """
    if not len(boxes):
        return boxes.new_zeros(0, 1, 3), boxes.new_zeros(0, 1, dtype=torch.bool)
    unit_surfaces = network.decode_full_surfaces(codes)
    surfaces = _transform_to_boxes(unit_surfaces, boxes, slopes)
    may_be_glass = unit_surfaces[..., 2] + 0.5 > THRESHOLDS.beltline_fraction
    overshoot = ops.compute_ray_overshoot(scan.range_image, surfaces, 0)
    is_consistent = ~(overshoot > THRESHOLDS.max_hit_distance) | may_be_glass
    is_dense = surfaces[:, :1, :2].norm(dim=2) < THRESHOLDS.max_dense_range
    mask = is_consistent & ~((overshoot.abs() <= THRESHOLDS.max_hit_distance) & is_dense)
    min_count = THRESHOLDS.min_generated_fraction * surfaces.shape[1]
    mask = mask.where(mask.sum(dim=1, keepdim=True) >= min_count, is_consistent)
    return surfaces, mask & (mask.sum(dim=1, keepdim=True) >= min_count)


def _transform_to_boxes(unit_surfaces: Tensor, boxes: Tensor, slopes: Tensor) -> Tensor:
    """Scale, rotate and shear in one product, since there are thousands of points per box."""
    frames = make_crop_frames(boxes[:, :3], boxes[:, 6]).scale_axes(boxes[:, 3:6])
    frames.axes[..., 2:] += frames.axes[..., :2] @ slopes[..., None]
    return frames.to_scan_points(unit_surfaces)
