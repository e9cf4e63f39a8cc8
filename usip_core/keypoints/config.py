"""Keypoint settings: user options, decision thresholds, and the configs stored with weights."""

import itertools
import math
from dataclasses import dataclass

from usip_core.config import Config, option
from usip_core.errors import InputError
from usip_core.preprocessing.config import ScanKeywords, ScanOptions

_WIDTH = (1, 4096)


@dataclass(frozen=True)
class KeypointOptions(ScanOptions):
    model: str = option(
        "auto",
        "street uses structure above the ground, local uses 3D shape only; auto selects per scan.",
        choices=("auto", "street", "local"),
    )
    cell: float = option(0.0, "The local model's scale, in meters; 0 estimates it.", (0.0, 10.0))
    local_weights: str = option(
        "auto",
        "The local model's weights: a file or a shipped model's name. auto is default, but a "
        "`weights` file then makes `model` auto select the street model only.",
        read_only=True,
    )
    descriptor_weights: str = option(
        "auto",
        "The street descriptors' weights: a file or a shipped model's name. auto is simulated if "
        "`weights` is, and otherwise default.",
        read_only=True,
    )


class KeypointKeywords(ScanKeywords, total=False):
    model: str
    cell: float


@dataclass(frozen=True)
class DetectorOptions(KeypointOptions):
    max_keypoints: int = option(256, "Maximum number of keypoints per scan.", (1, 4096))
    nms_radius: float = option(1.0, "Minimum keypoint spacing, in meters; 0 is off.", (0.0, 20.0))
    max_cloud_distance: float = option(
        0.75, "Maximum distance from a keypoint to the scan, in meters.", (0.05, 100.0)
    )
    descriptors: bool = option(False, "Also compute a descriptor per keypoint.", read_only=True)


class DetectorKeywords(KeypointKeywords, total=False):
    """Omits the weights: the constructor declares them with a wider type."""

    max_keypoints: int
    nms_radius: float
    max_cloud_distance: float
    descriptors: bool


@dataclass(frozen=True)
class KeypointThresholds:
    # This is well below `nms_radius`, so that the pooled sigmas decide between nearby modes.
    min_mode_spacing: float = 0.4  # m
    candidate_ratio: float = 1.25  # refined proposals per requested keypoint
    local_nms_radius: float = 0.6  # cells
    local_matching_nms_radius: float = 0.3  # cells; registration gains from more descriptors
    local_max_cloud_distance: float = 0.5  # cells
    max_flat_deviation: float = 0.07  # cells; RMS distance of neighboring votes from their plane
    max_flat_sigma: float = 0.6  # cells; a plane's corner has less, and its interior more
    # Registration needs a scan's cell, which covers its extent. `Detector` runs at another one.
    max_cell_ratio: float = 1.4  # of the scan's cell, so that a small scene keeps enough nodes
    detection_cell_ratio: float = 0.7  # of the scan's cell, without a `preferred_cell`
    min_detection_cell: float = 0.15  # m, likewise; below this, sensor noise cancels the gain
    min_wall_height: float = 0.4  # m; excludes the floor from the corridor score
    max_wall_height: float = 2.2  # m; excludes the ceiling


THRESHOLDS = KeypointThresholds()


@dataclass(frozen=True)
class RefinerConfig(Config):
    """The second stage. Lengths are in meters for the street model and in cells for the local."""

    candidates: int = option(0, "Minimum number of proposals to refine; 0 is off.", (0, 4096))
    spacing: float = option(0.7, "Minimum distance between candidates.", (0.0, 10.0))
    radius: float = option(0.8, "Radius of a candidate's patch.", (0.01, 10.0))
    points: int = option(48, "Maximum number of points in a patch.", (1, 256))
    width: int = option(32, "Features per point of a patch.", _WIDTH)
    # The ranking loss stretches the sigmas. A fit of these two to the errors keeps their order.
    sigma_power: float = option(1.0, "Exponent that calibrates the sigmas.", (0.01, 10.0))
    sigma_scale: float = option(1.0, "Factor that calibrates them after that.", (0.01, 100.0))


