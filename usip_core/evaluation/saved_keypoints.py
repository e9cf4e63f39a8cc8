"""Reads another detector's keypoints from a directory tree that mirrors the scans'."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.tables import ScanPair
from usip_core.errors import InputError
from usip_core.evaluation.repeatability import PairKeypoints, build_pair_keypoints
from usip_core.io.formats.clouds import read_cloud, read_fields


def read_saved_keypoints(
    directory: Path, root: Path, pairs: Sequence[ScanPair]
) -> list[PairKeypoints]:
    """Return each pair's keypoints. Those of root/a/b.bin are in directory/a/b.npy or b.npz."""

    def read_file(scan: Path) -> tuple[Floats, Floats]:
        if not scan.is_relative_to(root):
            raise InputError(f"{scan} is not under {root}, so {directory} cannot mirror its path")
        stem = directory / scan.relative_to(root)
        path = next(filter(Path.is_file, map(stem.with_suffix, (".npy", ".npz"))), None)
        if path is None:
            raise InputError(f"no saved keypoints for {scan}: expected {stem.with_suffix('.npy')}")
        xyz = read_fields(path).columns[:, :3]
        if not np.isfinite(xyz).all():
            raise InputError(f"{path} contains keypoints that are not finite")
        return xyz, np.arange(len(xyz))

    return [build_pair_keypoints(p, read_cloud(p.a), read_file(p.a), read_file(p.b)) for p in pairs]
