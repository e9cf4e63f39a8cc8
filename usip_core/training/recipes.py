"""Training settings. Each field is a flag, a YAML key and a key in the metadata of weights."""

import math
from dataclasses import dataclass, replace

from usip_core.completion.config import SHAPE_PRESETS, VIEW_PRESET, CompletionConfig
from usip_core.config import Config, option
from usip_core.keypoints import config as keypoints
from usip_core.objects.config import VEHICLE_PRESETS, VehicleConfig

# Lower seeds are reserved for the demo and the tests, which thus show unseen scenes.
FIRST_TRAINING_SEED = 1_000_000
_START_HELP = "Weights to fine-tune, with their model config; 'none' initializes at random."
_AUTO_HELP = (
    "'auto' is 'simulated' with --start-from simulated, or with --start-from none and no real "
    "scans; otherwise it is 'default'."
)
_MAX_INT = 1_000_000_000
_FRACTION = (0.0, 1.0)


@dataclass(frozen=True)
class Schedule(Config):
    steps: int = option(8000, "Number of optimizer steps.", (1, _MAX_INT))
    learning_rate: float = option(2.5e-3, "Peak learning rate.", _FRACTION)
    optimiser: str = option(
        "adam", "AdamW, or Muon for the larger weight matrices.", choices=("adam", "muon")
    )
    halve_every: int = option(
        0, "Steps between halvings of the rate; 0 is warm-up with cosine decay.", (0, _MAX_INT)
    )
    weight_decay: float = option(0.01, "Decoupled weight decay.", _FRACTION)
    max_gradient: float = option(5.0, "Gradient clipping norm.", (0.0, math.inf))
    validate_every: int = option(2000, "Steps between validations and checkpoints.", (1, _MAX_INT))
    validation_batches: int = option(48, "Batches per validation.", (1, _MAX_INT))
    mixed_precision: bool = option(True, "Use bfloat16 where the hardware supports it.")
    workers: int = option(0, "Number of worker processes that prepare batches.", (0, 256))
    start_from: str = option("none", _START_HELP)
    seed: int = option(0, "Random seed of the initial weights and the data.", (0, _MAX_INT))

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at the zero-based `step`."""
        if self.halve_every:
            return max(self.learning_rate * 0.5 ** (step // self.halve_every), 1e-5)
        warm_up = min((step + 1) / (0.02 * self.steps), 1.0)
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2

    def resolve_auxiliary_weights(self, weights: str, has_real_data: bool) -> str:
        """Return `weights`, or for "auto" the shipped model that suits this training's license."""
        if weights != "auto":
            return weights
        is_synthetic = self.start_from == "none" and not has_real_data
        return "simulated" if is_synthetic or self.start_from == "simulated" else "default"


@dataclass(frozen=True)
class PairRecipe(Config):
    """Augmentation of the two views of a training pair."""

    viewpoint_shift: float = option(5.0, "Largest viewpoint offset in m; 0 is off.", (0.0, 50.0))
    mirror: bool = option(True, "Mirror half of the scenes.")
    tilt: float = option(0.015, "Standard deviation of roll and pitch, in rad.", (0.0, 1.0))
    jitter: float = option(0.02, "Standard deviation of point and node noise, in m.", (0.0, 1.0))
    attribute_jitter: float = option(0.01, "Standard deviation of attribute noise.", (0.0, 1.0))
    scale: float = option(0.1, "Largest relative change of a scene's size.", (0.0, 0.5))
    shift: float = option(0.5, "Largest translation of the target per axis, in m.", (0.0, 10.0))


@dataclass(frozen=True)
class PairSchedule(Schedule):
    pairs: PairRecipe = PairRecipe()
    batch_size: int = option(2, "Pairs of views per step.", (1, 1024))
    streets: int = option(200, "Number of simulated scenes, with six scans each.", (0, 100_000))
    simulated_share: float = option(0.5, "Fraction of pairs from simulated scenes.", _FRACTION)
    registered_share: float = option(
        0.0, "Fraction of the real pairs that are two scans of a drive, by registration.", _FRACTION
    )
    place_balance: float = option(0.5, "0 samples uniformly over scans, 1 over places.", _FRACTION)


