"""The map and its safetensors file: keyframes of keypoints and surface points, with their poses.

The file embeds the weights that built it, so it stays valid when the shipped weights change.
"""

import itertools
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask
from usip_core.errors import InputError
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.io.paths import expand_user_path
from usip_core.keypoints.keypoints import Keypoints
from usip_core.mapping.config import KEYFRAMES
from usip_core.mapping.omissions import Omission
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge
from usip_core.registration.alignment import ScanFeatures
from usip_core.registration.config import STREET_CELL
from usip_core.registration.overlap import SurfaceModel
from usip_core.runtime.weights import TensorFile, read_tensor_file, write_tensor_file

FORMAT_VERSION = 3
_STREET_KEYPOINT_COUNT = 256
_LOCAL_KEYPOINT_COUNT = 768
_POSITION_STEPS = 100  # int16 steps per m, or per cell of the local model
_DESCRIPTOR_STEPS = 255  # int8 steps per unit
_EXPORT_VOXEL_SIZE = 0.15  # cells


class KeyframeRecord(NamedTuple):
    """Data of the scans around one pose graph node. It moves with that node's optimized pose."""

    pose: Floats  # 4x4 map_from_record
    arrays: dict[str, np.ndarray]  # in that frame; only their lengths differ between records


@dataclass(frozen=True)
class KeypointMap:
    """F keyframes. The array fields are named as in the file."""

    poses: Floats  # (F, 4, 4) map_from_keyframe, of each level frame
    starts: Indices  # (F + 1,) each keyframe's rows in the next three
    xyz: np.ndarray  # (N, 3) int16, in the keyframe's frame
    sigma: np.ndarray  # (N,) float16
    descriptors: np.ndarray  # (N, D) int8
    corridors: Floats  # (F,) corridor scores
    mount: Floats  # 4x4 body_from_sensor, for the body whose poses built the map
    surface_starts: Indices  # (F + 1,) each keyframe's rows in the next two
    surfaces: np.ndarray  # (S, 3) int16, as xyz
    may_move: Mask  # (S,)
    weights: dict[str, TensorFile]
    cell: float  # m, of the local model; 0 for the street model
    max_range: float = KEYFRAMES.max_range  # m from a keyframe, within which scans are localized
    path: Floats = field(default_factory=lambda: np.zeros((0, 3)))  # (P, 3) sensor positions
    path_starts: Indices = field(default_factory=lambda: np.zeros(0, int))  # rows after a break
    loops: Floats = field(default_factory=lambda: np.zeros((0, 2, 3)))  # (L, 2, 3) end positions
    records: tuple[KeyframeRecord, ...] = ()  # also of revisits; none in formats 1 and 2
    graph: PoseGraph | None = None  # of a map that SLAM built in format 3
    keyframe_nodes: Indices = field(default_factory=lambda: np.zeros(0, int))  # (F,) with a graph

    def __len__(self) -> int:
        return len(self.poses)

    def get_keypoints(self, index: int) -> Keypoints:
        """Return a keyframe's keypoints, in its frame and in m."""
        rows, unit = slice(*self.starts[index : index + 2]), np.float32(self.cell or 1)
        xyz, sigma = self.xyz[rows] * unit / _POSITION_STEPS, self.sigma[rows] * unit
        corridor_score = float(self.corridors[index])
        return Keypoints(xyz, sigma, self.get_descriptors(rows), corridor_score, self.cell)

    def get_surface_points(self, index: int) -> Floats:
        """Return a keyframe's (S, 3) surface points, in its frame and in m."""
        rows = slice(*self.surface_starts[index : index + 2])
        return self.surfaces[rows] * np.float32(self.cell or 1) / _POSITION_STEPS

    def get_features(self, index: int) -> ScanFeatures:
        """Return a keyframe as an input of registration."""
        points = self.get_surface_points(index)
        is_movable = self.may_move[slice(*self.surface_starts[index : index + 2])]
        surfaces = SurfaceModel(points, is_movable, points, self.cell or STREET_CELL)
        return ScanFeatures(self.get_keypoints(index), surfaces if len(points) else None)

    def get_keyframe(self, index: int) -> "Keyframe":
        """Return a keyframe's rows as they are stored."""
        rows, points = (slice(*s[index : index + 2]) for s in (self.starts, self.surface_starts))
        keypoints = self.xyz[rows], self.sigma[rows], self.descriptors[rows]
        surfaces = self.surfaces[points], self.may_move[points]
        return Keyframe(self.poses[index], *keypoints, float(self.corridors[index]), *surfaces)

    def get_graph(self) -> tuple[PoseGraph, Indices]:
        """Return the pose graph and the keyframes' (F,) nodes. Without one, they are fixed."""
        if self.graph:
            return self.graph, self.keyframe_nodes
        return PoseGraph.from_fixed_poses(self.poses), np.arange(len(self))

    def get_descriptors(self, rows: slice | Indices) -> Floats:
        """Return those rows as (K, D) float32 unit vectors."""
        return self.descriptors[rows] * np.float32(1 / _DESCRIPTOR_STEPS)

    def build_keypoint_cloud(self) -> Floats:
        """Return all keypoints as (N, 4): x, y, z in the map frame and sigma, in m."""
        keyframes = zip(self.poses, map(self.get_keypoints, range(len(self))), strict=True)
        return np.concatenate(
            [np.c_[transform_points(pose, k.xyz.astype(float)), k.sigma] for pose, k in keyframes]
        )

    def build_surface_cloud(self) -> Floats:
        """Return (S, 3) downsampled points in the map frame; for format 1, the keypoints."""
        if not len(self.surfaces):
            return self.build_keypoint_cloud()[:, :3]
        origin = self.poses[0, :3, 3]  # float32 would lose centimeters far from the origin.
        clouds = map(self.get_surface_points, range(len(self)))
        parts = list(map(transform_points, make_yaw_pose(0, -origin) @ self.poses, clouds))
        voxel_size = _EXPORT_VOXEL_SIZE * (self.cell or STREET_CELL)
        return ops.downsample_voxels(np.concatenate(parts), voxel_size) + origin

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the file atomically. An existing one raises InputError, unless `overwrite`."""
        arrays = {name: a for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        arrays |= _pack_records(self.records) | (_pack_graph(self.graph) if self.graph else {})
        tensors = {name: torch.from_numpy(np.ascontiguousarray(a)) for name, a in arrays.items()}
        metadata = {"kind": "map", "format_version": str(FORMAT_VERSION)}
        metadata |= {"cell": str(self.cell), "reach": str(self.max_range)}
        for network, file in self.weights.items():
            tensors |= {f"{network}.{name}": tensor for name, tensor in file.tensors.items()}
            metadata[network] = json.dumps(file.metadata)
        write_tensor_file(TensorFile(expand_user_path(path), metadata, tensors), overwrite)


class MappingResult(NamedTuple):
    map: KeypointMap
    stamps: list[int]  # ns, of the scans that have a pose
    poses: Floats  # (N, 4, 4) map_from_body at each stamp
    loop_error: float = 0.0  # m; the RMS residual of the loop closures
    loop_count: int = 0
    path_length: float = 0.0  # m, without the breaks between segments
    segment_count: int = 1
    max_shift: float = 0.0  # m by which an extension moved a keyframe of the earlier map
    omissions: tuple[Omission, ...] = ()


class Keyframe(NamedTuple):
    """One keyframe's rows of a KeypointMap, far smaller than its ScanFeatures."""

    pose: Floats
    xyz: np.ndarray
    sigma: np.ndarray
    descriptors: np.ndarray
    corridor: float
    surfaces: np.ndarray
    may_move: Mask

    @classmethod
    def from_features(cls, features: ScanFeatures, pose: Floats) -> Self:
        """Return the best keypoints and the surfaces, quantized, at the 4x4 `pose`."""
        (keypoints, surfaces), unit = features, features.keypoints.length_unit
        assert surfaces is not None
        assert keypoints.descriptors is not None
        count = _LOCAL_KEYPOINT_COUNT if keypoints.is_local else _STREET_KEYPOINT_COUNT
        xyz, rows = _quantize_positions(keypoints.xyz[:count] / unit)
        sigma = (keypoints.sigma[rows] / unit).clip(max=100).astype(np.float16)
        descriptors = np.round(keypoints.descriptors[rows] * _DESCRIPTOR_STEPS)
        descriptors = descriptors.clip(-127, 127).astype(np.int8)
        points, rows = _quantize_positions(surfaces.points / unit)
        is_movable = surfaces.is_movable[rows]
        return cls(pose, xyz, sigma, descriptors, keypoints.corridor, points, is_movable)

    def remove_rows(self) -> "Keyframe":
        """Return this keyframe with no keypoints and no surfaces."""
        keypoints = self.xyz[:0], self.sigma[:0], self.descriptors[:0]
        return Keyframe(self.pose, *keypoints, 0.0, self.surfaces[:0], self.may_move[:0])


