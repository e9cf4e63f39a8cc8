"""Vehicle-sized crates and racks, for measuring false positives. No training uses these worlds."""

import itertools

import numpy as np

from usip_core.simulation import furniture
from usip_core.simulation.meshes import block, merge
from usip_core.simulation.world import Label, Part, World


class Warehouse(World):
    """Rows of crates and racks around a free area at the origin. An odd seed gives an open yard."""

    def __init__(self, seed: int) -> None:
        rng, goods = np.random.default_rng(seed), []
        building = block(160, 160, 1).placed((0, 0, -1)) if seed % 2 else block(64, 44, 7)
        for x, y in itertools.product(np.arange(-27, 28, 6.0), (-17, -11, -4.5, 4.5, 11, 17)):
            crate = block(*rng.uniform((1.0, 1.0, 0.9), (4.8, 2.2, 2.2)))
            mesh = crate if rng.random() < 0.65 else furniture.make_rack(rng)
            if rng.random() < 0.6:
                goods.append(mesh.placed((x, y + rng.normal(0, 0.4), 0), rng.normal(0, 0.15)))
        super().__init__([Part(building, Label.BUILDING), Part(merge(goods), Label.OTHER)])