@dataclass(frozen=True)
class DetectorConfig(Config):
    """The street detector's architecture. docs/models.md describes stages A to D."""

    radius: float = option(60.0, "Maximum horizontal range of a point, in meters.", (1.0, 300.0))
    voxel_size: float = option(0.2, "Voxel size for downsampling, in meters.", (0.01, 5.0))
    ground_clearance: float = option(
        0.3, "Minimum height of a point above the ground, in meters; 0 keeps all.", (0.0, 5.0)
    )
    attributes: str = option(
        "height", "Height and range, or normal and curvature.", choices=("height", "normals")
    )
    points: int = option(12288, "Maximum number of input points.", (16, 1 << 20))
    pad: bool = option(False, "Repeat points until there are exactly `points`.")
    nodes: int = option(1280, "Number of nodes; each proposes one keypoint.", (1, 4096))
    node_voxel_size: float = option(
        0.0, "Voxel size of the nodes, in meters; 0 is farthest-point sampling.", (0.0, 10.0)
    )
    node_pool: float = option(1.0, "Fraction of the points to sample nodes from.", (0.01, 1.0))
    neighbours: int = option(16, "Nodes fused into each node, itself included.", (1, 128))
    fusion_centre: str = option("node", "Origin of node offsets.", choices=("node", "neighbours"))
    view_aligned: bool = option(True, "Rotate node frames to the line of sight (yaw invariance).")
    point_widths: tuple[int, ...] = option((16, 32), "Stage A widths: per point.", _WIDTH)
    cell_widths: tuple[int, ...] = option((64,), "Stage B widths: point and cell.", _WIDTH)
    pair_widths: tuple[int, ...] = option((32,), "Stage C widths: per neighbor.", _WIDTH)
    fusion_widths: tuple[int, ...] = option((64,), "Stage D widths: neighbor and node.", _WIDTH)
    context_rounds: int = option(2, "Extra rounds of message passing between nodes.", (0, 16))
    head_widths: tuple[int, ...] = option((128, 64), "Widths of the head's hidden layers.", _WIDTH)
    activation: str = option("relu", "Activation after each batch norm.", choices=("relu", "elu"))
    vote_bandwidth: float = option(0.6, "Mean-shift bandwidth, in meters; 0 is off.", (0.0, 5.0))
    refiner: RefinerConfig = RefinerConfig()

    def check_consistency(self) -> None:
        if bool(self.node_voxel_size) != bool(self.refiner.candidates):
            raise InputError("node_voxel_size and refiner.candidates must both be 0 or both be set")
        is_supported = self.attributes == "height" and self.vote_bandwidth and not self.pad
        if self.refiner.candidates and not is_supported:
            raise InputError("a refiner needs height attributes, a vote_bandwidth and no pad")

    def require_height_attributes(self) -> None:
        """Raise InputError unless the views hold heights, which descriptors need."""
        if self.attributes != "height":
            raise InputError("descriptors need a detector whose attributes are 'height'")

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether no step reads the point count on the host. The `paper` preset does."""
        return self.attributes == "height" and not self.pad and self.node_pool == 1

    @property
    def network_point_count(self) -> int:
        """The maximum number of points in the first stage, which a grid downsamples further."""
        return self.points // 2 if self.node_voxel_size else self.points

    @property
    def attribute_count(self) -> int:
        """The number of input columns after x, y and z."""
        return 2 if self.attributes == "height" else 4


@dataclass(frozen=True)
class DescriptorConfig(Config):
    """The street descriptor's architecture. BEV is bird's-eye view."""

    sector_width: int = option(48, "Features per sector of a polar patch.", _WIDTH)
    head_width: int = option(160, "Width of the head's hidden layer.", _WIDTH)
    size: int = option(64, "Descriptor dimension.", _WIDTH)
    bev_levels: tuple[float, ...] = option(
        (1.0, 2.0, 3.2), "Heights that separate the BEV layers, in meters.", (0.0, 100.0)
    )
    bev_cells: tuple[float, ...] = option((0.5, 1.0, 2.0), "BEV cell sizes, in meters.", (0.1, 8.0))
    ring_radii: tuple[float, ...] = option(
        (0.4, 1.0, 1.7, 2.6, 3.7, 5.0, 6.8, 9.0, 12.0),
        "Radii of the sampling rings, in meters, divided evenly and in order among `bev_cells`.",
        (0.0, 64.0),
    )

    def check_consistency(self) -> None:
        if len(self.ring_radii) % len(self.bev_cells):
            raise InputError("the length of ring_radii must be a multiple of that of bev_cells")

    @property
    def rings(self) -> list[tuple[float, tuple[float, ...]]]:
        """Each BEV's cell size, with the radii of the rings that sample it."""
        radii = itertools.batched(self.ring_radii, len(self.ring_radii) // len(self.bev_cells))
        return list(zip(self.bev_cells, radii, strict=True))


@dataclass(frozen=True)
class LocalConfig(Config):
    """The local model's architecture. Lengths are in cells, the spacing of its nodes."""

    voxel_size: float = option(1 / 3, "Voxel size for downsampling.", (0.05, 1.0))
    points: int = option(10_000, "Maximum number of input points.", (16, 32_000))
    nodes: int = option(1600, "Maximum number of nodes; each proposes a keypoint.", (1, 4096))
    normal_neighbours: int = option(12, "Neighbors for normal estimation.", (3, 64))
    members: int = option(24, "Points per node.", (1, 128))
    neighbours: int = option(16, "Neighbors per node in a message-passing round.", (1, 128))
    spacings: tuple[float, ...] = option((1.0, 2.2, 5.0), "Neighbor spacings.", (1.0, 100.0))
    rounds: tuple[int, ...] = option((0, 1, 2, 0), "Each round's index into `spacings`.", (0, 16))
    width: int = option(96, "Scalar features per node.", (2, 4096))
    vectors: int = option(8, "Vector features per node; must be even.", (2, 64))
    edge_width: int = option(32, "Width of a message.", _WIDTH)
    size: int = option(64, "Descriptor dimension.", _WIDTH)
    vote_bandwidth: float = option(0.4, "Mean-shift bandwidth.", (0.01, 5.0))
    preferred_cell: float = option(
        0.0, "In m. Detector runs at its geometric mean with a scan's cell; 0 is off.", (0.0, 10.0)
    )
    patch_voxel_size: float = option(0.15, "Voxel size of the refiner's points.", (0.01, 1.0))
    refiner: RefinerConfig = RefinerConfig(spacing=0.5, radius=0.6)

    def check_consistency(self) -> None:
        if max(self.rounds) >= len(self.spacings):
            raise InputError(f"rounds must be zero-based indices into spacings, got {self.rounds}")
        if self.vectors % 2 or self.vectors > self.edge_width:
            raise InputError(f"vectors must be even and at most edge_width, got {self.vectors}")

    def select_detection_cell(self, scan_cell: float) -> float:
        """Return the cell in m at which the keypoints of a scan with `scan_cell` repeat best."""
        if self.preferred_cell:
            mean_cell = math.sqrt(self.preferred_cell * scan_cell)
            return min(mean_cell, THRESHOLDS.max_cell_ratio * scan_cell)
        finer_cell = THRESHOLDS.detection_cell_ratio * scan_cell
        return min(scan_cell, max(finer_cell, THRESHOLDS.min_detection_cell))


# The field defaults above describe weights files that lack a key, so they never change.
LOCAL_PRESET = LocalConfig(
    voxel_size=0.45,
    points=7040,
    nodes=1600,
    normal_neighbours=10,
    members=12,
    neighbours=12,
    spacings=(1.0, 2.4, 5.5),
    width=64,
    preferred_cell=0.2,
    refiner=RefinerConfig(candidates=320, spacing=0.5, radius=0.6),
)
DETECTOR_PRESETS = {
    "default": DetectorConfig(
        radius=55.0,
        points=16384,
        nodes=1024,
        node_voxel_size=1.5,
        neighbours=12,
        head_widths=(64, 32),
        refiner=RefinerConfig(candidates=320, points=32, width=16),
    ),
    "paper": DetectorConfig(
        radius=100.0,
        ground_clearance=0.0,
        attributes="normals",
        points=16384,
        pad=True,
        nodes=512,
        node_pool=1 / 3,
        view_aligned=False,
        point_widths=(64, 64, 64),
        cell_widths=(128, 128),
        pair_widths=(256, 256, 256),
        fusion_widths=(512, 512),
        context_rounds=0,
        head_widths=(512, 256),
        vote_bandwidth=0.0,
    ),
}
