"""Splits shapes into training and validation, and samples batches across categories."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from usip_core.arrays import Floats, Indices

_VALIDATION_STRIDE = 20

IndexSampler = Callable[[np.random.Generator], Tensor]


def make_index_samplers(
    groups: Sequence[Floats], batch_size: int, category_balance: float
) -> tuple[IndexSampler, IndexSampler]:
    """Return the training and validation samplers of (B,) indices into the concatenated `groups`.

    Validation samples each group equally often.
    """
    categories = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    phases = np.concatenate([np.arange(len(group)) % _VALIDATION_STRIDE for group in groups])

    def make_sampler(rows: Indices, balance: float) -> IndexSampler:
        cdf = np.cumsum(np.bincount(categories[rows])[categories[rows]] ** -balance)
        return lambda rng: torch.from_numpy(
            rows[cdf.searchsorted(rng.random(batch_size) * cdf[-1])]
        )

    training, validation = np.flatnonzero(phases != 1), np.flatnonzero(phases == 1)
    validation = validation if len(validation) else training
    return make_sampler(training, category_balance), make_sampler(validation, 1.0)