def _quantize_positions(points: Floats) -> tuple[np.ndarray, Indices]:
    """Return the points that int16 can hold, and their indices."""
    rows = np.flatnonzero((np.abs(points) < np.iinfo(np.int16).max / _POSITION_STEPS).all(axis=1))
    return np.round(points[rows] * _POSITION_STEPS).astype(np.int16), rows


def join_keyframes(
    keyframes: list[Keyframe], mount: Floats, weights: dict[str, TensorFile], cell: float = 0.0
) -> KeypointMap:
    """Return the map of one or more keyframes."""
    columns = dict(zip(Keyframe._fields, zip(*keyframes, strict=True), strict=True))
    arrays: dict[str, Any] = {"poses": np.array(columns.pop("pose"), np.float64)}
    arrays["corridors"] = np.array(columns.pop("corridor"), np.float32)
    arrays["starts"] = np.cumsum([0, *map(len, columns["xyz"])])
    arrays["surface_starts"] = np.cumsum([0, *map(len, columns["surfaces"])])
    arrays |= {name: np.concatenate(parts) for name, parts in columns.items()}
    return KeypointMap(**arrays, mount=mount, weights=weights, cell=cell)


def read_map(path: str | Path) -> KeypointMap:
    """Return the map in a file of any format version, or raise InputError."""
    if not (path := expand_user_path(path)).is_file():
        raise InputError(f"map '{path}' is not a file; build one with `usip map`")
    _, metadata, tensors = read_tensor_file(path)
    if metadata.get("kind") != "map":
        raise InputError(f"{path} is not a map; build one with `usip map`")
    if (version := metadata.get("format_version")) not in ("1", "2", str(FORMAT_VERSION)):
        raise InputError(f"{path} is a map of version {version}; upgrade usip_ros to read it")
    try:
        names = [f.name for f in fields(KeypointMap) if f.name in tensors]
        arrays: dict[str, Any] = {name: tensors[name].numpy() for name in names}
        if version == "1":
            metadata |= {"cell": "0", "reach": str(KEYFRAMES.max_range)}
            arrays["surface_starts"] = np.zeros_like(arrays["starts"])
            arrays |= {"surfaces": np.zeros((0, 3), np.int16), "may_move": np.zeros(0, bool)}
        cell, max_range, weights = float(metadata["cell"]), float(metadata["reach"]), {}
        for network in ("detector", "descriptor", "local")[: 3 if cell else 2]:
            names = [name for name in tensors if name.startswith(f"{network}.")]
            network_tensors = {name.partition(".")[2]: tensors[name] for name in names}
            weights[network] = TensorFile(path, json.loads(metadata[network]), network_tensors)
        arrays |= {"records": _unpack_records(tensors), "graph": _unpack_graph(tensors)}
        keypoint_map = KeypointMap(**arrays, weights=weights, cell=cell, max_range=max_range)
        _check_consistency(keypoint_map)
    except (LookupError, ValueError, TypeError) as error:
        raise InputError(f"{path} is a damaged map ({error})") from error
    return keypoint_map


