"""`usip train`."""

import contextlib
import functools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from usip_core.cli import arguments
from usip_core.cli.console import print_written
from usip_core.config import DEVICES
from usip_core.training import recipes

# By subcommand: the `kind` in the weights file's metadata, and the presets.
_MODELS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "detector": ("detector", recipes.DETECTOR_RECIPES),
    "descriptor": ("descriptor", recipes.DESCRIPTOR_RECIPES),
    "local": ("local", recipes.LOCAL_RECIPES),
    "completion": ("shapes", recipes.SHAPE_RECIPES),
    "views": ("views", recipes.VIEW_RECIPES),
    "vehicles": ("vehicles", recipes.VEHICLE_RECIPES),
}


def add_commands(commands: Any) -> None:
    """Add `train` and its subcommands."""
    models = commands.add_parser("train", help="Train a model.").add_subparsers(required=True)
    for name, subject in (
        ("detector", "the street model's keypoint detector"),
        ("descriptor", "the street model's descriptors"),
        ("local", "the local model's keypoints and descriptors"),
    ):
        parser = _add_model_command(models, name, f"Train {subject}, without labels or poses.")
        text = "Bags, cloud directories, KITTI or an indexed directory. Default: simulation only."
        parser.add_argument("sources", type=Path, nargs="*", help=text)
        arguments.add_source_flags(parser)

    parser = _add_model_command(models, "completion", "Train shape completion.")
    text = "ShapeNet-Part as published or packed, or directories of meshes or clouds."
    parser.add_argument("sources", type=Path, nargs="+", help=text)

    parser = _add_model_command(models, "views", "Train the completion of depth camera views.")
    parser.add_argument("sources", type=Path, nargs="*", help=f"{text} Default: procedural only.")
    parser.add_argument("--meshes", type=Path, help="A directory of packed meshes.")

    parser = _add_model_command(
        models, "vehicles", "Train object detection and vehicle completion."
    )
    parser.add_argument("--meshes", type=Path, help="A directory of packed vehicle meshes.")
    parser.add_argument("--cars", type=Path, help="A file of packed ShapeNet cars.")
    text = "Directories of scans with box labels."
    parser.add_argument("--scans", type=Path, nargs="+", default=[], help=text)
    text = "Directories like --scans that select the weights. Default: a fifth of --scans."
    parser.add_argument("--validation", type=Path, nargs="+", default=[], help=text)
    text = "Bags or cloud directories that contain no vehicle and no person."
    parser.add_argument("--deserted", type=Path, nargs="+", default=[], help=text)


def _add_model_command(models: Any, name: str, summary: str) -> ArgumentParser:
    parser = arguments.add_command(models, name, summary, functools.partial(_run_training, name))
    _, presets = _MODELS[name]
    text = "The directory for the run's files. Default: %(default)s."
    parser.add_argument("--output", type=Path, default=Path("runs") / name, help=text)
    parser.add_argument("--preset", choices=tuple(presets), default="default", help="The recipe.")
    text = "A YAML file that overrides the preset. Flags override both."
    parser.add_argument("--config", type=Path, help=text)
    parser.add_argument("--resume", action="store_true", help="Continue the run in --output.")
    parser.add_argument("--device", choices=DEVICES, default="auto", help="The training device.")
    parser.add_argument("--threads", type=int, help="The CPU thread count. Default: one per core.")
    arguments.add_option_flags(parser, presets["default"])
    return parser


def _run_training(name: str, args: Namespace) -> None:
    import torch

    from usip_core.training.loop import TrainingRun

    train_model, recipe = _import_trainer(name, args), _resolve_recipe(name, args)
    if args.threads:
        torch.set_num_threads(max(args.threads, 1))
    # Lightning prints its progress to the standard output.
    with contextlib.redirect_stdout(sys.stderr):
        weights_path = train_model(recipe, TrainingRun(args.output, args.device, args.resume))
    print_written(args, weights_path)


def _import_trainer(name: str, args: Namespace) -> Callable[[Any, Any], Path]:
    """Return a function (recipe, run) -> weights path that trains on the data in `args`."""
    from usip_core.training import (
        descriptor,
        detector,
        local,
        object_pools,
        shapes,
        vehicles,
        views,
    )

    if name == "completion":
        return functools.partial(shapes.train_shapes, args.sources)
    if name == "views":
        return functools.partial(views.train_views, args.sources, args.meshes)
    if name == "vehicles":
        flags = object_pools.ObjectDataPaths._fields
        paths = object_pools.ObjectDataPaths(*(getattr(args, flag) for flag in flags))
        return functools.partial(vehicles.train_vehicles, paths)
    trainers: dict[str, Callable[..., Path]] = {
        "detector": detector.train_detector,
        "descriptor": descriptor.train_descriptor,
        "local": local.train_local,
    }
    return lambda recipe, run: trainers[name](
        args.sources, recipe, run, args.bag_topic, args.layout
    )


def _resolve_recipe(name: str, args: Namespace) -> Any:
    from usip_core.runtime.weights import parse_stored_config, read_weights

    def apply_overrides(recipe: Any) -> Any:
        recipe = recipe.replace_from_yaml(args.config) if args.config else recipe
        return arguments.apply_flags(recipe, args)

    weights_kind, presets = _MODELS[name]
    preset = presets[args.preset]
    # The overrides select the initial weights, and then also override those weights' model config.
    if (start_from := apply_overrides(preset).start_from) != "none":
        # A key that an older file lacks takes the class default, and not the preset's value.
        stored_config = parse_stored_config(read_weights(start_from, weights_kind))
        model_config = type(preset.model)().replace_fields(stored_config)
        preset = preset.replace_fields({"model": model_config.to_dict()})
    return apply_overrides(preset)
