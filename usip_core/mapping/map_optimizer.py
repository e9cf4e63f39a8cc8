"""SLAM's back end: levels the segments, closes their loops, joins them, and assembles the map."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.linalg import inv
from scipy.spatial import KDTree

from usip_core.arrays import Floats, Indices, Mask
from usip_core.errors import InputError
from usip_core.geometry import compute_leveling_rotation, compute_pose_error, transform_points
from usip_core.mapping.config import KEYFRAMES, LOOPS, ORIGIN
from usip_core.mapping.gravity import GravityNode, measure_gravity
from usip_core.mapping.keyframe_matcher import KeyframeCloud, KeyframeMatcher
from usip_core.mapping.keyframe_selection import KeyframeGrid, compute_view_vector
from usip_core.mapping.loop_closure import Progress, find_descriptor_loops, find_proximity_loops
from usip_core.mapping.map_file import Keyframe, KeypointMap, MappingResult
from usip_core.mapping.map_frame import compute_ground_frame, fit_guess_frame
from usip_core.mapping.omissions import UNJOINED
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge, optimize_pose_graph
from usip_core.mapping.segment_joining import join_segments
from usip_core.mapping.slam import Node, SlamNodes
from usip_core.registration.config import STREET_CELL
from usip_core.registration.overlap import VOXEL_SIZE

_UP = np.eye(3)[2]


@dataclass(frozen=True)
class MapOptimizer:
    join_keyframes: Callable[[list[Keyframe]], KeypointMap]
    spacing: float  # m
    base: KeypointMap | None  # the map to extend
    progress: Progress

    def optimize_map(self, recording: SlamNodes) -> MappingResult:
        """Return the map of the base's component, or else the largest one, and omit the others."""
        nodes, keyframes = recording.nodes, recording.keyframes
        graph, clouds = _build_level_graph(nodes), [node.cloud for node in nodes]
        matcher = KeyframeMatcher(self.join_keyframes(keyframes), clouds, self.spacing)
        loops = tuple(find_descriptor_loops(matcher, graph, self.progress))
        graph, start = optimize_pose_graph(replace(graph, loops=loops), _UP), 0
        if self.base:
            base_keyframes, base_clouds = _list_base_keyframes(self.base)
            keyframes, clouds = base_keyframes + keyframes, base_clouds + clouds
            graph, start = self.base.get_graph()[0].append_graph(graph), len(base_keyframes)
            matcher = KeyframeMatcher(self.join_keyframes(keyframes), clouds, self.spacing)
        graph = join_segments(matcher, graph, _iterate_guessed_joins(nodes, start), self.progress)
        mask = self._select_component(graph, nodes)
        if not mask.all():
            keyframes, clouds = _select_items(keyframes, mask), _select_items(clouds, mask)
            matcher = KeyframeMatcher(self.join_keyframes(keyframes), clouds, self.spacing)
            recording = recording.select_nodes(mask[start:])
        graph = self._refine_graph(matcher, graph.select_nodes(mask), start)
        if not self.base:
            graph = replace(
                graph, poses=_find_map_frame(graph.poses, recording.nodes) @ graph.poses
            )
        return self._assemble_result(graph, recording)

    def _select_component(self, graph: PoseGraph, nodes: list[Node]) -> Mask:
        """Return the (G,) mask of the nodes to keep, and omit the other nodes' scans."""
        labels, start = graph.label_components(), len(graph) - len(nodes)
        scan_counts = np.bincount(labels[start:], [len(node.scans) for node in nodes])
        sizes = list(zip(np.bincount(labels), scan_counts, strict=True))
        mask = labels == (0 if self.base else sizes.index(max(sizes)))
        if not mask[start:].any():
            raise InputError(
                "no keyframe of the recording has a verified, unambiguous registration in the map "
                "to extend; record a stretch that the map already covers"
            )
        for node in itertools.compress(nodes, ~mask[start:]):
            for scan in node.scans:
                scan.status.omission_reason = UNJOINED
        return mask

    def _refine_graph(self, matcher: KeyframeMatcher, graph: PoseGraph, start: int) -> PoseGraph:
        up: Floats | None = _UP
        if self.base:
            # The frame of a map from poses or of format 2 need not be level.
            up = self.base.get_graph()[0].estimate_up()
            up = optimize_pose_graph(graph, None).estimate_up() if up is None else up
        graph = optimize_pose_graph(graph, up)
        if loops := tuple(find_proximity_loops(matcher, graph, start, self.progress)):
            return optimize_pose_graph(replace(graph, loops=graph.loops + loops), up)
        return graph

    def _assemble_result(self, graph: PoseGraph, recording: SlamNodes) -> MappingResult:
        nodes, start = recording.nodes, len(graph) - len(recording.nodes)
        keyframes, keyframe_nodes = self._select_keyframes(graph, recording)
        poses, scans = graph.poses[start:], [scan for node in nodes for scan in node.scans]
        sensor_poses = _compute_scan_poses(poses, nodes)
        segments = np.array([node.segment for node in nodes for _ in node.scans])
        loops = [loop for loop in graph.loops if loop.second >= start]
        errors = [compute_pose_error(graph.compute_motion(*e[:2]), e.motion)[0] for e in loops]
        pairs = zip(recording.records, poses, strict=True)
        keypoint_map = replace(
            self.join_keyframes(keyframes),
            path=sensor_poses[:, :3, 3],
            path_starts=np.flatnonzero(np.diff(segments)) + 1,
            loops=np.reshape([graph.poses[list(loop[:2]), :3, 3] for loop in loops], (-1, 2, 3)),
            records=tuple(record._replace(pose=pose) for record, pose in pairs),
            graph=graph,
            keyframe_nodes=np.array(keyframe_nodes),
        )
        steps = np.linalg.norm(np.diff(keypoint_map.path, axis=0), axis=1)
        result = MappingResult(
            keypoint_map,
            [scan.stamp for scan in scans],
            sensor_poses @ inv(keypoint_map.mount),
            loop_error=float(np.sqrt(np.mean(np.square(errors or [0])))),
            loop_count=len(loops),
            path_length=float(steps[np.diff(segments) == 0].sum()),
            segment_count=len(set(segments)),
        )
        return _prepend_base(self.base, result, graph.poses[:start]) if self.base else result

    def _select_keyframes(
        self, graph: PoseGraph, recording: SlamNodes
    ) -> tuple[list[Keyframe], list[int]]:
        """Return the base's keyframes and the new ones a spacing apart, with their nodes."""
        grid, keyframes, indices = KeyframeGrid(self.spacing), list[Keyframe](), list[int]()
        for row, index in enumerate(self.base.get_graph()[1].tolist()) if self.base else ():
            assert self.base
            points = self.base.get_surface_points(row)
            grid.add_view(compute_view_vector(graph.poses[index], points, self.spacing))
            keyframes.append(self.base.get_keyframe(row)._replace(pose=graph.poses[index]))
            indices.append(index)
        pairs = zip(recording.nodes, recording.keyframes, strict=True)
        for index, (node, keyframe) in enumerate(pairs, len(graph) - len(recording.nodes)):
            view = compute_view_vector(graph.poses[index], node.cloud.points, self.spacing)
            if len(keyframe.xyz) and grid.is_vacant(view, KEYFRAMES.min_revisit_spacing):
                grid.add_view(view)
                keyframes.append(keyframe._replace(pose=graph.poses[index]))
                indices.append(index)
        return keyframes, indices