def _pack_records(records: tuple[KeyframeRecord, ...]) -> dict[str, np.ndarray]:
    arrays = {"record_poses": np.reshape([record.pose for record in records], (-1, 4, 4))}
    for name in records[0].arrays if records else ():
        parts = [record.arrays[name] for record in records]
        arrays[f"records.{name}"] = np.concatenate(parts)
        arrays[f"record_starts.{name}"] = np.cumsum([0, *map(len, parts)])
    return arrays


def _unpack_records(tensors: dict[str, torch.Tensor]) -> tuple[KeyframeRecord, ...]:
    poses = tensors["record_poses"].numpy() if "record_poses" in tensors else np.zeros((0, 4, 4))
    if poses.shape[1:] != (4, 4) or not np.isfinite(poses).all():
        raise ValueError("record_poses must be finite with shape (R, 4, 4)")
    records = tuple(KeyframeRecord(pose, {}) for pose in poses)
    for name in (key.removeprefix("records.") for key in tensors if key.startswith("records.")):
        rows, starts = (tensors[f"{key}.{name}"].numpy() for key in ("records", "record_starts"))
        if starts.shape != (len(poses) + 1,) or starts[-1] != len(rows):
            raise ValueError(f"record_starts.{name} must divide {len(rows)} rows among the records")
        for record, part in zip(records, np.split(rows, starts[1:-1]), strict=True):
            record.arrays[name] = part
    return records