@dataclass(frozen=True)
class DetectorRecipe(PairSchedule):
    model: keypoints.DetectorConfig = keypoints.DETECTOR_PRESETS["default"]
    start_from: str = option("default", _START_HELP)
    distance_cap: float = option(2.0, "Cap on chamfer distances, in m.", (0.0, math.inf))
    surface_loss: str = option(
        "point", "Point-to-point or point-to-plane loss to the cloud.", choices=("point", "plane")
    )
    surface_weight: float = option(0.25, "Weight of the surface loss.", (0.0, 100.0))
    refined_surface_weight: float = option(2.5, "Its counterpart for a refiner.", (0.0, 100.0))
    ranking_weight: float = option(15.0, "Weight of the soft repeatability.", (0.0, 100.0))
    match_radius: float = option(0.45, "Radius of the soft repeatability, in m.", (0.01, 10.0))


DETECTOR_RECIPES = {
    "default": DetectorRecipe(),
    # An epoch of KITTI odometry 00 to 08 is 20,409 scans, or 2,551 batches of 8.
    "paper": DetectorRecipe(
        model=keypoints.DETECTOR_PRESETS["paper"],
        pairs=PairRecipe(viewpoint_shift=0.0, mirror=False, tilt=0.0, jitter=0.04),
        steps=501 * 2551,
        learning_rate=1e-3,
        halve_every=10 * 2551,
        weight_decay=0.0,
        max_gradient=math.inf,
        batch_size=8,
        start_from="none",
        streets=0,
        place_balance=0.0,
        validate_every=2551,
        distance_cap=math.inf,
        surface_weight=0.01,
        ranking_weight=0.0,
    ),
}


@dataclass(frozen=True)
class DescriptorRecipe(PairSchedule):
    model: keypoints.DescriptorConfig = keypoints.DescriptorConfig()
    detector: str = option("auto", f"Detector weights that supply the keypoints. {_AUTO_HELP}")
    matches: int = option(256, "Keypoint correspondences per pair.", (8, 4096))


DESCRIPTOR_RECIPES = {
    "default": DescriptorRecipe(
        steps=4000,
        learning_rate=4e-3,
        optimiser="muon",
        weight_decay=0.05,
        validate_every=1000,
        validation_batches=24,
        streets=150,
        pairs=PairRecipe(viewpoint_shift=7.0, scale=0.2),
    )
}


@dataclass(frozen=True)
class LocalRecipe(Schedule):
    model: keypoints.LocalConfig = keypoints.LOCAL_PRESET
    start_from: str = option("default", _START_HELP)
    batch_size: int = option(1, "Pairs of views per step.", (1, 1024))
    scenes: int = option(300, "Number of simulated scenes, with six scans each.", (0, 100_000))
    rescans: int = option(1000, "Number of view pairs rendered from real scans.", (1, 100_000))


LOCAL_RECIPES = {
    "default": LocalRecipe(
        steps=4000,
        learning_rate=1e-3,
        optimiser="muon",
        weight_decay=0.03,
        validate_every=1000,
        validation_batches=100,
        mixed_precision=False,
    )
}


@dataclass(frozen=True)
class CompletionRecipe(Schedule):
    model: CompletionConfig = CompletionConfig()
    batch_size: int = option(16, "Shapes, or crops of scans, per step.", (4, 4096))
    evenness_weight: float = option(0.0, "Weight of the repulsion loss.", (0.0, 100.0))
    adversarial_weight: float = option(0.05, "Weight of the adversarial loss; 0 is off.", _FRACTION)
    discriminator_width: int = option(512, "Size of the discriminator's cloud feature.", (8, 8192))
    discriminator_attention: bool = option(True, "Add dual attention to PF-Net's discriminator.")
    judged_points: int = option(2048, "Largest point count of the discriminator.", (8, 1 << 16))


@dataclass(frozen=True)
class ShapeRecipe(CompletionRecipe):
    category_balance: float = option(0.0, "0 samples shapes uniformly, 1 categories.", _FRACTION)
    warp: float = option(0.0, "Largest relative stretch and taper of a shape.", (0.0, 0.5))
    random_holes: float = option(0.0, "Fraction of holes cut from a random viewpoint.", _FRACTION)
    larger_holes: float = option(0.0, "Fraction of steps on the model's larger holes.", _FRACTION)
    other_shares: float = option(0.0, "Fraction of holes with a random, unstated size.", _FRACTION)
    depth_views: float = option(0.0, "Fraction of inputs that are depth camera views.", (0.0, 0.5))
    whole_shapes: float = option(0.0, "Fraction of inputs that are complete.", (0.0, 0.5))
    rough_shapes: float = option(0.0, "Fraction of inputs that are sparse and noisy.", _FRACTION)
    framing_share: float = option(
        0.0, "Initial fraction of steps that train only the cheaper frame estimator.", _FRACTION
    )
    fixed_norms: bool = option(False, "Freeze the batch normalization statistics.")
    unframed: float = option(0.0, "Fraction of inputs not in ShapeNet's frame.", _FRACTION)


