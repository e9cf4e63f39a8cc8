"""The object network: a proposer, one crop network per class group, and a surface decoder."""

import torch
from torch import Tensor, nn

from usip_core.completion.config import CompletionConfig
from usip_core.completion.decoder import Decoder, Pyramid
from usip_core.completion.encoder import Encoding, build_encoder, sample_in_fps_order
from usip_core.networks.layers import Dense, get_constant
from usip_core.objects.box_head import BoxHead, BoxPrediction
from usip_core.objects.config import ClassGroup, VehicleConfig
from usip_core.objects.crops import GLOBAL_FEATURE_COUNT, POINT_FEATURE_COUNT, Crops
from usip_core.objects.pointnet import PointNetEncoder
from usip_core.objects.proposer import Proposer


class CropNetwork(nn.Module):
    """Classifies the crops of one class group and regresses their boxes."""

    def __init__(self, config: CompletionConfig, group: ClassGroup) -> None:
        super().__init__()
        self.group, width = group, config.code_width
        self.encoder = (
            PointNetEncoder(group.object_class, width // 2, width)
            if group.object_class.pointnet_width
            else build_encoder(POINT_FEATURE_COUNT, config)
        )
        self.surroundings = Dense(GLOBAL_FEATURE_COUNT, width // 2)
        self.joint = Dense(width + width // 2, width)
        self.box_head = BoxHead(width, group)

    def forward(self, crops: Crops) -> tuple[BoxPrediction, Tensor]:
        """Return the prediction for each of P crops, and the (P, code_width) latent codes."""
        points, global_features = crops.build_network_inputs()
        context_code = self.surroundings(global_features).float()
        if isinstance(self.encoder, PointNetEncoder):
            point_code = self.encoder(points, crops, context_code)
        else:
            points = sample_in_fps_order(points, self.group.point_count)
            point_code = self.encoder(points).code.float()
        code = self.joint(torch.cat([point_code, context_code], dim=1))
        return self.box_head(code), code


class VehicleNetwork(CropNetwork):
    """The vehicles' crop network, which also owns all the other parts of the model."""

    def __init__(self, config: VehicleConfig) -> None:
        vehicles, *people = config.class_groups
        super().__init__(config, vehicles)
        self.config, self.decoder, self.proposer = config, Decoder(config), Proposer(config)
        self.people = CropNetwork(config.person_encoder, people[0]) if people else None

    @property
    def crop_networks(self) -> list[CropNetwork]:
        """One network per class group."""
        return [self, self.people] if self.people else [self]

    def lower_precision(self, dtype: torch.dtype) -> None:
        """Cast the proposer and the encoders for inference. Heads and decoder stay in float32."""
        for module in (self.proposer, *(network.encoder for network in self.crop_networks)):
            module.to(dtype)

    def decode_left_surfaces(self, code: Tensor) -> Pyramid:
        """Return the left half surfaces in the unit box. By symmetry only this half is learned."""
        return self.decoder(Encoding(code), self.config.generated[0], code.new_empty(0))

    def decode_full_surfaces(self, code: Tensor) -> Tensor:
        """Return (V, M, 3) points in the unit box: the left half, then its mirror image."""
        left = self.decode_left_surfaces(code).fine.clamp(-0.5, 0.5)
        return torch.cat([left, left * get_constant((1.0, -1.0, 1.0), code.device)], dim=1)
