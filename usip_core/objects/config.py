"""Object detection: user options, decision thresholds, and the config stored with the weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from usip_core.completion.config import CompletionConfig
from usip_core.config import Config, option
from usip_core.errors import InputError
from usip_core.labels import LABELS, PERSON_LABELS, VEHICLE_LABELS, parse_labels
from usip_core.preprocessing.config import DEFAULT_MAX_RANGE, ScanKeywords, ScanOptions

_METERS = (0.0, 20.0)


@dataclass(frozen=True)
class DetectionThresholds:
    min_cell_voxel_count: int = 2  # voxels; a sparser bird's-eye-view cell does not vote
    vehicle_margin: float = 0.2  # m around a box within which points belong to the object
    person_margin: float = 0.06  # m, likewise
    max_person_distance: float = 1.3  # m from a vehicle; a farther person takes none of its points
    occupant_margin: float = -0.1  # m; a person centered in the shrunken vehicle box is an occupant
    max_shared_fraction: float = 0.3  # of a box's points in higher-scoring boxes; else a duplicate
    max_ego_distance: float = 2.0  # m from the sensor to a box that may be the robot's body
    max_ego_point_count: int = 300  # points; another vehicle that close returns far more
    max_vehicle_height: float = 4.05  # m above the ground; the tallest truck
    max_overheight_fraction: float = 0.01  # of a box's points; a box with more is a wall
    max_hit_distance: float = 0.15  # m along a ray from its return to a point that it observed
    max_dense_range: float = 20.0  # m; farther rays are too sparse to mark points as observed
    beltline_fraction: float = 0.6  # of a vehicle's height; higher rays may pass through glass
    min_generated_fraction: float = 0.25  # of the surface points; a vehicle with fewer is rejected
    tile_margin: float = 2.0  # m; two tiles may each locate an object in the other, so both keep it


THRESHOLDS = DetectionThresholds()


@dataclass(frozen=True)
class CompleterOptions(ScanOptions):
    min_score: float = option(0.5, "Minimum score of a reported object.", (0.0, 1.0))


class CompleterKeywords(ScanKeywords, total=False):
    min_score: float


@dataclass(frozen=True)
class TableOptions(Config):
    whole_scan: bool = option(False, "Add all other points as object -1, with a ground flag.")


@dataclass(frozen=True)
class ObjectClass(Config):
    """The priors and score calibration of one class group. Lengths are in meters."""

    typical_size: tuple[float, ...] = option((4.2, 1.72, 1.52), "Anchor box size.", (0.05, 30.0))
    log_size_limits: tuple[float, ...] = option(
        (-0.7, 1.5), "Minimum and maximum of log(size / typical_size).", (-5.0, 5.0)
    )
    spacing: float = option(1.5, "Non-maximum suppression radius for proposal centers.", _METERS)
    own_margins: tuple[float, ...] = option(
        (0.3, 0.3, 0.3), "Margins of a proposal's box that enclose its points.", _METERS
    )
    context_margins: tuple[float, ...] = option(
        (1.3, 1.0, 1.2), "Margins of a proposal's box that enclose its context.", _METERS
    )
    least_logit: float = option(-2.0, "Minimum logit of a proposal.", (-9.0, 9.0))
    fewest_voxels: int = option(12, "Minimum voxel count of a proposal.", (1, 1000))
    has_labels: bool = option(False, "A head predicts the label and the IoU of the box.")
    extra_labels: tuple[str, ...] = option(
        (), "Classes that a fine-tuning has added to the group.", parse=parse_labels
    )
    pointnet_width: int = option(
        0, "Width of the PointNet crop encoder; 0 selects the completion encoder.", (0, 1024)
    )
    # The defaults are a logistic fit on simulated streets and on held-out meshes.
    head_weight: float = option(0.92, "The weight of the box head's logit in the score.")
    proposal_weight: float = option(0.38, "The weight of the proposal's logit in the score.")
    bias: float = option(-0.08, "Bias of the score's logit.")
    iou_penalty: float = option(
        0.15, "Fraction of its score that a box with the lowest predicted IoU loses.", (0.0, 1.0)
    )
    truck_bias: float = option(-0.95, "Additional bias for a box longer than truck_length.")
    truck_length: float = option(6.2, "A longer box is a truck or a bus.", (0.0, 100.0))

    def check_consistency(self) -> None:
        triples = self.typical_size, self.own_margins, self.context_margins
        if set(map(len, triples)) != {3} or len(self.log_size_limits) != 2:
            raise InputError("typical_size and margins need 3 values, and log_size_limits needs 2")
        if self.extra_labels and not self.has_labels:
            raise InputError("extra_labels need a model with has_labels, such as 'default'")


class ClassGroup(NamedTuple):
    """The labels that one crop network classifies, and its input point count per proposal."""

    labels: tuple[str, ...]
    object_class: ObjectClass
    point_count: int


@dataclass(frozen=True)
class VehicleConfig(CompletionConfig):
    """`generated` counts one side of a vehicle; the other is its mirror image."""

    proposer_width: int = option(64, "Feature count per bird's-eye-view cell.", (8, 1024))
    proposer_depth: int = option(4, "Residual blocks of the proposer.", (1, 64))
    proposer_bottleneck: int = option(
        0, "Output width of their convolutions; 0 convolves directly to proposer_width.", (0, 1024)
    )
    bev_levels: tuple[float, ...] = option(
        # These lie between sills, hoods, windows, car roofs and van roofs.
        (0.55, 0.9, 1.3, 1.75, 2.4),
        "Boundaries between the bird's-eye-view height layers, in meters.",
        _METERS,
    )
    ground_clearance: float = option(0.22, "Maximum height of a ground point, in meters.", _METERS)
    ceiling: float = option(4.2, "Maximum point height above the ground, in meters.", _METERS)
    voxel_size: float = option(0.1, "Voxel size for downsampling, in meters.", (0.01, 5.0))
    radius: float = option(50.0, "Maximum detection range, in meters.", (1.0, 300.0))
    sparse_range: float = option(
        300.0,
        "Range in meters beyond which crops keep ground points, which may belong to an object.",
        (0.0, 300.0),
    )
    vehicle: ObjectClass = ObjectClass()
    finds_people: bool = option(False, "Also detect pedestrians and cyclists.")
    person_subdivision: int = option(1, "Person votes along each side of a cell: 1 or 2.", (1, 2))
    person: ObjectClass = ObjectClass(
        typical_size=(0.9, 0.9, 1.7),
        log_size_limits=(-1.0, 1.1),
        spacing=0.45,
        own_margins=(0.35, 0.35, 0.4),
        context_margins=(1.2, 1.2, 1.6),
        fewest_voxels=5,
        has_labels=True,
        head_weight=0.8,
        proposal_weight=0.3,
        bias=0.0,
        truck_bias=0.0,
    )
    person_encoder: CompletionConfig = CompletionConfig(
        points=96,
        scales=1,
        window=8,
        widths=(16, 32, 48, 96, 96),
        attention_layers=1,
        code_width=128,
    )

    @property
    def bev_grid_size(self) -> int:
        """Side length in cells: covers the far end of a vehicle at `radius`, and a margin."""
        return 2 * (math.ceil(self.radius) + 6)

    @property
    def input_range(self) -> float:
        """Range of the input points that the model needs, in meters."""
        return max(self.radius + 3, DEFAULT_MAX_RANGE)

    @property
    def bev_layer_heights(self) -> tuple[float, ...]:
        return self.ground_clearance, *self.bev_levels

    @property
    def class_groups(self) -> list[ClassGroup]:
        vehicle, person = self.vehicle, self.person
        vehicles = ClassGroup(VEHICLE_LABELS + vehicle.extra_labels, vehicle, self.points)
        people = ClassGroup(PERSON_LABELS + person.extra_labels, person, self.person_encoder.points)
        return [vehicles, people] if self.finds_people else [vehicles]

    @property
    def labels(self) -> tuple[str, ...]:
        """The built-in classes, then the added ones."""
        return LABELS + self.vehicle.extra_labels + self.person.extra_labels

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.cues or self.refining_layers or len(self.generated) > 1:
            raise InputError(
                "vehicle models take no cues, no refining_layers and one generated count"
            )
        if len(set(self.labels)) < len(self.labels):
            raise InputError(f"extra_labels repeat a class: {', '.join(self.labels)}")


VEHICLE_PRESETS = {
    "default": VehicleConfig(
        points=192,
        code_width=192,
        decoder_widths=(64, 64, 64),
        middle_row_widths=(8,),
        fine_row_widths=(16, 48),
        generated=(1024,),
        radius=72.0,
        sparse_range=35.0,
        proposer_width=96,
        proposer_depth=5,
        proposer_bottleneck=32,
        bev_levels=(0.55, 0.9, 1.1, 1.3, 1.52, 1.75, 2.05, 2.4, 3.1),
        vehicle=ObjectClass(
            least_logit=-1.5,
            fewest_voxels=4,
            has_labels=True,
            pointnet_width=64,
            head_weight=0.8,
            proposal_weight=0.3,
            bias=-1.0,
            iou_penalty=0.4,
            truck_bias=0.6,  # offsets the IoU penalty, since a long vehicle's box is less certain
        ),
        finds_people=True,
        person_subdivision=2,
        person=VehicleConfig.person.replace_fields(
            {"pointnet_width": 64, "least_logit": -3.0, "bias": -0.5}
        ),
        person_encoder=CompletionConfig(points=128, code_width=128),
    ),
    "paper": VehicleConfig(),
}
