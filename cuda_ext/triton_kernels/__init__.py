"""The kernels in Triton, compiled on first use. `cuda_ext.plain` specifies each one.

Tensors are not empty. Those that `usip_core.ops` converts are contiguous, with float32 coordinates.
"""

# ruff: noqa: F401
from cuda_ext.triton_kernels.boxes import first_box, sample_boxes
from cuda_ext.triton_kernels.edges import (
    corners,
    edge_geometry,
    edge_statistics,
    member_features,
    updated_vectors,
)
from cuda_ext.triton_kernels.greedy import farthest_points, suppress
from cuda_ext.triton_kernels.grids import segment_max, segment_mean, voxel_means
from cuda_ext.triton_kernels.ground import ground_heights
from cuda_ext.triton_kernels.images import occupancy, range_image, ray_overshoot
from cuda_ext.triton_kernels.neighbors import knn, merge_votes
from cuda_ext.triton_kernels.normals import local_pca
from cuda_ext.triton_kernels.radius_search import patches
from cuda_ext.triton_kernels.rows import even_rows, local_points, mask_by_height, mask_by_range
