"""Proposal generation: every occupied cell of a bird's-eye view votes for a coarse box.

There is no clustering, so a car that touches a hedge or is split by an occlusion is one proposal.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.networks.do_conv import DoConv
from usip_core.networks.layers import Dense, Mlp, get_constant
from usip_core.objects.box_head import decode_size
from usip_core.objects.config import THRESHOLDS, ObjectClass, VehicleConfig
from usip_core.ops.bev import BIN_COUNT, get_pattern_size

_DILATIONS = (1, 2, 1, 3)  # cells; the combined receptive field spans a bus
_ROW_MULTIPLE = 128


def encode_yaw(yaws: Tensor) -> Tensor:
    """Return (C, 4): the cosine and sine of 2 * yaw, then of 4 * yaw."""
    double, quadruple = 2 * yaws, 4 * yaws
    return torch.stack([double.cos(), double.sin(), quadruple.cos(), quadruple.sin()], dim=1)


class SparseBev(NamedTuple):
    """The occupied cells of a bird's-eye view, with some empty ones as padding."""

    cells: Tensor  # (C,) indices into the grid
    is_occupied: Tensor  # (C,)
    patterns: Tensor  # (C, P) as `ops.compute_occupancy` returns them
    centers: Tensor  # (C, 2) in meters, in the level frame
    neighbors: Tensor  # (C, dilations, 9) 1 + the row of each neighbor, or 0 if it is empty


def compute_neighbor_cells(cells: Tensor, grid_size: int) -> Tensor:
    """Return the (C, dilations, 9) grid indices of the windows around (C,) `cells`."""
    window = [u * grid_size + v for u, v in itertools.product((-1, 0, 1), repeat=2)]
    offsets = tuple(tuple(step * offset for offset in window) for step in _DILATIONS)
    return cells[:, None, None] + get_constant(offsets, cells.device)