def _select_items[Item](items: Sequence[Item], mask: Mask) -> list[Item]:
    return list(itertools.compress(items, mask))


def _build_level_graph(nodes: list[Node]) -> PoseGraph:
    """Return the graph of odometry and gravity, with each segment rotated so that z is up."""
    edges, variances = [], np.full(len(nodes), np.inf)
    for index, (last, node) in enumerate(itertools.pairwise(nodes), 1):
        if last.segment == node.segment:
            motion = inv(last.pose) @ node.pose
            edges.append(PoseGraphEdge(index - 1, index, motion, node.covariance))
            variances[index] = node.covariance.diagonal()[3:5].mean()
    pairs = zip(nodes, variances, strict=True)
    gravity, ups = measure_gravity(
        [GravityNode(n.pose[:3, :3], v, n.planes, n.force) for n, v in pairs]
    )
    poses, starts = np.array([node.pose for node in nodes]), np.flatnonzero(np.isinf(variances))
    for segment_poses, up in zip(np.split(poses, starts[1:]), ups[starts], strict=True):
        segment_poses[:, :3] = compute_leveling_rotation(up) @ segment_poses[:, :3]
    return PoseGraph(poses, gravity, np.zeros(len(nodes), bool), tuple(edges))


def _iterate_guessed_joins(nodes: list[Node], start: int) -> Iterator[PoseGraphEdge]:
    """Yield the robot's own odometry between consecutive segments. `start` is the first index."""
    for index, (last, node) in enumerate(itertools.pairwise(nodes), start + 1):
        before, after = last.scans[-1], node.scans[0]
        if last.segment != node.segment and before.guess is not None and after.guess is not None:
            step = inv(before.guess) @ after.guess
            length = np.linalg.norm(step[:3, 3])
            translation = LOOPS.translation_margin + LOOPS.translation_drift * length
            rotation = np.radians(LOOPS.rotation_margin + LOOPS.rotation_drift * length)
            covariance = np.diag(np.repeat([translation, rotation], 3) ** 2)
            motion = before.offset @ step @ inv(after.offset)
            yield PoseGraphEdge(index - 1, index, motion, covariance)


