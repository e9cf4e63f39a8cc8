"""Collections of complete shapes: ShapeNet-Part as published or packed, or the user's files."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.config import THRESHOLDS
from usip_core.errors import InputError
from usip_core.geometry import compute_bounding_sphere
from usip_core.io.formats.clouds import is_cloud_file, read_cloud
from usip_core.progress import show_progress

_EXCLUDED_CATEGORIES = ("Earphone", "Knife", "Rocket")  # PF-Net does not use them
_SYNSET_FILE = "synsetoffset2category.txt"
_MESH_SUFFIXES = (".obj", ".off", ".stl", ".glb", ".gltf", ".ply")


def read_shapes(directory: Path, split: str, count: int) -> dict[str, Floats]:
    """Return (S, count, 3) shapes by category, normalized to the unit sphere and shuffled.

    `split` is "train" or "test". docs/training.md lists the directory layouts.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    rng = np.random.default_rng(0)
    if packed := list(filter(_is_packed, sorted(directory.glob(f"*_{split}.npz")))):
        shapes = {path.stem.rpartition("_")[0]: read_packed(path) for path in packed}
        return {
            name: np.array([_resample_points(cloud, count, rng) for cloud in clouds])
            for name, clouds in shapes.items()
        }
    is_shapenet = (directory / _SYNSET_FILE).is_file()
    files = (_list_shapenet_files if is_shapenet else _list_user_files)(directory, split)
    categories: dict[str, list[Floats]] = {}
    for name, path in show_progress(list(files), "reading shapes"):
        points = _resample_points(_read_shape(path, count), count, rng)
        categories.setdefault(name, []).append(points)
    if not categories:
        raise InputError(f"{directory} has no {split} shapes; docs/training.md lists the layouts")
    return {name: np.array(clouds, np.float32) for name, clouds in sorted(categories.items())}


def read_packed(path: Path) -> Floats:
    """Return the (S, N, 3) shapes of a file of delta-encoded, sorted Morton codes."""
    try:
        with np.load(path) as archive:
            planes, grid = archive["planes"], archive["grid"]
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a valid file of packed shapes: {error}") from error
    deltas = np.zeros(planes.shape[1:], np.uint32)
    for byte_index, plane in enumerate(planes):
        deltas |= plane.astype(np.uint32) << 8 * byte_index
    codes = deltas.cumsum(axis=1, dtype=np.uint32)
    # Each 15-bit half of a code interleaves five bits of every axis.
    bits = np.arange(1 << 15)[:, None] >> np.arange(15) & 1
    table = (bits.reshape(-1, 5, 3) << np.arange(5)[:, None]).sum(axis=1).astype(np.float32)
    cells = table.take(codes & 0x7FFF, axis=0) + 32 * table.take(codes >> 15 & 0x7FFF, axis=0)
    return cells / np.float32(grid) - 1


def _is_packed(path: Path) -> bool:
    """A corrupt file counts as packed, so that `read_packed` reports it."""
    if not zipfile.is_zipfile(path):
        return True
    with zipfile.ZipFile(path) as archive:
        return "planes.npy" in archive.namelist()


def _resample_points(points: Floats, count: int, rng: np.random.Generator) -> Floats:
    return points.take(np.resize(rng.permutation(len(points)), count), axis=0)


def _list_shapenet_files(directory: Path, split: str) -> Iterator[tuple[str, Path]]:
    list_path = directory / f"train_test_split/shuffled_{split}_file_list.json"
    tokens = (directory / _SYNSET_FILE).read_text(encoding="utf-8-sig", errors="replace").split()
    names = dict(zip(tokens[1::2], tokens[::2], strict=False))
    try:
        entries = [entry.split("/")[-2:] for entry in json.loads(list_path.read_bytes())]
        shapes = [(names[synset], directory / synset, model_id) for synset, model_id in entries]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{list_path} is not a list of shape_data/SYNSET/ID: {error}") from error
    for name, parent, model_id in shapes:
        if name not in _EXCLUDED_CATEGORIES:
            path = parent / f"{model_id}.txt"
            yield name, path if path.is_file() else parent / f"points/{model_id}.pts"


def _list_user_files(directory: Path, split: str) -> Iterator[tuple[str, Path]]:
    root = directory / split if (directory / split).is_dir() else directory
    other_split = "test" if split == "train" else "train"
    for path in sorted(root.rglob("*")):
        parts = path.relative_to(root).parts
        is_shape = is_cloud_file(path) or path.suffix.lower() in (*_MESH_SUFFIXES, ".csv")
        if is_shape and other_split not in parts and not any(part[0] == "." for part in parts):
            yield parts[0] if len(parts) > 1 else directory.resolve().name, path


def _read_shape(path: Path, count: int) -> Floats:
    # The .txt files of shape datasets append unnamed columns for normals and part labels.
    layout = "xyz" if path.suffix == ".txt" else ""
    points = _sample_mesh(path, count) if path.suffix.lower() in _MESH_SUFFIXES else None
    points = (read_cloud(path, layout) if points is None else points).astype(np.float64)
    if len(points) < (min_count := THRESHOLDS.min_shape_point_count):
        raise InputError(f"{path} has {len(points)} points; a shape needs at least {min_count}")
    center, radius = compute_bounding_sphere(points)
    if not radius > 0:
        raise InputError(f"{path}: all points are identical")
    return (points - center) / radius


def _sample_mesh(path: Path, count: int) -> Floats | None:
    """Return (count, 3) surface points, or None for a .ply file with no faces."""
    import open3d

    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        mesh = open3d.io.read_triangle_mesh(str(path))
    if mesh.get_surface_area() > 0:
        open3d.utility.random.seed(0)
        return np.array(mesh.sample_points_uniformly(count).points)
    if is_cloud_file(path):
        return None
    raise InputError(f"{path} is damaged or has no triangles")
