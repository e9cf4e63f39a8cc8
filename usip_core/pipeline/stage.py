"""The interface between the stage graph and its stages."""

from collections.abc import Mapping
from typing import Any, Protocol

from usip_core.preprocessing.config import FrameOptions

type Inputs = Mapping[str, Any]


class Stage[Result](Protocol):
    """One step for each scan. It reads its inputs by name, and never calls another stage.

    Besides the outputs of other stages, an input can be "scan" (a PreprocessedScan), "context" (a
    StreamContext) or "request". A result with `needs_global_registration` is such a request: the
    graph gives it to the stage "global_registration", and calls again with that output added.
    "latest_tracks" is the newest result of the stage "tracks" as (age in scans, tracks), or None.
    No stage waits for it.
    """

    output_name: str
    input_names: tuple[str, ...] = ("scan",)
    is_stateful: bool = False  # True: needs scans in stamp order. False: may skip to the newest
    options: FrameOptions = FrameOptions()  # they also preprocess its "scan", and can be replaced

    def process_scan(self, inputs: Inputs) -> Result:
        """Return the stage's output for one scan."""

    def reset_state(self) -> None:
        """Discard the state of earlier scans."""
        return

    def warm_up(self) -> None:
        """Load and compile what the first scan needs."""
        return
