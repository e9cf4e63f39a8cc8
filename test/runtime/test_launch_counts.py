"""A replayed CUDA graph costs a few microseconds for each kernel, however small that kernel is."""

import pytest
import torch
from launch_counts import count_launches
from meta_steps import build_meta_steps

from usip_core import ops

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels

MAX_LAUNCH_COUNTS = {
    "shape": 700,
    "keypoints": 470,  # with descriptors
    "local": 400,
    "keypoints alone": 330,
    "vehicles": 820,
}


@pytest.mark.parametrize("stage", MAX_LAUNCH_COUNTS)
def test_stage_stays_within_its_launch_count(stage):
    counts = count_launches(build_meta_steps()[stage])
    assert 0 < counts.total() <= MAX_LAUNCH_COUNTS[stage], counts.most_common(10)


def test_kernels_and_operations_are_counted_but_not_views():
    points, index = torch.empty(9, 3, device="meta"), torch.empty(4, device="meta").long()
    assert count_launches(lambda: ops.sample_farthest_points(points, 4)).total() == 2
    assert count_launches(lambda: ops.take_rows(points[1:, :2], index)).total() == 1
