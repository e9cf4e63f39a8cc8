"""The training samples of the shape network."""

import math

import numpy as np
import pytest
import torch

from usip_core import ops
from usip_core.completion.partial_shapes import sample_viewpoints
from usip_core.training.recipes import SHAPE_RECIPES
from usip_core.training.shape_samples import make_samples


@pytest.fixture
def sphere():
    torch.manual_seed(0)
    return torch.from_numpy(sample_viewpoints(2048, np.random.default_rng(0)))


def test_published_recipe_cuts_holes_without_augmentation(sphere):
    samples = make_samples(sphere.expand(8, -1, -1), 512, SHAPE_RECIPES["pfnet"])
    assert samples.is_framed.tolist() == [True] * 8
    for partial, missing in zip(samples.partial, samples.missing, strict=True):
        assert torch.equal(torch.cat([partial, missing]).unique(dim=0), sphere.unique(dim=0))
        assert torch.cdist(missing, missing).max() < 2 * math.sin(math.radians(64))


def test_samples_lie_on_shape_in_their_target_frame(sphere):
    recipe = SHAPE_RECIPES["default"].replace_fields({"warp": 0.0, "whole_shapes": 0.2})
    samples = make_samples(sphere.expand(64, -1, -1), 512, recipe)
    partial, missing = map(samples.frame.to_local, (samples.partial, samples.missing))
    assert (missing.norm(dim=2) - 1).abs().max() < 0.01
    assert (partial.norm(dim=2) - 1).abs().mean(dim=1).max() < 0.02
    assert torch.equal(partial[samples.is_framed], samples.partial[samples.is_framed])
    for mask in (samples.is_framed, samples.is_view, samples.is_whole):
        assert 0 < mask.sum() < 32
    distances = [ops.compute_nearest_distances(sphere.numpy(), cloud) for cloud in partial.numpy()]
    hole_radii = np.max(distances, axis=1)
    assert hole_radii[samples.is_whole].max() < 0.6
    assert hole_radii[samples.is_view | samples.is_framed].min() > 0.6
