"""The non-ground points of a scan."""

import numpy as np

from usip_core import Scan
from usip_core.pipeline.graph import StageGraph
from usip_core.pipeline.stages import ClearingStage, ObstacleStage
from usip_core.preprocessing.config import FrameOptions, ObstacleOptions
from usip_core.simulation.world import Label


def create_graph(**options):
    return StageGraph([ObstacleStage(FrameOptions(), ObstacleOptions(**options))])


def test_every_class_but_the_ground_is_kept_in_any_frame(drive):
    points, labels = drive[0].points * (1, -1, -1), drive[0].labels
    obstacles = create_graph(obstacle_voxel_size=0.0).process_scan(Scan(points, 0))["obstacles"]
    is_obstacle = np.isin(np.arange(len(points)), obstacles.indices)
    fractions = {label: is_obstacle[labels == label].mean() for label in np.unique(labels)}
    assert fractions.pop(Label.GROUND) < 0.02
    assert len(fractions) > 3
    assert min(fractions.values()) > 0.7


def test_points_are_thinned_and_cropped_by_height(drive):
    graph = create_graph(max_obstacle_height=1.0, obstacle_voxel_size=0.25)
    indices, heights = graph.process_scan(Scan(drive[0].points, 0))["obstacles"]
    assert 0.15 < heights.min() < heights.max() < 1.0
    assert len(np.unique(drive[0].points[indices] // (0.25, 0.25, 0.75), axis=0)) == len(indices)


def test_paused_stage_is_not_submitted(drive):
    graph = create_graph()
    graph.paused_names = {"obstacles"}
    assert graph.submit_scan(Scan(drive[0].points, 0)) == {}


def test_clearing_keeps_the_farthest_return_of_each_direction():
    directions = np.exp(1j * np.radians(np.arange(-179.9, 180, 1.0)))
    xy = np.outer([3.0, 9.0, 5.0], directions).ravel()
    scan = Scan(np.c_[xy.real, xy.imag, np.full(len(xy), -1.0)], 0)
    result = StageGraph([ClearingStage(FrameOptions())]).process_scan(scan)["clearing"]
    assert sorted(result.indices) == list(range(360, 720))
