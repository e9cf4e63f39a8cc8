"""Completion settings: user options, decision thresholds, and the config stored with weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from usip_core.config import Config, option
from usip_core.errors import InputError
from usip_core.preprocessing.config import UP_AXES

COARSE_POINT_COUNT = 64
MEDIUM_POINT_COUNT = 128
SHAPE_POINT_COUNT = 2048  # of a complete shape; a model generates the missing fraction of these
MAX_READ_POINT_COUNT = 3072  # the view network samples its input from at most so many points
# An input is a shape that lacks so many percent, or a camera's view of one object or of a scene.
HOLE_PERCENTS = (0, 25, 50, 75)
VIEW_CLASS, SCENE_CLASS, CLASS_COUNT = range(len(HOLE_PERCENTS), len(HOLE_PERCENTS) + 3)
_WIDTH = (1, 8192)


@dataclass(frozen=True)
class ShapeOptions(Config):
    missing: int = option(0, "Percent that a hole removed: 25, 50, 75, or 0 to estimate.", (0, 99))
    up: str = option("auto", "The axis that points up.", choices=("auto", *UP_AXES))
    fit: bool = option(False, "Always estimate position and scale, even if they look normalized.")
    view_weights: str = option(
        "auto",
        "The model for depth camera views: a file, a shipped name or 'none'. 'auto' is 'default' "
        "with the default weights, and else 'none'.",
    )

    def resolve_view_weights(self, weights: object) -> str:
        """Return `view_weights`, or for "auto" the name that goes with the shape `weights`."""
        if self.view_weights != "auto":
            return self.view_weights
        return "default" if weights == "default" else "none"


class ShapeKeywords(TypedDict, total=False):
    missing: int
    up: str
    fit: bool
    view_weights: str | Path


@dataclass(frozen=True)
class CanonicalFrameThresholds:
    """Whether a partial shape is in ShapeNet's frame. Asymmetry is |centroid| / radius."""

    min_radius: float = 0.55  # ShapeNet units; smaller only if the hole removes the far points
    min_asymmetric_radius: float = 0.11  # ShapeNet units; applies to such an asymmetric part
    max_radius: float = 1.05  # ShapeNet units
    min_asymmetry: float = 0.002  # ratio; below it, the part was centered on its own centroid
    asymmetry_offset: float = 0.08  # ratio; asymmetric is above offset + slope * missing fraction
    asymmetry_slope: float = 0.7  # ratio
    min_logit: float = -5.5  # low, since wrongly rejecting the frame is the costlier error


@dataclass(frozen=True)
class CompletionThresholds(CanonicalFrameThresholds):
    surface_tolerance: float = 0.03  # longest sides; a point this near lies on the true surface
    min_confidence: float = 0.5  # probability of that, for a point to be emitted
    min_generated_distance: float = 0.03  # input radii; a nearer point repeats a measured one
    min_free_depth: float = 0.06  # input radii in front of a ray's end, for free space
    max_ray_distance: float = (
        0.04  # input radii from a ray that passes a point, or the rays' spacing
    )
    max_view_growth: float = 2.5  # input radii from the centroid to a view's generated point
    max_hole_growth: float = 6.0  # likewise, beyond which ShapeNet's frame is rejected
    min_camera_cosine: float = 0.9  # between the estimated camera and an origin that is it
    min_certain_logit: float = 3.0  # of ShapeNet's frame, above which the input is not classified
    whole_logit_bias: float = 1.0  # added to the sum of both models' logits that nothing is missing
    min_scene_logit: float = 4.0  # over a view's, at which a scene without objects is an error
    min_larger_hole_logit: float = 3.0  # over the smallest hole's
    min_up_probability: float = 0.97  # of another axis than y, for a shape with a hole


@dataclass(frozen=True)
class SceneThresholds:
    """Lengths are in voxels, unless stated."""

    voxels_per_radius: int = 50  # in the points' median distance from their median
    min_plane_tolerance: float = 0.7  # from a plane to its inliers
    min_plane_fraction: float = 0.06  # of the voxels, on a wall, floor or table
    min_plane_extent: float = 16.0  # standard deviation of its inliers; less is an object's face
    min_support_cosine: float = 0.8  # between its normal and the estimated up axis
    cluster_radius: float = 2.5  # or so many point spacings, if those are larger
    min_fragment_voxel_count: int = 6  # voxels
    min_object_voxel_count: int = 40  # voxels
    max_cluster_count: int = 256  # clusters, the largest
    min_object_height: float = 3.0  # plane tolerances
    max_support_gap: float = 0.25  # object sizes from its base to the support's inliers
    max_fragment_gap: float = 0.3  # object sizes to a fragment that belongs to it


