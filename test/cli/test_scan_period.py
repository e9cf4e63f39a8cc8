import numpy as np
import pytest

from usip_core import open_recording
from usip_core.cli.tracked_scans import make_stamp_assigner


@pytest.mark.parametrize(
    ("names", "expected_stamps"),
    [
        (["000003", "000004", "000014"], [0, 200_000_000, 2_200_000_000]),
        (["a", "b"], [0, 200_000_000]),
        (["1700000000.5", "1700000001.0"], [1_700_000_000_500_000_000, 1_700_000_001_000_000_000]),
    ],
)
def test_period_stamps_only_unstamped_files_and_counts_index_gaps(names, expected_stamps, tmp_path):
    for name in names:
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(0).normal(0, 10, (50, 3)))
    recording = open_recording(tmp_path)
    assign_stamp = make_stamp_assigner(recording, 0.2)
    assert [assign_stamp(*item).stamp for item in enumerate(recording)] == expected_stamps
