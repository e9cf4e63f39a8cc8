"""PF-Net's point pyramid decoder."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core.completion.config import COARSE_POINT_COUNT, MEDIUM_POINT_COUNT, CompletionConfig
from usip_core.completion.encoder import Encoding
from usip_core.completion.refiner import FeatureRefiner, PositionRefiner

_COARSE_UPSAMPLING = MEDIUM_POINT_COUNT // COARSE_POINT_COUNT
_OFFSET_SCALE = 0.1  # a typical offset relative to the shape, so the layers need not learn it


class Pyramid(NamedTuple):
    """The same surface at three densities, each (B, count, 3)."""

    coarse: Tensor
    medium: Tensor
    fine: Tensor


def _build_relu_layers(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain.from_iterable(layers))


class Upsampler(nn.Module):
    """Replaces each of (B, N, 3) parents by `factor` children, with one head per factor."""

    def __init__(self, widths: tuple[int, ...], factors: list[int]) -> None:
        super().__init__()
        self.hidden = _build_relu_layers(*widths)
        self.heads = nn.ModuleDict({str(n): nn.Linear(widths[-1], 3 * n) for n in factors})

    def forward(self, parents: Tensor, features: Tensor, factor: int) -> Tensor:
        offsets = self.heads[str(factor)](self.hidden(features)).float().unflatten(2, (-1, 3))
        return parents[:, :, None].add(offsets, alpha=_OFFSET_SCALE).flatten(1, 2)


class Decoder(nn.Module):
    """Maps an encoding of `cloud` to a pyramid with `count` fine points around `center`."""

    def __init__(self, config: CompletionConfig) -> None:
        super().__init__()
        fine, medium, coarse = config.decoder_widths
        medium_width, *medium_hidden = config.middle_row_widths
        fine_width, *fine_hidden = config.fine_row_widths
        self.to_fine = _build_relu_layers(config.code_width, fine)
        self.to_middle = _build_relu_layers(fine, medium)
        self.coarse = _build_relu_layers(medium, coarse)
        self.coarse.append(nn.Linear(coarse, 3 * COARSE_POINT_COUNT))
        self.middle_rows = _build_relu_layers(medium, COARSE_POINT_COUNT * medium_width)
        self.fine_rows = _build_relu_layers(fine, MEDIUM_POINT_COUNT * fine_width)
        self.has_refinement = config.refining_layers > 0
        if self.has_refinement:
            first, second, third = config.refining_widths
            depth, region_width = config.refining_layers, config.widths[-1]
            self.coarse_refiner = FeatureRefiner(medium_width + first, first, depth, region_width)
            self.middle_refiner = FeatureRefiner(fine_width + first, second, (depth + 1) // 2)
            self.polisher = PositionRefiner(second, third)
            self.broadcast = nn.Linear(fine, first)
            self.identities = nn.Parameter(0.3 * torch.randn(COARSE_POINT_COUNT, first))
            medium_width, fine_width = first, second
        self.middle = Upsampler((medium_width, *medium_hidden), [_COARSE_UPSAMPLING])
        factors = [count // MEDIUM_POINT_COUNT for count in config.generated]
        self.fine = Upsampler((fine_width, *fine_hidden), factors)

    def forward(
        self, encoding: Encoding, count: int, cloud: Tensor, center: Tensor | float = 0.0
    ) -> Pyramid:
        return self.decode_with_features(encoding, count, cloud, center)[0]

    def decode_with_features(
        self, encoding: Encoding, count: int, cloud: Tensor, center: Tensor | float
    ) -> tuple[Pyramid, Tensor]:
        """Return the pyramid, and the (B, 128, C) features of its medium points."""
        fine_vector = self.to_fine(encoding.code)
        medium_vector = self.to_middle(fine_vector)
        coarse = center + self.coarse(medium_vector).float().unflatten(1, (-1, 3))

        rows = self.middle_rows(medium_vector).unflatten(1, (COARSE_POINT_COUNT, -1))
        if self.has_refinement:
            context = self.broadcast(fine_vector)[:, None] + self.identities.to(rows.dtype)
            rows = torch.cat([rows, context], dim=2)
            rows = self.coarse_refiner(coarse, rows, cloud, encoding.regions)
        medium = self.middle(coarse, rows, _COARSE_UPSAMPLING)

        fine_rows = self.fine_rows(fine_vector).unflatten(1, (MEDIUM_POINT_COUNT, -1))
        if self.has_refinement:
            fine_rows = torch.cat([fine_rows, rows.repeat_interleave(_COARSE_UPSAMPLING, 1)], dim=2)
            fine_rows = self.middle_refiner(medium, fine_rows, cloud)
        fine = self.fine(medium, fine_rows, count // MEDIUM_POINT_COUNT)
        if self.has_refinement:
            fine = self.polisher(fine, medium, fine_rows, cloud)
        return Pyramid(coarse, medium, fine), fine_rows
