"""The public keypoint detector."""

import copy
import functools
import threading
from typing import Self, Unpack

from numpy.typing import ArrayLike

from usip_core.config import ModelOptions
from usip_core.errors import WarningLog
from usip_core.keypoints import models
from usip_core.keypoints.config import (
    DescriptorConfig,
    DetectorConfig,
    DetectorKeywords,
    DetectorOptions,
    LocalConfig,
)
from usip_core.keypoints.descriptor import DescriptorNetwork
from usip_core.keypoints.keypoints import Keypoints, merge_tile_keypoints
from usip_core.keypoints.local_network import LocalNetwork
from usip_core.keypoints.network import DetectorNetwork
from usip_core.keypoints.selection import SelectionLimits
from usip_core.preprocessing.frame_estimation import estimate_scan_cell_size
from usip_core.preprocessing.preprocessed_scan import (
    PreprocessedScan,
    make_warm_up_scans,
    preprocess_cloud,
    preprocess_example_scan,
)
from usip_core.preprocessing.tiling import iterate_tiles
from usip_core.runtime.weights import (
    PERMISSIVE_LICENSE,
    TensorFile,
    WeightsSource,
    get_license_terms,
    list_shipped_weights,
    load_for_inference,
    read_weights,
)

# Keypoints in a tile's margin count against this limit, and must not displace the inner ones.
_KEYPOINTS_PER_TILE = 1024
_local_load_lock = threading.Lock()


class Detector:
    """Detects repeatable keypoints. Calls are deterministic and thread-safe.

    weights: a file from `usip train detector`, or the name of a shipped model.
    options: any field of DetectorOptions, such as `max_keypoints=128` or `descriptors=True`.
    The attribute `device` is the selected device, and `device_choice` is the reason.
    """

    def __init__(
        self,
        *,
        weights: WeightsSource = ModelOptions.weights,
        device: str = ModelOptions.device,
        descriptor_weights: WeightsSource = DetectorOptions.descriptor_weights,
        local_weights: WeightsSource = DetectorOptions.local_weights,
        **options: Unpack[DetectorKeywords],
    ) -> None:
        self.options, self._warnings = DetectorOptions().replace_fields(options), WarningLog()
        file, descriptor = read_weights(weights, "detector"), None
        self._street_files = {"detector": file}
        network, config = load_for_inference(file, "detector", DetectorConfig(), DetectorNetwork)
        if self.options.descriptors:
            config.require_height_attributes()
            self._street_files["descriptor"] = read_descriptor_weights(descriptor_weights, file)
            descriptor, _ = load_for_inference(
                self._street_files["descriptor"],
                "descriptor",
                DescriptorConfig(),
                DescriptorNetwork,
            )
        function = models.create_street_function(
            network, descriptor, device, self.options.precision
        )
        self.config, self._street_function = config, function
        self.device, self.device_choice = function.device, function.device_choice

        # A user who passes a street weights file expects that model's results for every scan.
        is_shipped = isinstance(weights, str) and weights in list_shipped_weights("detector")
        self._can_select_local = is_shipped or local_weights != "auto"
        local_source = "default" if local_weights == "auto" else local_weights

        # Both are lazy: a street map must not depend on the shipped weights.
        @functools.cache
        def read_local_files() -> dict[str, TensorFile]:
            return self._street_files | {"local": read_weights(local_source, "local")}

        @functools.cache
        def load_local_function() -> tuple[models.KeypointFunction, LocalConfig]:
            local_file = read_local_files()["local"]
            local_network, _ = load_for_inference(local_file, "local", LocalConfig(), LocalNetwork)
            return models.create_local_function(local_network, device), local_network.config

        self._read_local_files, self._load_local_function = read_local_files, load_local_function
        if local_weights != "auto":
            load_local_function()

    def __call__(
        self, points: ArrayLike, up: ArrayLike | None = None, origin: ArrayLike | None = None
    ) -> Keypoints:
        """Return the keypoints of (N, 3+) `points`. `up` and `origin` are in the input frame."""
        scan = preprocess_cloud(points, self.options, self._warnings, up, origin)
        return self.detect_keypoints(scan)

    @property
    def model_names(self) -> tuple[str, ...]:
        """The models that `select_model` can return."""
        if self.options.model != "auto":
            return (self.options.model,)
        return ("street", "local") if self._can_select_local else ("street",)

    @property
    def weight_files(self) -> dict[str, TensorFile]:
        """The weights of those models, by kind."""
        return self._read_local_files() if "local" in self.model_names else self._street_files

    def detect_keypoints(self, scan: PreprocessedScan) -> Keypoints:
        """Return the scan's keypoints in its input frame and unit. A map is processed in tiles."""
        if not scan.frame.is_map:
            return self.select_model(scan).detect_in_input_frame(scan)
        parts, model = [], None
        for tile in iterate_tiles(scan):
            model = model or self.select_model(tile.scan)
            keypoints = model.detect_keypoints(tile.scan, _KEYPOINTS_PER_TILE)
            inner_keypoints = keypoints.select_rows(tile.contains_points(keypoints.xyz))
            parts.append(inner_keypoints.to_input_frame(tile.scan.frame))
        if not parts:
            return self.get_model("street").detect_keypoints(scan).to_input_frame(scan.frame)
        radius, count = self.options.nms_radius, self.options.max_keypoints
        return merge_tile_keypoints(parts, scan.frame, radius, count)

    def select_model(self, scan: PreprocessedScan, name: str | None = None) -> models.KeypointModel:
        """Return the model that suits `scan`, or the one called `name`, at the scan's scale."""
        is_street_scan = not scan.frame.cell  # preprocessing estimates no cell size for a street
        if (name or self.model_names[0 if is_street_scan else -1]) == "street":
            return self.get_model("street")
        cell = self.options.cell or scan.frame.cell
        cell = cell or estimate_scan_cell_size(scan.points, scan.frame, scan.ranges)
        return self.get_model("local", cell)

    def get_model(self, name: str, cell: float = 1.0) -> models.KeypointModel:
        """Return the "street" model, or the "local" model at `cell` meters."""
        if name == "street":
            return models.StreetModel(self._street_function, self.options, self._street_files)
        with _local_load_lock:
            function, config = self._load_local_function()
        return models.LocalModel(function, self.options, self._read_local_files(), cell, config)

    def with_options(self, options: DetectorOptions) -> Self:
        """Return a copy that shares the networks. Read-only options must be unchanged."""
        detector = copy.copy(self)
        detector.options = options
        return detector

    def warm_up(self) -> None:
        """Load or compile every kernel, so that the first scan has no extra latency."""
        # The default limits run every step, including any that the user's options skip.
        self._street_function(preprocess_example_scan().get_level_cloud, SelectionLimits())
        for scan in make_warm_up_scans(self.options, self.device):
            for name in dict.fromkeys(("street", *self.model_names)):
                model = self.select_model(scan, name)
                model.detect_keypoints(scan)
                if model.is_local:
                    model.detect_in_input_frame(scan)


def read_descriptor_weights(weights: WeightsSource, detector_weights: WeightsSource) -> TensorFile:
    """Return the descriptor weights. "auto" is permissively licensed if the detector is."""
    if weights == "auto":
        is_permissive = get_license_terms(detector_weights, "detector") == PERMISSIVE_LICENSE
        weights = "simulated" if is_permissive else "default"
    return read_weights(weights, "descriptor")