THRESHOLDS = CompletionThresholds()
SCENE_THRESHOLDS = SceneThresholds()


@dataclass(frozen=True)
class CompletionConfig(Config):
    """The network's architecture (docs/models.md). The defaults are the published sizes."""

    points: int = option(2048, "Input points at the finest scale.", (16, 1 << 16))
    scales: int = option(3, "Input scales, each with half the points of the previous one.", (1, 6))
    window: int = option(16, "Neighbors per convolution; 0 is PF-Net's per-point encoder.", (0, 64))
    widths: tuple[int, ...] = option(
        (64, 128, 256, 512, 1024),
        "Widths of the stem and two (convolution, per-point) layer pairs, or of PF-Net's layers.",
        _WIDTH,
    )
    do_conv: bool = option(True, "Train the convolutions over-parameterized (DO-Conv).")
    attention_layers: int = option(2, "Layers of spatial, then channel attention.", (0, 8))
    code_width: int = option(1024, "Width of the latent code.", _WIDTH)
    decoder_widths: tuple[int, ...] = option(
        (1024, 512, 256), "Widths of the fine, medium and coarse latent vectors.", _WIDTH
    )
    middle_row_widths: tuple[int, ...] = option(
        (128,), "Widths of a coarse point's features and of its hidden layers.", _WIDTH
    )
    fine_row_widths: tuple[int, ...] = option(
        (512, 512, 256), "Widths of a medium point's features and of its hidden layers.", _WIDTH
    )
    generated: tuple[int, ...] = option(
        (512,), "Output sizes, as multiples of 128; one head each.", (MEDIUM_POINT_COUNT, 1 << 16)
    )
    cues: bool = option(False, "Add the hole's centroid and mirror-image offsets to the input.")
    refining_layers: int = option(0, "Attention layers that refine the coarse points.", (0, 8))
    refining_widths: tuple[int, ...] = option(
        (96, 64, 32), "Widths of the refinement at the coarse, medium and fine level.", (2, 8192)
    )
    framing_layers: int = option(0, "Attention layers of the frame estimator; 0 omits it.", (0, 8))
    view_layers: int = option(0, "Attention layers of the view model's pose estimators.", (0, 8))

    def check_consistency(self) -> None:
        if any(count % MEDIUM_POINT_COUNT for count in self.generated):
            raise InputError(f"generated must be multiples of 128, got {self.generated}")
        if len(self.decoder_widths) != 3 or len(self.refining_widths) != 3:
            raise InputError("decoder_widths and refining_widths must have 3 values each")
        if any(width % 2 for width in self.refining_widths):
            raise InputError("refining_widths must be even, since they split into 2 heads")
        if self.points >> (self.scales - 1) < 16:
            raise InputError("the coarsest scale needs 16 points; raise points or lower scales")
        self._check_encoder()

    def _check_encoder(self) -> None:
        if self.window and len(self.widths) != 5:
            raise InputError(f"widths must have 5 values if window > 0, got {self.widths}")
        if not self.window and self.refining_layers:
            raise InputError("refining_layers needs window > 0")
        if self.framing_layers and not (self.cues and self.window and self.widths[-1] % 2 == 0):
            raise InputError("framing_layers needs cues, window > 0 and an even last width")
        if self.view_layers and not (self.framing_layers and self.refining_layers):
            raise InputError("view_layers needs framing_layers and refining_layers")
        if not self.window and self.code_width != sum(self.widths[-4:]):
            raise InputError("with window 0, code_width must be the sum of the last 4 widths")


SHAPE_PRESETS = {
    "default": CompletionConfig(
        points=512,
        window=8,
        widths=(24, 48, 64, 96, 96),
        code_width=192,
        decoder_widths=(128, 128, 128),
        middle_row_widths=(4,),
        fine_row_widths=(4, 64),
        generated=(512, 1024, 1536),
        cues=True,
        refining_layers=2,
        framing_layers=3,
    ),
    "paper": CompletionConfig(),
    "pfnet": CompletionConfig(
        window=0,
        widths=(64, 64, 128, 256, 512, 1024),
        do_conv=False,
        attention_layers=0,
        code_width=1920,
    ),
}
VIEW_PRESET = SHAPE_PRESETS["default"].replace_fields(
    {"generated": (2048,), "refining_layers": 5, "view_layers": 3}
)
