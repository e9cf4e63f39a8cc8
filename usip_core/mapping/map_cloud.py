"""The exported cloud of a map."""

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.mapping.grid_config import GRID, CloudOptions, GridOptions
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.map_scans import compute_tilt, iterate_map_scans
from usip_core.mapping.scan_records import RECORDS
from usip_core.mapping.visibility import ScanWindow, vote_on_columns
from usip_core.registration.overlap import VOXEL_SIZE

_VOTE_OPTIONS = GridOptions(0.1, max_height=GRID.max_dynamic_height, ray_range=40.0)


def build_map_cloud(
    keypoint_map: KeypointMap, options: CloudOptions | None = None
) -> dict[str, Floats]:
    """Return `xyz` (N, 3) in the map frame and, if the scans had it, `intensity` (N,).

    These are measured points, at most one per voxel, without those of moving objects.
    """
    options = options or CloudOptions()
    # The surfaces of a very small scene are denser than its records.
    is_small = 0 < VOXEL_SIZE * keypoint_map.cell < RECORDS.fine_voxel_size
    has_scans = keypoint_map.records and not is_small
    if not (scans := list(iterate_map_scans(keypoint_map, _VOTE_OPTIONS)) if has_scans else []):
        return {"xyz": keypoint_map.build_surface_cloud()}
    masks = [np.ones(len(scan.points), bool) for scan in scans]
    if compute_tilt(keypoint_map) <= GRID.max_tilt:
        for scan, mask, columns in zip(
            scans, masks, vote_on_columns(scans, _VOTE_OPTIONS), strict=True
        ):
            _, rows, column_indices = ScanWindow(scan, _VOTE_OPTIONS).find_columns()
            mask[rows] = columns.compute_static_mask(_VOTE_OPTIONS.resolution)[column_indices]
    origin = scans[0].position  # float32 would lose centimeters far from the origin.
    table = np.concatenate(
        [
            np.c_[scan.points + (scan.position - origin).astype(np.float32), scan.intensity][mask]
            for scan, mask in zip(scans, masks, strict=True)
        ]
    )
    table = table[ops.sample_voxels(table, options.voxel_size)]
    cloud = {"xyz": table[:, :3] + origin}
    return cloud if np.isnan(table[:, 3]).all() else cloud | {"intensity": table[:, 3]}
