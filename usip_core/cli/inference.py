"""`usip detect` and `usip complete`."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import usip_core
from usip_core.arrays import Floats, is_valid_return
from usip_core.cli.arguments import add_command, add_option_flags, get_model_keywords
from usip_core.cli.batch import Arrays, Batch, BatchJob, ResultFormats, add_batch_arguments
from usip_core.cli.output_paths import resolve_output_format
from usip_core.cli.shapes import MESH_SUFFIXES, write_shape_mesh
from usip_core.cli.table_output import list_rows, split_point_columns
from usip_core.completion.config import ShapeOptions
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.keypoints.config import DetectorOptions
from usip_core.labels import VEHICLE_LABELS
from usip_core.objects import table as object_table
from usip_core.objects.config import CompleterOptions, TableOptions

# By class name: the options, the `kind` in the weights file's metadata, and the topic in a bag.
_MODELS = {
    "Detector": (DetectorOptions(), "detector", "usip/keypoints"),
    "ObjectDetector": (CompleterOptions(), "vehicles", "usip/completed"),
    "ShapeCompleter": (ShapeOptions(), "shapes", "usip/completed"),
}


def add_commands(commands: Any) -> None:
    """Add `detect` and `complete`."""
    detect = add_command(commands, "detect", "Detect keypoints in scans.", _run_detect)
    summary = "Detect the objects in scans and complete the vehicles, or complete a single shape."
    complete = add_command(commands, "complete", summary, _run_complete)
    for parser, options in ((detect, DetectorOptions()), (complete, CompleterOptions())):
        add_batch_arguments(parser)
        add_option_flags(parser, ModelOptions(), options)
    add_option_flags(complete, TableOptions())
    group = complete.add_argument_group("single shapes", "The output may also be a .obj or .stl.")
    text = "The source is one object or a table scene, not a LiDAR scan."
    group.add_argument("--shape", action="store_true", help=text)
    text = "The depth camera's position. Default: estimated."
    group.add_argument("--viewpoint", type=float, nargs=3, metavar=("X", "Y", "Z"), help=text)
    add_option_flags(group, ShapeOptions(), exclude=("up",))


def _run_batch(
    args: Namespace,
    class_name: str,
    to_arrays: Callable[[Floats, Any], Arrays],
    format_result: Callable[[Arrays], ResultFormats],
    **extra_settings: Any,
) -> None:
    """`to_arrays` converts a scan's points and the model's result to the arrays to save."""
    options, weights_kind, topic = _MODELS[class_name]
    keywords = get_model_keywords(options, args)

    def create_runner(model: Any, recording: Recording) -> Callable[[Scan], Arrays]:
        if class_name == "ShapeCompleter":
            return lambda scan: to_arrays(
                scan.points, model.complete_objects(scan.points, args.viewpoint)
            )
        from usip_core.pipeline import Pipeline

        pipeline = Pipeline(model, is_stream=recording.is_stream)
        return lambda scan: to_arrays(scan.points, next(pipeline(scan)))

    settings = {"model": class_name, **keywords, **extra_settings}
    job = BatchJob(
        lambda: getattr(usip_core, class_name)(**keywords),
        create_runner,
        format_result,
        lambda: _serialize_settings(settings, weights_kind),
        topic,
        object_table.BOX_ARRAY_NAMES,
    )
    Batch(args, job).process_scans()


def _serialize_settings(settings: dict[str, Any], weights_kind: str) -> bytes:
    """Saved results hold a digest of these bytes, so the keys, their order and values are fixed.

    Weights enter by their content, since a name such as "default" changes meaning between releases.
    """
    from usip_core.runtime.weights import read_weights

    def hash_file(weights: Any) -> str:
        return hashlib.sha256(weights.path.read_bytes()).hexdigest()

    settings = {name: value for name, value in settings.items() if name != "device"}
    if weights_kind == "detector":
        from usip_core.keypoints.detector import read_descriptor_weights

        # This key comes last, and holds "default" for "auto" if no descriptor is computed.
        name = settings.pop("descriptor_weights")
        settings["descriptor_weights"] = "default" if name == "auto" else name
        if settings["descriptors"]:
            descriptor_weights = read_descriptor_weights(name, settings["weights"])
            settings["descriptor_weights"] = hash_file(descriptor_weights)
        is_auto = (name := settings["local_weights"]) == "auto"
        local_weights = read_weights("default" if is_auto else name, "local")
        settings["local_weights"] = hash_file(local_weights) + "auto" * is_auto
    if weights_kind == "shapes":
        options = ShapeOptions(view_weights=settings["view_weights"])
        if (name := options.resolve_view_weights(settings["weights"])) != "none":
            settings["view_weights"] = hash_file(read_weights(name, "views"))
    settings["weights"] = hash_file(read_weights(settings["weights"], weights_kind))
    return json.dumps(settings).encode()


def _run_detect(args: Namespace) -> None:
    if args.descriptors and resolve_output_format(args) in ("pcd", "ply"):
        raise InputError(f"{args.output}: only .npz, .csv and bags can hold descriptors")

    def format_result(arrays: Arrays) -> ResultFormats:
        def get_json_fields() -> dict[str, Any]:
            rows = list_rows(split_point_columns({name: arrays[name] for name in ("xyz", "sigma")}))
            return {"keypoints": rows, **{name: array.tolist() for name, array in arrays.items()}}

        summary = f"{len(arrays['xyz'])} keypoints"
        return ResultFormats(summary, get_json_fields, split_point_columns(arrays))

    _run_batch(args, "Detector", lambda _, keypoints: keypoints.to_arrays(), format_result)


def _run_complete(args: Namespace) -> None:
    scan_fields = {*CompleterOptions().to_dict(), *TableOptions().to_dict()}
    shape_fields = {*ShapeOptions().to_dict(), "viewpoint"}
    for name in scan_fields - shape_fields if args.shape else shape_fields - scan_fields:
        if getattr(args, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} {'conflicts with' if args.shape else 'needs'} --shape")
    if args.shape and args.output and args.output.suffix.lower() in MESH_SUFFIXES:
        write_shape_mesh(args)
    else:
        (_complete_shapes if args.shape else _complete_objects)(args)


def _complete_shapes(args: Namespace) -> None:
    def to_arrays(points: Floats, shapes: list[Any]) -> Arrays:
        is_valid, object_ids = is_valid_return(points), np.full(len(points), -1, np.float32)
        for index, shape in enumerate(shapes):
            object_ids[shape.indices] = index
        counts = [len(shape.generated) for shape in shapes]
        generated_ids = np.repeat(np.arange(len(shapes), dtype=np.float32), counts)
        return {
            "xyz": np.concatenate([points[is_valid], *(shape.generated for shape in shapes)]),
            "generated": np.repeat(np.array([0, 1], np.float32), [is_valid.sum(), sum(counts)]),
            "object_id": np.r_[object_ids[is_valid], generated_ids],
        }

    def format_result(arrays: Arrays) -> ResultFormats:
        generated, columns = arrays["xyz"][arrays["generated"] == 1], split_point_columns(arrays)
        summary, object_count = (
            f"{len(generated)} points generated",
            int(arrays["object_id"].max()) + 1,
        )
        summary += f" for {object_count} objects" * (object_count > 1)
        return ResultFormats(summary, lambda: {"generated": generated.tolist()}, columns)

    _run_batch(args, "ShapeCompleter", to_arrays, format_result, viewpoint=args.viewpoint)


def _complete_objects(args: Namespace) -> None:
    whole_scan, box_names = bool(args.whole_scan), object_table.BOX_ARRAY_NAMES

    def to_arrays(points: Floats, detections: Any) -> Arrays:
        is_ground = detections.compute_ground_mask() if whole_scan else None
        objects = object_table.sort_vehicles_first(detections)
        return object_table.build_object_arrays(points, objects, is_ground, detections.labels)

    def format_result(arrays: Arrays) -> ResultFormats:
        box_columns = object_table.build_box_columns(arrays)
        point_arrays = {name: array for name, array in arrays.items() if name not in box_names}
        vehicle_count = sum(label in VEHICLE_LABELS for label in arrays["labels"])

        def get_json_fields() -> dict[str, Any]:
            rows, lists = list_rows(box_columns), {key: arrays[key].tolist() for key in box_names}
            return {"objects": rows, "vehicles": rows[:vehicle_count], **lists}

        summary = f"{vehicle_count} vehicles, {len(arrays['labels']) - vehicle_count} people"
        columns = split_point_columns(point_arrays) if whole_scan else box_columns
        return ResultFormats(summary, get_json_fields, columns)

    _run_batch(args, "ObjectDetector", to_arrays, format_result, whole_scan=whole_scan)
