"""The outputs of single shapes that are no clouds: a mesh, and an image."""

from argparse import Namespace
from pathlib import Path

import numpy as np

import usip_core
from usip_core.cli import arguments
from usip_core.cli.console import print_written
from usip_core.cli.output_paths import list_scan_files
from usip_core.completion.config import ShapeOptions
from usip_core.errors import InputError
from usip_core.geometry import transform_points
from usip_core.io.atomic import check_output_path, open_atomic_output
from usip_core.io.formats.clouds import read_fields
from usip_core.io.recordings.scans import Recording

MESH_SUFFIXES = (".obj", ".stl")
_MAX_SHAPE_EXTENT = 10.0  # m; a larger cloud with generated points is a scan with vehicles


def write_shape_mesh(args: Namespace) -> None:
    """Complete the one cloud of `args.source`, and write the mesh `args.output`."""
    from usip_core.export.mesh import write_mesh

    if args.format:
        raise InputError(f"{args.output} conflicts with --format {args.format}")
    check_output_path(args.output, args.overwrite)
    if len(recording := arguments.open_source(args)) != 1:
        raise InputError(f"{args.source} holds {len(recording)} clouds, and a mesh takes one")
    completer = usip_core.ShapeCompleter(**arguments.get_model_keywords(ShapeOptions(), args))
    points = next(iter(recording)).points
    shapes = completer.complete_objects(points, args.viewpoint)
    triangle_count = write_mesh(args.output, points, shapes, args.overwrite)
    print_written(args, args.output, triangles=triangle_count)


def is_completed_shape(args: Namespace, recording: Recording) -> bool:
    """Return whether the source is one small cloud that holds generated points."""
    if list_scan_files(recording) != [args.source]:
        return False
    fields = read_fields(args.source, args.layout)
    return bool(
        fields.is_generated.any()
        and np.ptp(fields.columns[:, :3], axis=0).max() < _MAX_SHAPE_EXTENT
    )


def draw_shape(args: Namespace, recording: Recording) -> None:
    """Draw a cloud's measured points with its generated ones, which are computed if it has none."""
    from usip_core.arrays import drop_invalid_returns
    from usip_core.visualization.shapes import draw_completions

    output = args.output or Path(f"{args.source.resolve().stem}.png")
    if output.suffix.lower() != ".png":
        raise InputError(f"{output}: a shape is drawn into a .png")
    if args.weights == "simulated":
        raise InputError("there are no simulated weights for shapes")
    check_output_path(output, args.overwrite)
    if list_scan_files(recording) != [args.source]:
        raise InputError(f"{args.source}: --shape needs one cloud file")
    fields = read_fields(args.source, args.layout)
    measured = drop_invalid_returns(fields.measured)
    shapes = usip_core.ShapeCompleter(up=args.up or "auto").complete_objects(measured)
    generated = fields.columns[fields.is_generated, :3]
    if not len(generated):
        generated = np.concatenate([shape.generated for shape in shapes])
    frame = shapes[0].frame
    clouds = transform_points(frame, measured), transform_points(frame, generated)
    with open_atomic_output(output, args.overwrite) as temporary_path:
        draw_completions(temporary_path, {args.source.name: clouds})
    print_written(args, output, pictures=1)
