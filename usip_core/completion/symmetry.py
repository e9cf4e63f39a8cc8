"""Mirror-image features: what is missing on one side of a shape is often present on the other."""

import torch
from torch import Tensor

from usip_core import ops
from usip_core.networks.layers import get_constant

# Axis signs in ShapeNet's frame: the identity, left-right reflection and front-back reflection.
MIRRORS = ((1.0, 1.0, 1.0), (1.0, 1.0, -1.0), (-1.0, 1.0, 1.0))
FEATURE_WIDTH = 4 * (len(MIRRORS) - 1)
_SATURATION_LENGTH = 0.08  # longer offsets saturate, so that short ones dominate


@torch.no_grad()
def gather_mirror_windows(points: Tensor, cloud: Tensor, k: int, first_mirror: int = 0) -> Tensor:
    """Return (B, Q, mirrors, k, 3) offsets from `points` to the nearest in images of `cloud`."""
    signs = get_constant(MIRRORS[first_mirror:], points.device)
    mirrored = (points[:, :, None] * signs).flatten(1, 2)
    offsets = ops.gather_rows(cloud, ops.find_k_nearest(mirrored, cloud, k)) - mirrored[:, :, None]
    return offsets.unflatten(1, (-1, len(signs))) * signs[:, None]


def encode_windows(windows: Tensor) -> Tensor:
    """Return (B, Q, mirrors * (3 k + 1)) features: each window, scaled as a unit, and its scale."""
    radii = torch.linalg.vector_norm(windows[:, :, :, 0], dim=3, keepdim=True) + _SATURATION_LENGTH
    features = torch.cat([windows.flatten(3), torch.full_like(radii, _SATURATION_LENGTH)], dim=3)
    return (features / radii).flatten(2)


def compute_symmetry_features(points: Tensor, cloud: Tensor) -> Tensor:
    """Return (B, Q, FEATURE_WIDTH) encoded offsets to both reflections of `cloud`."""
    return encode_windows(gather_mirror_windows(points, cloud, 1, first_mirror=1))
