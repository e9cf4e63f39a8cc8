"""Detected objects as point and box tables, in the layout that is published and saved."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from usip_core.arrays import Floats, Mask, is_valid_return
from usip_core.geometry import compute_box_corners, compute_box_rotations, make_poses
from usip_core.labels import LABELS

if TYPE_CHECKING:
    from usip_core.objects.detector import DetectedObject

OBJECT_POINT_FIELDS = ("x", "y", "z", "object_id", "generated", "score")
GROUND_FIELD = "ground"
BOX_FIELDS = ("x", "y", "z", "length", "width", "height", "yaw")
OBJECT_FIELDS = (*BOX_FIELDS, "object_id", "label", "score", "qx", "qy", "qz", "qw")
BOX_ARRAY_NAMES = ("boxes", "corners", "scores", "labels")


class LabeledBox(Protocol):
    @property
    def box(self) -> Floats: ...
    @property
    def corners(self) -> Floats: ...
    @property
    def label(self) -> str: ...
    @property
    def score(self) -> float: ...


def build_point_table(
    points: Floats, objects: Sequence["DetectedObject"], is_ground: Mask | None = None
) -> Floats:
    """Return rows of OBJECT_POINT_FIELDS in the input frame; `generated` is 1 if predicted, else 0.

    With `is_ground`, all other returns follow with object_id -1, and GROUND_FIELD is appended.
    """
    points = np.ascontiguousarray(points[:, :3])
    blocks, attributes = [np.zeros((0, 3), np.float32)], [(0.0, 0.0, 0.0, 0.0)]
    for object_id, item in enumerate(objects):
        blocks += [points.take(item.indices, axis=0), item.generated]
        attributes += [(object_id, 0, item.score, 0), (object_id, 1, item.score, 0)]
    if is_ground is not None:
        is_background = is_valid_return(points)
        for item in objects:
            is_background[item.indices] = False
        blocks.append(points.compress(is_background, axis=0))
        attributes.append((-1, 0, 0, 0))
    xyz = np.concatenate(blocks)
    rows = np.zeros((len(blocks), len(OBJECT_POINT_FIELDS) + (is_ground is not None)), xyz.dtype)
    rows[:, 3:] = np.array(attributes)[:, : rows.shape[1] - 3]
    table = rows.repeat(list(map(len, blocks)), axis=0)
    for axis in range(3):
        table[:, axis] = xyz[:, axis]
    if is_ground is not None:
        table[len(table) - len(blocks[-1]) :, -1] = is_ground.compress(is_background)
    return table


def build_object_table(objects: Sequence[LabeledBox], labels: Sequence[str] = LABELS) -> Floats:
    """Return a row of OBJECT_FIELDS per object, with its label as an index into `labels`.

    Unlike the yaw, the quaternion includes tilt.
    """
    from scipy.spatial.transform import Rotation

    if not objects:
        return np.zeros((0, len(OBJECT_FIELDS)), np.float32)
    boxes = np.array([item.box for item in objects])
    attributes = [(i, labels.index(item.label), item.score) for i, item in enumerate(objects)]
    rotations = Rotation.from_matrix(compute_box_rotations(np.array([o.corners for o in objects])))
    return np.column_stack([boxes, attributes, rotations.as_quat()]).astype(boxes.dtype)


def compute_table_corners(table: Floats) -> Floats:
    """Return the (B, 8, 3) box corners of rows of OBJECT_FIELDS, in the table's frame."""
    poses = make_poses(table[:, :3], table[:, -4:]) if len(table) else np.zeros((0, 4, 4))
    local_corners = compute_box_corners(table[:, :7] * (0, 0, 0, 1, 1, 1, 0))
    return local_corners @ poses[:, :3, :3].transpose(0, 2, 1) + table[:, None, :3]


def build_object_arrays(
    points: Floats,
    objects: Sequence["DetectedObject"],
    is_ground: Mask | None = None,
    labels: Sequence[str] = LABELS,
) -> dict[str, np.ndarray]:
    """Return the point table's columns, per-point labels, and the per-object BOX_ARRAY_NAMES."""
    table = build_point_table(points, objects, is_ground)
    label_indices = np.array([*(labels.index(item.label) for item in objects), -1], np.float32)
    return {
        "xyz": table[:, :3],
        **dict(zip(OBJECT_POINT_FIELDS[3:], table.T[3:], strict=False)),
        "label": label_indices[table[:, 3].astype(int)],
        **({} if is_ground is None else {GROUND_FIELD: table[:, -1]}),
        "boxes": np.array([item.box for item in objects]).reshape(-1, len(BOX_FIELDS)),
        "corners": np.array([item.corners for item in objects]).reshape(-1, 8, 3),
        "scores": np.array([item.score for item in objects]),
        "labels": np.array([item.label for item in objects], str),
    }


def build_box_columns(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return (B,) columns of id, box, score and label, from the result of `build_object_arrays`."""
    boxes = dict(zip(BOX_FIELDS, arrays["boxes"].T, strict=True))
    attributes = {"score": arrays["scores"], "label": arrays["labels"]}
    return {"object_id": np.arange(len(arrays["boxes"])), **boxes, **attributes}


def sort_vehicles_first[Item: "DetectedObject"](objects: Sequence[Item]) -> list[Item]:
    """Return `objects` in output order, where a vehicle's id does not depend on the people."""
    return sorted(objects, key=lambda item: not len(item.generated))
