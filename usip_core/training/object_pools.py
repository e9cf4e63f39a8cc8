"""The pools of source scans for object training."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, as_cloud, choose_random_item, drop_invalid_returns
from usip_core.datasets.boxes import KNOWN_LABELS
from usip_core.datasets.labeled_scans import LabeledScan, find_labeled_scans
from usip_core.datasets.splits import read_places, split_validation
from usip_core.errors import InputError, WarningLog
from usip_core.io.formats.clouds import read_cloud
from usip_core.objects.detector import ObjectDetector
from usip_core.preprocessing.config import FrameOptions
from usip_core.preprocessing.preprocessed_scan import preprocess_cloud
from usip_core.simulation.actors import Cutout
from usip_core.simulation.mesh_library import MeshLibrary
from usip_core.training import object_sources as sources
from usip_core.training.object_sources import AnnotatedScan, SourceScan
from usip_core.training.pseudo_labels import label_place

# The fraction of scenes from each pool, if no pool is empty.
_FRACTIONS = {"streets": 0.1, "floors": 0.25, "negative": 0.06}
_FRACTIONS |= {"sector": 0.28, "surround": 0.19, "all round": 0.21}
_MAX_SCANS_PER_PLACE = 45
_VALIDATION_STRIDE = 5  # AP needs more scans than a loss does

type Places = list[list[LabeledScan]]
type _Loader = Callable[[], Sequence[SourceScan]]


class ObjectDataPaths(NamedTuple):
    """The values of the flags of the same names."""

    meshes: Path | None = None
    cars: Path | None = None
    scans: Sequence[Path] = ()
    deserted: Sequence[Path] = ()
    validation: Sequence[Path] = ()


@dataclass
class SourcePools:
    """Source scans by pool, each with a weight. A source is built when it is first drawn."""

    loaders: defaultdict[str, list[tuple[float, _Loader]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    cutouts: defaultdict[str, list[Cutout]] = field(default_factory=lambda: defaultdict(list))

    def add_simulated_worlds(self, seeds: range, library: MeshLibrary) -> None:
        """Add a street and a building floor for each of `seeds`."""
        for seed in seeds:
            self._add_loader(
                "streets", lambda s: [*sources.simulate_street_sources(s, library)], seed
            )
            self._add_loader("floors", lambda s: [*sources.simulate_floor_sources(s)], seed)

    def add_place(self, place: Sequence[AnnotatedScan], seed: int) -> None:
        """Add the scans of one place, and the cutouts of its objects."""
        sources.extract_cutouts(place, self.cutouts)
        track_ids = {name for scan in place if scan.labels for name in scan.labels.track_ids}
        # A drive counts by its individuals, and the root keeps it from outweighing single scans.
        size = min(len(place), 2 + len(track_ids) / 2) if track_ids else len(place)
        weight = size**0.5 / len(place)
        names = {name for scan in place if scan.labels for name in scan.labels.labels}
        for scan in place:
            if scan.labels and scan.labels.view.half_angle == np.pi:
                self._add_loader(
                    "all round", lambda s: [sources.make_surround_source(s)], scan, weight
                )
                continue
            if scan.labels:
                self._add_loader("sector", lambda s: [sources.make_sector_source(s)], scan, weight)
            # The teacher cannot label a new class outside the sector.
            if names <= KNOWN_LABELS:
                self._add_loader(
                    "surround", lambda s: [sources.make_surround_source(s)], scan, weight
                )
        for index, scan in enumerate(2 * list(place[:: len(place) // 4 + 1])):
            self._add_negative(sources.make_downscaled_source, scan.points, [seed, index])

    def add_negatives(self, clouds: Sequence[Floats], seed: int) -> None:
        """Add level (N, 3) `clouds` that show no object."""
        for index, points in enumerate(5 * list(clouds)):
            self._add_negative(sources.make_negative_source, points, [seed, index])

    def sample_source(self, rng: np.random.Generator) -> SourceScan:
        """Return a random source, by the pools' fractions and then by weight."""
        while True:
            # With no real streets, the simulated ones take the fraction of a real pool.
            is_simulated = self.loaders.keys() <= {"streets", "floors"}
            extra = {"streets": _FRACTIONS["surround"] * is_simulated}
            fractions = np.array([_FRACTIONS[name] + extra.get(name, 0) for name in self.loaders])
            pool = choose_random_item(rng, [*self.loaders.values()], fractions / fractions.sum())
            weights = np.array([weight for weight, _ in pool])
            _, load_sources = choose_random_item(rng, pool, weights / weights.sum())
            # A floor has no source if all of its scans are obstructed.
            if candidates := load_sources():
                return choose_random_item(rng, candidates)

    def _add_negative(
        self, build: Callable[..., SourceScan], points: Floats, seed: list[int]
    ) -> None:
        self._add_loader("negative", lambda s: [build(s, np.random.default_rng(seed))], points)

    def _add_loader[Value](
        self, name: str, build: Callable[[Value], list[SourceScan]], value: Value, weight: float = 1
    ) -> None:
        self.loaders[name].append((weight, functools.cache(functools.partial(build, value))))


