"""Tracks as a scene of the SUSTechPOINTS labeling tool."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scipy.spatial.transform import Rotation

from usip_core.arrays import Floats
from usip_core.export import scan_result
from usip_core.export.scan_result import ResultWriter, ScanResult
from usip_core.io.atomic import open_atomic_output
from usip_core.io.formats.clouds import write_cloud

_TYPE_BY_LABEL = {"cyclist": "BicycleRider", "forklift": "ForkLift"}


@contextmanager
def open_sustech_writer(directory: Path, names: Sequence[str]) -> Iterator[ResultWriter]:
    """Yield a writer of lidar/NAME.pcd and label/NAME.json. Neither directory may exist."""
    # The tool orders its frames by name.
    keeps_names = sorted(set(names)) == list(names)

    def write_result(result: ScanResult) -> None:
        name = result.name if keeps_names else f"{result.scan_index:06d}"
        label_from_input = scan_result.select_label_frame(result.frame)
        rows = scan_result.transform_scan_points(result.scan, label_from_input)
        write_cloud(clouds / f"{name}.pcd", {"xyz": rows[:, :3], "intensity": rows[:, 3]})
        annotations = _build_annotations(result, label_from_input)
        (labels / f"{name}.json").write_text(json.dumps(annotations, indent=2))

    with (
        open_atomic_output(directory / "lidar") as clouds,
        open_atomic_output(directory / "label") as labels,
    ):
        clouds.mkdir()
        labels.mkdir()
        yield write_result


def _build_annotations(result: ScanResult, label_from_input: Floats) -> list[dict[str, Any]]:
    annotations = []
    boxes = scan_result.transform_track_boxes(result.tracks, label_from_input)
    for track, center, size, rotation in zip(result.tracks, *boxes, strict=True):
        # The tool's rotation is Rx @ Ry @ Rz.
        angles = Rotation.from_matrix(rotation).as_euler("XYZ")
        vectors = {"position": center, "rotation": angles, "scale": size}
        psr = {
            key: dict(zip("xyz", (vector.round(5) + 0.0).tolist(), strict=True))
            for key, vector in vectors.items()
        }
        object_type = _TYPE_BY_LABEL.get(track.label, track.label.capitalize())
        annotations.append({"obj_id": str(track.id), "obj_type": object_type, "psr": psr})
    return annotations
