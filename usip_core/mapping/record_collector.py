"""Groups a map's scans into records, each in the level frame of one pose."""

import math

import numpy as np

from usip_core.arrays import Floats
from usip_core.geometry import make_yaw_pose
from usip_core.mapping.map_file import KeyframeRecord
from usip_core.mapping.scan_accumulator import extract_returns
from usip_core.mapping.scan_records import RecordBuilder
from usip_core.odometry.result import Odometry
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.tiling import iterate_tiles


class RecordCollector:
    """Takes scans in order. `intensity` is (N,) for a scan's N input points, or None."""

    def __init__(self, is_dense: bool) -> None:
        self._builder, self._records = RecordBuilder(is_dense), list[KeyframeRecord]()
        self._pose: Floats | None = None

    def start_record(self, pose: Floats) -> None:
        """Give the following scans a new record, in the level 4x4 world_from_record `pose`."""
        self.finish_records()
        self._pose = pose

    def add_tracked_scan(
        self, scan: PreprocessedScan, intensity: Floats | None, odometry: Odometry
    ) -> None:
        """Add a scan to the current record, deskewed and at its odometry pose."""
        self._add_returns(scan, intensity, odometry.sweep_pose, odometry)

    def add_posed_scan(
        self, scan: PreprocessedScan, intensity: Floats | None, pose: Floats, spacing: float
    ) -> None:
        """Add a scan or a merged cloud at a 4x4 world_from_scan, with a record per `spacing` m."""
        if scan.frame.is_map:
            self._add_tiles(scan, intensity, pose)
            return
        level_pose = pose @ scan.frame.pose
        if self._pose is None or math.dist(level_pose[:3, 3], self._pose[:3, 3]) >= spacing:
            self.start_record(level_pose)
        self._add_returns(scan, intensity, pose @ make_yaw_pose(0, scan.frame.pose[:3, 3]))

    def finish_records(self) -> list[KeyframeRecord]:
        """Return one record for each one started."""
        if (pose := self._pose) is not None:
            self._records.append(KeyframeRecord(pose, self._builder.finish_record(pose)))
            self._pose = None
        return self._records

    def _add_returns(
        self,
        scan: PreprocessedScan,
        intensity: Floats | None,
        pose: Floats,
        odometry: Odometry | None = None,
    ) -> None:
        points, indices = extract_returns(scan, odometry, scan.ranges.max_range)
        self._builder.add_scan(points, None if intensity is None else intensity[indices], pose)

    def _add_tiles(self, cloud: PreprocessedScan, intensity: Floats | None, pose: Floats) -> None:
        for tile in iterate_tiles(cloud):
            points = tile.scan.frame.to_level_frame(tile.scan.points)
            rows = np.flatnonzero(tile.contains_points(points))
            values = None if intensity is None else intensity[tile.indices[rows]]
            self.start_record(tile_pose := pose @ tile.scan.frame.pose)
            self._builder.add_cloud(points[rows], values, tile_pose)
        self.finish_records()
