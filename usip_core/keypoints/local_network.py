"""Keypoints and descriptors from local 3D shape, without a ground plane or an up axis.

Nodes hold scalar and vector features, and layers read only lengths and dot products. So keypoints
are rotation-equivariant, and sigmas and descriptors are invariant. Weights files store layer names.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from usip_core import ops
from usip_core.keypoints.config import LocalConfig
from usip_core.keypoints.consensus import NodeOutputs, Proposals, pool_votes
from usip_core.keypoints.local_graph import LocalGraph
from usip_core.keypoints.refiner import Refiner
from usip_core.networks.layers import build_perceptron

_MIN_SIGMA = 0.01  # cells
_ATTENTION_WIDTH = 16


class MessagePassing(nn.Module):
    """Updates (M, C) scalars and (M, 3, V) vectors from the neighbors' relative geometry."""

    def __init__(self, config: LocalConfig) -> None:
        super().__init__()
        width, edge_width, vector_count = config.width, config.edge_width, config.vectors
        self.norm = nn.LayerNorm(width)
        self.ends = nn.Linear(width, 2 * edge_width)
        self.geometry = nn.Linear(3 * vector_count + 1, edge_width, bias=False)
        self.message = nn.Linear(edge_width, edge_width)
        self.mix = nn.Linear(2 * vector_count, vector_count, bias=False)
        self.update = build_perceptron(width + 2 * edge_width + 2 * vector_count, 2 * width, width)

    def forward(
        self, scalars: Tensor, vectors: Tensor, nodes: Tensor, neighbors: Tensor, spacing: float
    ) -> tuple[Tensor, Tensor]:
        normalized, count = self.norm(scalars), vectors.shape[2]
        ends = self.ends(normalized)
        directions, invariants, edges = ops.describe_edges(
            nodes / spacing, vectors, ends, neighbors
        )
        edges.addmm_(invariants.to(edges.dtype), self.geometry.weight.T.to(edges.dtype))
        pooled, sums = ops.pool_edges(self.message(edges.relu_()), directions, count)
        messages = sums * (4 / neighbors.shape[1])
        updates = self.mix(torch.cat([vectors, messages], dim=2))
        vectors, norms = ops.update_vectors(vectors, messages, updates)
        return scalars + self.update(torch.cat([normalized, pooled, norms], dim=1)), vectors


class LocalNetwork(nn.Module):
    """Maps a graph to per-node votes, pooled votes (both in cells) and unit descriptors."""

    def __init__(self, config: LocalConfig) -> None:
        super().__init__()
        self.config, width, edge_width = config, config.width, config.edge_width
        self.points = build_perceptron(ops.MEMBER_FEATURE_COUNT, edge_width, edge_width)
        self.stem = build_perceptron(2 * edge_width + config.vectors, width, width)
        self.rounds = nn.ModuleList(MessagePassing(config) for _ in config.rounds)
        self.norm = nn.LayerNorm(width)
        self.look = nn.Linear(ops.MEMBER_FEATURE_COUNT + config.vectors, _ATTENTION_WIDTH)  # keys
        self.ask = nn.Linear(width, _ATTENTION_WIDTH)  # queries
        self.weigh = nn.Linear(_ATTENTION_WIDTH, 2)  # logits of the plane and point terms
        self.head = nn.Sequential(nn.Linear(width + 4, width // 2), nn.ReLU(True))
        self.spread = nn.Linear(width // 2, 1)  # a vote's sigma
        self.describe = build_perceptron(width, 2 * width, config.size)
        self.sigma_head = build_perceptron(width // 2 + 3, width // 2, 1)
        if config.refiner.candidates:
            self.refiner = Refiner(config.refiner, width // 2, config.vectors + 1, 0)

    def forward(self, graph: LocalGraph) -> tuple[NodeOutputs, Tensor]:
        geometry, inputs = ops.describe_members(graph.points, graph.nodes, graph.members)
        count, normal = self.config.vectors // 2, geometry.mean(dim=1, keepdim=True)[..., 3:]
        pooled, sums = ops.pool_edges(self.points(inputs.flatten(0, 1)), geometry, 2 * count - 1)
        sums = torch.cat([sums[:, :3, :count], sums[:, 3:, count:]], dim=2) * (8 / inputs.shape[1])
        vectors = torch.cat([2 * normal.mT, sums], dim=2)
        scalars = self.stem(torch.cat([pooled, (vectors * normal.mT).sum(dim=1)], dim=1))
        vectors = ops.normalize_softly(vectors)
        for layer, level in zip(self.rounds, self.config.rounds, strict=True):
            neighbors, spacing = graph.neighbors[:, level], self.config.spacings[level]
            scalars, vectors = layer(scalars, vectors, graph.nodes, neighbors, spacing)

        scalars = self.norm(scalars)
        keys = self.look(torch.cat([inputs, geometry[..., :3] @ (2 * vectors)], dim=2))
        logits = self.weigh((keys + self.ask(scalars)[:, None]).relu_())
        with torch.autocast("cuda" if scalars.is_cuda else "cpu", enabled=False):
            shift, conditioning = ops.solve_corners(geometry, (3 * logits.float()).softmax(dim=1))
        features = self.head(torch.cat([scalars, conditioning], dim=1)).float()
        sigma = functional.softplus(self.spread(features).float()[:, 0]) + _MIN_SIGMA
        descriptors = functional.normalize(self.describe(scalars).float(), dim=1)
        votes = Proposals(graph.nodes + shift, sigma, features)
        bandwidth = self.config.vote_bandwidth
        shifted = pool_votes(votes, graph.neighbors[:, 0], bandwidth, self.sigma_head)
        axes = torch.cat([vectors.float(), functional.normalize(graph.nodes)[..., None]], dim=2)
        return NodeOutputs(votes, shifted, graph.neighbors[:, 0], axes), descriptors
