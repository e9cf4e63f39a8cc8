"""The result of completing one object."""

from typing import NamedTuple

from usip_core.arrays import Floats, Indices


class CompletedShape(NamedTuple):
    indices: Indices  # (N,) rows of the input that belong to the object
    generated: Floats  # (M, 3) in the input's frame and unit
    frame: Floats  # (4, 4) similarity transform from the input's frame to the network's, with y up