def _compute_scan_poses(poses: Floats, nodes: list[Node]) -> Floats:
    return np.array(
        [p @ scan.offset for p, n in zip(poses, nodes, strict=True) for scan in n.scans]
    )


def _find_map_frame(poses: Floats, nodes: list[Node]) -> Floats:
    """Return the 4x4 map_from_world of a new map."""
    scan_poses = _compute_scan_poses(poses, nodes)
    guesses = [scan.guess for node in nodes for scan in node.scans]
    if all(guess is not None for guess in guesses):
        return fit_guess_frame(scan_poses, np.array(guesses))
    pairs = zip(poses, nodes[: ORIGIN.keyframe_count], strict=False)
    points = np.concatenate([transform_points(pose, node.cloud.points) for pose, node in pairs])
    return compute_ground_frame(poses[0], scan_poses[0, :3, 3], points)


def _list_base_keyframes(base: KeypointMap) -> tuple[list[Keyframe], list[KeyframeCloud]]:
    """Return an item for each node of the map's graph, which is empty for a dropped revisit."""
    (graph, keyframe_nodes), voxel_size = base.get_graph(), VOXEL_SIZE * (base.cell or STREET_CELL)
    keyframes = [base.get_keyframe(0).remove_rows()] * len(graph)
    clouds = [KeyframeCloud(np.zeros((0, 3), np.float32), voxel_size)] * len(graph)
    for row, index in enumerate(keyframe_nodes):
        keyframes[index] = base.get_keyframe(row)
        clouds[index] = KeyframeCloud(base.get_surface_points(row), voxel_size)
    return keyframes, clouds


def _prepend_base(base: KeypointMap, result: MappingResult, poses: Floats) -> MappingResult:
    """Return the result with the base's path, loops and records, each moved as its nearest node
    was to the (G, 4, 4) `poses`."""
    old_poses, added = base.get_graph()[0].poses, result.map
    changes, tree = poses @ inv(old_poses), KDTree(old_poses[:, :3, 3])

    def find_changes(positions: Floats) -> Floats:
        indices: Indices = tree.query(positions)[1]
        return changes[indices]

    def move_points(points: Floats) -> Floats:
        transforms = find_changes(points)[..., :3, :]
        return (transforms[..., :3] @ points[..., None])[..., 0] + transforms[..., 3]

    records = (r._replace(pose=find_changes(r.pose[:3, 3]) @ r.pose) for r in base.records)
    merged = replace(
        added,
        mount=base.mount,
        max_range=max(base.max_range, added.max_range),
        path=np.r_[move_points(base.path), added.path],
        path_starts=np.r_[base.path_starts, len(base.path) + np.r_[0, added.path_starts]],
        loops=np.r_[move_points(base.loops), added.loops],
        records=(*records, *added.records),
    )
    if not len(base.path):  # That marks a map whose keyframes are tiles, not passes.
        merged = replace(merged, path=base.path, path_starts=base.path_starts)
    shifts = np.linalg.norm((poses - old_poses)[:, :3, 3], axis=1)
    return result._replace(map=merged, max_shift=float(shifts.max()))