def compute_cell_centers(cells: Tensor, grid_size: int) -> Tensor:
    """Return the (C, 2) centers of (C,) `cells`, in meters in the level frame."""
    return torch.stack([cells // grid_size, cells % grid_size], dim=1) - (grid_size - 1) / 2


def build_sparse_bev(voxels: Tensor, config: VehicleConfig) -> tuple[SparseBev, Tensor]:
    """Return the view of (V, 4) `voxels`, and (V,) values of 1 + the row of each voxel, or 0."""
    size, min_count = config.bev_grid_size, THRESHOLDS.min_cell_voxel_count
    patterns, counts, voxel_cells = ops.compute_occupancy(voxels, config.bev_layer_heights, size)
    cells = ops.find_true_rows(counts >= min_count, _ROW_MULTIPLE)
    is_occupied, cell_rows = counts[cells] >= min_count, torch.zeros_like(counts, dtype=torch.long)
    cell_rows[cells] = torch.arange(1, len(cells) + 1, device=cells.device) * is_occupied
    # Occupied cells keep a margin from the border. The others use cell 0, whose window wraps.
    neighbors = cell_rows.take(compute_neighbor_cells(cells.where(is_occupied, 0), size))
    centers = compute_cell_centers(cells, size)
    bev = SparseBev(cells, is_occupied, ops.take_rows(patterns, cells), centers, neighbors)
    return bev, cell_rows.take(voxel_cells)


class Votes(NamedTuple):
    """One row per cell, or per subcell in row-major order."""

    logits: Tensor  # (C,) objectness; -inf where there is no point
    centers: Tensor  # (C, 2) in meters, in the level frame
    log_sizes: Tensor  # (C, 3) as `encode_size` returns them
    yaw_encoding: Tensor  # (C, 4) as `encode_yaw` returns it

    def select_proposals(
        self, min_logit: float, max_count: int, object_class: ObjectClass
    ) -> tuple[Tensor, Tensor]:
        """Return one scan's descending (P,) logits, padded with -inf, and (P, 7) boxes at z = 0."""
        rows = ops.find_true_rows(self.logits > min_logit)
        logits, centers = self.logits[rows], nn.functional.pad(self.centers[rows], (0, 1))
        maxima = ops.suppress_non_maxima(centers, -logits, object_class.spacing, max_count)
        votes = self.select_rows(rows[maxima])
        logits = votes.logits.where((maxima >= 0) & (votes.logits > min_logit), -math.inf)
        return logits, votes.decode_boxes(object_class)

    def select_rows(self, rows: Tensor) -> "Votes":
        """Return the votes at the indices `rows`."""
        return Votes(*(field[rows] for field in self))

    def decode_boxes(self, object_class: ObjectClass) -> Tensor:
        """Return the (C, 7) boxes of the votes, at z = 0."""
        # One planar side determines the yaw modulo 90°, even where the long axis is ambiguous.
        cos2, sin2, cos4, sin4 = self.yaw_encoding.unbind(dim=1)
        double_yaw = torch.atan2(sin4, cos4) / 2
        is_transverse = cos2 * double_yaw.cos() + sin2 * double_yaw.sin() < 0
        yaw = double_yaw.add(is_transverse, alpha=math.pi) / 2
        sizes = decode_size(self.log_sizes, object_class)
        return torch.column_stack([nn.functional.pad(self.centers, (0, 1)), sizes, yaw])


class SparseResidualBlock(nn.Module):
    def __init__(self, width: int, bottleneck_width: int) -> None:
        super().__init__()
        message_width = bottleneck_width or 3 * width // 8
        self.narrow = Dense(width, message_width)
        self.convolution = DoConv(9, message_width, bottleneck_width or width)
        self.widen = Dense(bottleneck_width, width) if bottleneck_width else nn.Identity()

    def forward(self, rows: Tensor, neighbor_indices: Tensor) -> Tensor:
        messages = nn.functional.pad(self.narrow(rows), (0, 0, 1, 0))
        if messages.requires_grad:
            # Atomic additions to the empty row would serialize the backward pass on a GPU.
            is_occupied = neighbor_indices > 0
            own_rows = torch.arange(len(rows), device=rows.device)[:, None]
            indices = neighbor_indices.where(is_occupied, own_rows).flatten()
            windows = messages.index_select(0, indices) * is_occupied.reshape(-1, 1)
        else:
            windows = ops.take_rows(messages, neighbor_indices.flatten())
        return rows + self.widen(self.convolution(windows.view(len(rows), 9 * messages.shape[1])))


class Proposer(nn.Module):
    def __init__(self, config: VehicleConfig) -> None:
        super().__init__()
        width, self.subdivision = config.proposer_width, config.person_subdivision
        self.stem = Dense(get_pattern_size(config.bev_layer_heights) + 3, width)
        self.rounds = nn.ModuleList(
            SparseResidualBlock(width, config.proposer_bottleneck)
            for _ in range(config.proposer_depth)
        )
        hidden = 2 * config.proposer_bottleneck or width
        self.head = Mlp(width, (hidden, 10), linear_output=True)
        nn.init.normal_(self.head.get_layers()[-1].weight, std=1e-2)
        self.people_head = None
        if config.finds_people:
            self.people_head = Mlp(2 * width, (hidden, 3 * self.subdivision**2), linear_output=True)
            nn.init.normal_(self.people_head.get_layers()[-1].weight, std=1e-2)

    def forward(self, bev: SparseBev) -> list[Votes]:
        """Return the votes per class group."""
        ranges = bev.centers.norm(dim=1, keepdim=True)
        inputs = [bev.patterns, bev.centers / ranges, (ranges / 20).log()]
        inputs = [part.to(self.stem.weight.dtype) for part in inputs]
        rows = stem_rows = self.stem(torch.cat(inputs, dim=1))
        for block, neighbors in zip(self.rounds, itertools.cycle(bev.neighbors.unbind(dim=1))):
            rows = block(rows, neighbors)
        logits, shifts, log_sizes, yaw_encoding = self.head(rows).float().split([1, 2, 3, 4], dim=1)
        logits = (logits[:, 0] - 2).where(bev.is_occupied, -math.inf)
        votes = [Votes(logits, bev.centers + shifts, log_sizes / 4, yaw_encoding)]
        if self.people_head:
            outputs = self.people_head(torch.cat([rows, stem_rows], dim=1)).float()
            votes.append(self._decode_person_votes(outputs.unflatten(1, (-1, 3)), bev))
        return votes

    def _decode_person_votes(self, outputs: Tensor, bev: SparseBev) -> Votes:
        """Two people can share a cell, so each subcell with a point has a vote of its own."""
        side, bins = self.subdivision, BIN_COUNT // self.subdivision
        footprints = bev.patterns.unflatten(1, (-1, BIN_COUNT**2)).amax(dim=1)
        has_points = footprints.view(-1, side, bins, side, bins).amax(dim=(2, 4)).flatten(1) > 0
        logits = (outputs[..., 0] - 3).where(has_points & bev.is_occupied[:, None], -math.inf)
        centers = (bev.centers[:, None] + outputs[..., 1:] / 2).flatten(0, 1)
        # A person has no planar sides, so the proposal has a fixed size and faces the sensor.
        yaw_encoding = encode_yaw(torch.atan2(centers[:, 1], centers[:, 0]).detach())
        return Votes(logits.flatten(), centers, centers.new_zeros(len(centers), 3), yaw_encoding)