# An epoch of ShapeNet-Part's 13 categories is 11,765 shapes, or 735 batches of 16.
_PUBLISHED_RECIPE = ShapeRecipe(
    steps=200 * 735,
    learning_rate=1e-3,
    halve_every=17 * 735,
    weight_decay=0.0,
    max_gradient=math.inf,
    validate_every=735,
)

SHAPE_RECIPES = {
    "default": ShapeRecipe(
        model=SHAPE_PRESETS["default"],
        steps=20_000,
        validate_every=1000,
        learning_rate=2.5e-3,
        optimiser="muon",
        weight_decay=0.05,
        max_gradient=1.0,
        batch_size=32,
        evenness_weight=1.0,
        adversarial_weight=0.0,
        discriminator_width=128,
        judged_points=256,
        category_balance=0.6,
        warp=0.2,
        random_holes=0.35,
        larger_holes=0.1,
        other_shares=0.08,
        depth_views=0.2,
        whole_shapes=0.06,
        rough_shapes=0.12,
        unframed=0.62,
        framing_share=0.3,
    ),
    "paper": _PUBLISHED_RECIPE,
    "pfnet": _PUBLISHED_RECIPE.replace_fields(
        {"model": SHAPE_PRESETS["pfnet"].to_dict(), "discriminator_attention": False}
    ),
}


@dataclass(frozen=True)
class ViewRecipe(Schedule):
    model: CompletionConfig = VIEW_PRESET
    batch_size: int = option(32, "Shapes per step.", (4, 4096))
    procedural_shapes: int = option(12_000, "Number of procedural shapes.", (0, 1_000_000))
    category_balance: float = option(0.5, "0 samples shapes uniformly, 1 categories.", _FRACTION)
    pose_fraction: float = option(
        0.1, "Initial fraction of steps that train only the cheaper pose estimators.", _FRACTION
    )
    shape_weights: str = option(
        "default", "With --start-from none, shape weights for the shared layers, or 'none'."
    )


VIEW_RECIPES = {
    "default": ViewRecipe(steps=20_000, validate_every=1000, optimiser="muon", max_gradient=2.0)
}


@dataclass(frozen=True)
class VehicleRecipe(CompletionRecipe):
    model: VehicleConfig = VehicleConfig()
    streets: int = option(200, "Number of simulated streets, with three scans each.", (1, 100_000))
    collages: int = option(1500, "Number of recent scenes that batches draw on.", (1, 100_000))
    new_scenes: float = option(0.5, "Scenes generated per step.", (0.0, 1024.0))
    actors: int = option(300, "Scale factor of the number of procedural meshes.", (2, 100_000))
    scenes: int = option(4, "Scenes per step of the proposer.", (1, 1024))
    teacher: str = option("auto", f"Object weights that pseudo-label real scans. {_AUTO_HELP}")
    surface_weight: float = option(0.5, "Weight of the surface loss.", (0.0, 100.0))


_OBJECT_RECIPE = VehicleRecipe(
    model=VEHICLE_PRESETS["default"],
    steps=14_000,
    learning_rate=2.5e-3,
    optimiser="muon",
    weight_decay=0.05,
    validation_batches=100,
    batch_size=112,
    evenness_weight=1.0,
    adversarial_weight=0.0,
)

VEHICLE_RECIPES = {
    "default": _OBJECT_RECIPE,
    "finetune": replace(
        _OBJECT_RECIPE,
        start_from="default",
        steps=400,
        learning_rate=6e-4,
        weight_decay=0.0,
        validate_every=100,
        batch_size=64,
        scenes=3,
        new_scenes=0.3,
        streets=8,
        actors=60,
    ),
    "paper": VehicleRecipe(model=VEHICLE_PRESETS["paper"], learning_rate=1e-3),
}
