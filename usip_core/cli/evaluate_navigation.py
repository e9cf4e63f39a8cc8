"""`usip eval grid` and `usip eval obstacles`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from usip_core.cli import arguments
from usip_core.cli.console import print_tables
from usip_core.config import ModelOptions
from usip_core.errors import InputError
from usip_core.mapping.config import MapOptions
from usip_core.preprocessing.config import ObstacleOptions

_FIRST_SEED = 928_000


def add_commands(models: Any) -> None:
    """Add `grid` and `obstacles` to `usip eval`."""
    summary = "Occupancy grids of simulated buildings and of streets with a ramp."
    parser = arguments.add_command(models, "grid", summary, _evaluate_grid)
    text = "The number of sites of each type. Default: %(default)s."
    parser.add_argument("--sites", type=int, default=2, help=text)
    text = "The first site's seed. Tune on seeds below 100000."
    parser.add_argument("--first-seed", type=int, default=_FIRST_SEED, help=text)
    parser.add_argument("--true-poses", action="store_true", help="Map without SLAM.")
    arguments.add_option_flags(parser, ModelOptions(), MapOptions())

    summary = "The ground removal of usip/obstacles, against SemanticKITTI's labels."
    parser = arguments.add_command(models, "obstacles", summary, _evaluate_obstacles)
    parser.add_argument("data", type=Path, help="A directory with NN/velodyne and NN/labels in it.")
    arguments.add_option_flags(parser, ObstacleOptions())


def _evaluate_grid(args: Namespace) -> None:
    if args.sites < 1 or args.first_seed < 0:
        raise InputError("--sites must be 1 or more, and --first-seed must not be negative")
    from usip_core.evaluation.grids import score_grids

    seeds = range(args.first_seed, args.first_seed + args.sites)
    keywords = arguments.get_model_keywords(MapOptions(), args)
    print_tables(args, {"grid": score_grids(seeds, not args.true_poses, keywords)}, digits=3)


def _evaluate_obstacles(args: Namespace) -> None:
    if not (paths := sorted(args.data.glob("**/labels/*.label"))):
        raise InputError(f"{args.data} holds no labels/*.label files")
    from usip_core.evaluation.ground import score_ground

    table = score_ground(paths, arguments.apply_flags(ObstacleOptions(), args))
    print_tables(args, {"ground": table}, digits=2)