def _pack_graph(graph: PoseGraph) -> dict[str, np.ndarray]:
    edges = graph.edges + graph.loops
    arrays = {"poses": graph.poses, "gravity": graph.gravity, "is_fixed": graph.is_fixed}
    arrays["ends"] = np.array([edge[:2] for edge in edges], np.int64).reshape(-1, 2)
    arrays["motions"] = np.reshape([edge.motion for edge in edges], (-1, 4, 4))
    arrays["covariances"] = np.reshape([edge.covariance for edge in edges], (-1, 6, 6))
    arrays["is_loop"] = np.arange(len(edges)) >= len(graph.edges)
    return {f"graph.{name}": array for name, array in arrays.items()}


def _unpack_graph(tensors: dict[str, torch.Tensor]) -> PoseGraph | None:
    if "graph.poses" not in tensors:
        return None
    node_count, edge_count = len(tensors["graph.poses"]), len(tensors["graph.ends"])
    shapes = {"poses": (node_count, 4, 4), "gravity": (node_count, 3, 3), "is_fixed": (node_count,)}
    shapes |= {"ends": (edge_count, 2), "motions": (edge_count, 4, 4)}
    shapes |= {"covariances": (edge_count, 6, 6), "is_loop": (edge_count,)}
    arrays = [_check_array(tensors[f"graph.{n}"].numpy(), f"graph.{n}", shapes[n]) for n in shapes]
    poses, gravity, is_fixed, ends, motions, covariances, is_loop = arrays
    if not np.isin(np.r_[ends.ravel(), tensors["keyframe_nodes"].numpy()], range(node_count)).all():
        raise ValueError(f"graph.ends and keyframe_nodes must index its {node_count} nodes")
    rows = list(map(PoseGraphEdge, *ends.T.tolist(), motions, covariances))
    edges, loops = (tuple(itertools.compress(rows, is_loop == value)) for value in (False, True))
    return PoseGraph(poses, gravity, is_fixed, edges, loops)


def _check_array(array: np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite with shape {tuple(map(int, shape))}")
    return array


def _check_consistency(keypoint_map: KeypointMap) -> None:
    count, starts = len(keypoint_map), keypoint_map.starts
    shapes = {
        "poses": (count, 4, 4),
        "starts": (count + 1,),
        "xyz": (starts[-1], 3),
        "sigma": (starts[-1],),
        "descriptors": (starts[-1], keypoint_map.descriptors.shape[1]),
        "corridors": (count,),
        "mount": (4, 4),
        "surface_starts": (count + 1,),
        "surfaces": (keypoint_map.surface_starts[-1], 3),
        "may_move": (keypoint_map.surface_starts[-1],),
        "path": (len(keypoint_map.path), 3),
        "path_starts": (len(keypoint_map.path_starts),),
        "keyframe_nodes": (count if keypoint_map.graph else 0,),
        "loops": (len(keypoint_map.loops), 2, 3),
    }
    for name, shape in shapes.items():
        _check_array(getattr(keypoint_map, name), name, shape)
    if not count or starts[0] or (np.diff(starts) <= 0).any():
        raise ValueError("a keyframe has no keypoints")
    if not (0 <= keypoint_map.cell < np.inf and keypoint_map.max_range > 0):
        raise ValueError("cell must be finite and not negative, and reach must be positive")
