"""The stage that gives a stream's pose in a map."""

from usip_core.arrays import Floats
from usip_core.localization.config import TRACKING, LocalizerOptions
from usip_core.localization.global_localizer import Localizer
from usip_core.localization.pose_tracker import PoseTracker
from usip_core.pipeline.stage import Inputs, Stage
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.result import Registration


class PoseStage(Stage[Registration]):
    """With `can_track` it follows the odometry. Otherwise it registers each scan by keypoints."""

    output_name = "pose"
    is_stateful = True
    options: LocalizerOptions

    def __init__(self, localizer: Localizer, can_track: bool) -> None:
        self._localizer, self.options = localizer, localizer.options
        self.input_names = ("scan", "context", *["odometry"] * can_track)
        self._tracker = PoseTracker(localizer)
        self._prior_pose: Floats | None = None
        self._hint: Floats | None = None
        self._scans_until_search = 0

    def process_scan(self, inputs: Inputs) -> Registration:
        if self._localizer.options != self.options:
            self._tracker.localizer = self._localizer = self._localizer.with_options(self.options)
        if (hint := inputs["context"].hint) is not None and hint is not self._hint:
            self._hint = self._prior_pose = hint
            self._tracker.reset_pose(hint)
        if "odometry" in self.input_names:
            return self._tracker.track_pose(inputs["scan"], inputs["odometry"])
        registration = self._localize_by_keypoints(inputs["scan"])
        self._prior_pose = registration.transform if registration else None
        return registration

    def reset_state(self) -> None:
        self._prior_pose, self._scans_until_search = None, 0
        self._tracker.reset_pose()

    def warm_up(self) -> None:
        self._localizer.warm_up()

    def _localize_by_keypoints(self, scan: PreprocessedScan) -> Registration:
        """Register near the prior pose, which a periodic search of the whole map can overrule."""
        localizer, prior_pose = self._localizer, self._prior_pose
        self._scans_until_search -= 1
        if prior_pose is not None and self._scans_until_search > 0:
            return localizer.localize_near(scan, prior_pose) or localizer.localize_scan(scan)
        self._scans_until_search = TRACKING.keypoint_verification_interval
        result = localizer.localize_scan(scan, prior_pose)
        return result if result or prior_pose is None else localizer.localize_near(scan, prior_pose)
