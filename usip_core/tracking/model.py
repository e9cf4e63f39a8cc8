"""What a tracker consists of, apart from the state of a stream."""

from usip_core.objects.config import CompleterOptions
from usip_core.objects.detector import ObjectDetector
from usip_core.tracking.config import TrackerOptions


class TrackingModel:
    """An object detector, and the options of the tracks that its detections update."""

    def __init__(self, detector: ObjectDetector, options: TrackerOptions) -> None:
        self.detector, self.options, self.weight_files = detector, options, detector.weight_files
        self.device, self.device_choice = detector.device, detector.device_choice

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes that it tracks, in the order that numeric tables index."""
        return self.detector.labels

    def with_options(self, options: TrackerOptions) -> "TrackingModel":
        """Return a model that shares the networks. Read-only options must be unchanged."""
        detector = self.detector.with_options(options.select_fields(CompleterOptions))
        return TrackingModel(detector, options)

    def warm_up(self) -> None:
        """Load or compile the detector's kernels, so that the first scan is as fast as the rest."""
        self.detector.warm_up()
