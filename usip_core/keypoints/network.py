"""USIP's feature proposal network."""

import torch
from torch import Tensor, nn

from usip_core import ops
from usip_core.geometry import rotate_z
from usip_core.keypoints.config import DetectorConfig
from usip_core.keypoints.consensus import Consensus, NodeOutputs, Proposals, pool_votes
from usip_core.keypoints.grouping import NodeGroups, compute_view_axes, pad_groups
from usip_core.keypoints.refiner import Refiner
from usip_core.networks.layers import Dense, Mlp

_MIN_SIGMA = 0.001  # m


class ContextRound(nn.Module):
    """A residual message-passing step that widens each node's receptive field."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.message = Dense(3 + width, width // 2, activation)
        self.update = Mlp(width // 2 + width, (2 * width, width), activation, linear_output=True)

    def forward(self, nodes: Tensor, offsets: Tensor, neighbors: Tensor) -> Tensor:
        k = len(neighbors) // len(nodes)
        messages = self.message.forward_concatenated(offsets, nodes, neighbors, k)
        return nodes + self.update(torch.cat([messages, nodes], dim=1))


class DetectorNetwork(nn.Module):
    """Maps groups to one proposal per node. Apply `consensus` to each view's proposals."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config, activation = config, config.activation
        cell_width, fusion_width = config.cell_widths[-1], config.fusion_widths[-1]
        self.point_net = Mlp(3 + config.attribute_count, config.point_widths, activation, True)
        self.cell_net = Mlp(2 * config.point_widths[-1], config.cell_widths, activation, True)
        self.pair_net = Mlp(3 + cell_width, config.pair_widths, activation)
        self.fusion_net = Mlp(2 * config.pair_widths[-1], config.fusion_widths, activation)
        rounds = (ContextRound(fusion_width, activation) for _ in range(config.context_rounds))
        self.context = nn.ModuleList(rounds)
        self.head = Mlp(cell_width + fusion_width, config.head_widths, activation)
        self.output = Dense(config.head_widths[-1], 4, activation=None)
        nn.init.normal_(self.output.weight, std=1e-4)  # each keypoint starts at its node
        self.consensus = Consensus(config) if config.vote_bandwidth else nn.Identity()
        if config.refiner.candidates:
            self.refiner = Refiner(config.refiner, config.head_widths[-1], 3, 1)

    def lower_precision(self, dtype: torch.dtype) -> None:
        """Convert to `dtype` for inference, except the layers that output positions and sigmas."""
        for stage in self.children():
            if stage not in (self.output, self.consensus) and not isinstance(stage, Refiner):
                stage.to(dtype)

    def forward(self, groups: NodeGroups) -> Proposals:
        dtype = self.head.get_layers()[0].weight.dtype
        if dtype == torch.float32 or groups.centers.is_cuda:
            return self._predict_proposals(groups, dtype)
        # On a CPU, bfloat16 layers are compiled and cached per input size, at megabytes each.
        proposals = self._predict_proposals(pad_groups(groups), dtype)
        return Proposals(*(rows[: len(groups.centers)] for rows in proposals))

    def pool_votes(self, votes: Proposals, groups: NodeGroups) -> NodeOutputs:
        """Return the refiner's input. Unlike `consensus`, it takes several views at once."""
        neighbors, head = (
            groups.neighbors.view(len(groups.centers), -1),
            self.get_submodule("consensus.judge"),
        )
        pooled = pool_votes(votes, neighbors, self.config.vote_bandwidth, head)
        return NodeOutputs(votes, pooled, neighbors, compute_view_axes(groups.bearings))

    def _predict_proposals(self, groups: NodeGroups, dtype: torch.dtype) -> Proposals:
        node_count, k = len(groups.centers), self.config.neighbours
        offsets = groups.neighbor_offsets.to(dtype)

        points = self.point_net(groups.point_inputs.to(dtype))
        cells = ops.compute_segment_max(points, groups.node_indices, node_count)
        points = self.cell_net.forward_concatenated(points, cells, groups.node_indices)
        cells = ops.compute_segment_max(points, groups.node_indices, node_count)

        edges = self.pair_net.forward_concatenated(offsets, cells, groups.neighbors)
        indices = torch.arange(node_count, device=edges.device)[:, None].expand(-1, k).flatten()
        nodes = ops.compute_group_max(edges, k)
        nodes = self.fusion_net.forward_concatenated(edges, nodes, indices, k)
        for layer in self.context:
            nodes = layer(nodes, offsets, groups.neighbors)

        features = self.head(torch.cat([cells, nodes], dim=1)).float()
        outputs = self.output(features).float()
        xyz = groups.centers + rotate_z(outputs[:, :3], groups.bearings)
        return Proposals(xyz, nn.functional.softplus(outputs[:, 3]) + _MIN_SIGMA, features)