def split_places(paths: ObjectDataPaths) -> tuple[Places, Places]:
    """Return training and validation places, which share no scan."""
    fingerprints: set[tuple[float, ...]] = set()
    validation = _find_distinct_places(paths.validation, fingerprints)
    places = _find_distinct_places(paths.scans, fingerprints)
    if validation:
        return places, validation
    labeled = [place for place in places if place[0].read_boxes]
    training, validation = split_validation(labeled, _VALIDATION_STRIDE)
    return training + [place for place in places if not place[0].read_boxes], validation


def _find_distinct_places(
    directories: Sequence[Path], fingerprints: set[tuple[float, ...]]
) -> Places:
    """Drop the scans whose fingerprints are known, and add the others' to `fingerprints`."""
    places = []
    for directory in directories:
        if not (scans_by_place := find_labeled_scans(directory, "train")):
            raise InputError(f"{directory} has no labeled scans; see docs/training.md#objects")
        for scans in scans_by_place.values():
            unique = []
            for scan in scans:
                points = drop_invalid_returns(read_cloud(scan.file))
                # Means in mm also identify a copy whose coordinates are rounded.
                fingerprint = len(points), *np.rint(1000 * np.abs(points).mean(axis=0, dtype=float))
                if fingerprint not in fingerprints:
                    fingerprints.add(fingerprint)
                    unique.append(scan)
            places.append(unique[:: len(unique) // _MAX_SCANS_PER_PLACE + 1])
    return [place for place in places if place]


def annotate_place(place: Sequence[LabeledScan], teacher: ObjectDetector) -> list[AnnotatedScan]:
    """Return the scans of one place with their labels, and with pseudo-labels if they need any."""
    clouds = [drop_invalid_returns(read_cloud(scan.file)) for scan in place]
    labels = [scan.read_boxes() if scan.read_boxes else None for scan in place]
    is_complete = not any(map(sources.needs_pseudo_labels, labels))
    pseudo_labels = [None] * len(place) if is_complete else label_place(clouds, teacher)
    false_boxes = map(functools.partial(sources.find_false_boxes, teacher=teacher), clouds, labels)
    return list(map(AnnotatedScan, clouds, labels, pseudo_labels, false_boxes))


def read_negatives(directories: Sequence[Path]) -> list[Floats]:
    """Return the (N, 3) scans of `directories`, each in its level frame."""
    loaders = chain.from_iterable(chain(*read_places(directories)))
    scans = (preprocess_cloud(as_cloud(load()), FrameOptions(), WarningLog()) for load in loaders)
    return [scan.get_level_cloud().xyz.numpy() for scan in scans]
