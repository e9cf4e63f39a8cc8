"""One function per geometric operation, dispatched by device. Arrays need no torch import."""

# ruff: noqa: F401
from usip_core.ops.bev import compute_occupancy
from usip_core.ops.boxes import assign_points_to_boxes, find_points_in_box, sample_boxes
from usip_core.ops.cropping import crop_by_height, crop_by_range, find_nearest_per_pixel
from usip_core.ops.dispatch import filter_rows, find_true_rows, is_cpu_float32, select_rows
from usip_core.ops.edges import describe_edges, normalize_softly, pool_edges, update_vectors
from usip_core.ops.ground.cpu import estimate_ground_height
from usip_core.ops.layers import (
    apply_channel_attention,
    apply_linear,
    gather_neighborhoods,
    pack_weight_panels,
)
from usip_core.ops.local_frames import to_local_frames
from usip_core.ops.members import MEMBER_FEATURE_COUNT, describe_members, solve_corners
from usip_core.ops.neighbors import compute_nearest_distances, find_k_nearest, find_nearest
from usip_core.ops.normals import compute_local_pca, estimate_normals_and_curvature
from usip_core.ops.patches import gather_patches
from usip_core.ops.range_image import compute_ray_overshoot, project_to_pixels, render_range_image
from usip_core.ops.sampling import sample_evenly, sample_farthest_points
from usip_core.ops.segments import (
    compute_group_max,
    compute_segment_max,
    compute_segment_mean,
    count_per_segment,
    gather_rows,
    take_rows,
)
from usip_core.ops.suppression import merge_votes, suppress_non_maxima
from usip_core.ops.voxel_groups import group_by_voxel
from usip_core.ops.voxels import downsample_voxels, index_voxels, sample_voxels
