"""Completion of depth camera views and of table scenes."""

import numpy as np
import pytest
from depth_camera import compute_optical_pose, make_mug, make_table_scene, render_view
from scipy.spatial.transform import Rotation

from usip_core import InputError, ShapeCompleter, ops
from usip_core.completion.segmentation import segment_scene
from usip_core.completion.view_completer import find_free_points
from usip_core.evaluation.real_objects import measure_real_object
from usip_core.evaluation.shapes import CompletionTrial
from usip_core.geometry import transform_points
from usip_core.io.formats.clouds import write_cloud
from usip_core.simulation import meshes

POSE = compute_optical_pose((-0.6, 0.1, 0.45), (0, 0, 0.06))
SCENE_POSE = compute_optical_pose((-0.85, 0.1, 0.6), (0, 0, 0))


@pytest.fixture(scope="module")
def completer():
    return ShapeCompleter()


@pytest.fixture(scope="module")
def scene():
    background, objects = make_table_scene()
    points = render_view(meshes.merge([background, *objects]), SCENE_POSE)
    return points, [sample_truth(mesh, SCENE_POSE) for mesh in objects]


def sample_truth(mesh, pose=POSE):
    return transform_points(pose, meshes.sample_surface(mesh, 20_000, np.random.default_rng(0)))


def assert_accurate(view, generated, truth):
    metrics = measure_real_object(CompletionTrial(view, generated, truth))
    assert metrics["hidden error ratio"] < 0.35
    assert metrics["precision, %"] > 75


@pytest.mark.parametrize("options", [{}, {"missing": 50}])
def test_mug_in_optical_frame_is_completed_at_its_own_size(options):
    view = render_view(make_mug(), POSE, 800)
    generated = ShapeCompleter(**options)(view)
    assert_accurate(view, generated, sample_truth(make_mug()))
    assert np.ptp(np.r_[view, generated], axis=0).max() < 0.18


@pytest.mark.parametrize("seed", range(3))
def test_view_is_completed_in_any_frame_and_unit(completer, seed):
    mesh = meshes.make_cylinder(0.06, 0.2, 32)
    pose = np.eye(4)
    pose[:3] = np.c_[1000 * Rotation.random(rng=seed).as_matrix(), (3e4, -2e3, 500)]
    view = transform_points(pose, render_view(mesh, POSE, 600).astype(float))
    truth = transform_points(pose, sample_truth(mesh))
    assert_accurate(view, completer(view, viewpoint=pose[:3, 3]), truth)
    assert_accurate(view, completer(view), truth)


def test_result_is_independent_of_point_order(completer):
    view = render_view(make_mug(), POSE, 800)
    assert np.array_equal(completer(view), completer(view[::-1]))


def test_scene_is_segmented_and_each_object_completed(completer, scene):
    points, truths = scene
    shapes = completer.complete_objects(points)
    assert len(shapes) == len(truths)
    for shape, truth in zip(shapes, truths, strict=True):
        assert_accurate(points[shape.indices], shape.generated, truth)


def test_nothing_is_generated_where_the_camera_saw_through(completer, scene):
    points, _ = scene
    generated = completer(points)
    ranges, generated_ranges = (np.linalg.norm(cloud, axis=1) for cloud in (points, generated))
    rays = ops.find_k_nearest(generated / generated_ranges[:, None], points / ranges[:, None], 6)
    assert len(generated) > 1000
    assert (generated_ranges > ranges[rays].min(axis=1) - 0.012).all()


def test_free_space_lies_in_front_of_measured_points():
    wall = np.c_[np.mgrid[-1:1:0.02, -1:1:0.02].reshape(2, -1).T, np.zeros(10_000)]
    points = np.array([(0, 0, 0.5), (0, 0, -0.5), (0, 0, 0.01), (2, 0, 0.5)])
    assert find_free_points(points, wall, np.array([0, 0, 4.0])).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("unit", [1, 1000])
def test_segmentation_returns_objects_and_their_support(scene, unit):
    points, truths = scene
    points = np.random.default_rng(0).permutation(points) * unit
    objects = segment_scene(points, np.zeros(3), np.array([0, -1.0, 0]))
    assert len(objects) == len(truths)
    for (indices, up, height), truth in zip(objects, truths, strict=True):
        assert ops.compute_nearest_distances(points[indices] / unit, truth).max() < 0.01
        assert up @ SCENE_POSE[:3, 2] > 0.9999
        assert height / unit == pytest.approx(-0.6, abs=0.002)


def test_scene_without_objects_is_an_error(completer):
    with pytest.raises(InputError, match="no object"):
        completer(render_view(make_table_scene()[0], SCENE_POSE))


def test_invalid_viewpoint_is_an_error(completer):
    view = render_view(make_mug(), POSE)
    for viewpoint in ((0, 0), (0, np.nan, 0), "origin"):
        with pytest.raises(InputError, match="three finite numbers"):
            completer(view, viewpoint=viewpoint)
    with pytest.raises(InputError, match="needs a view model"):
        ShapeCompleter(view_weights="none")(view, viewpoint=(0, 0, 0))


def test_commands_save_draw_and_mesh_a_scene(usip, scene, tmp_path):
    import open3d

    points, truths = scene
    np.save(source := tmp_path / "scene.npy", points)
    usip("complete", "--shape", source, tmp_path / "scene.npz", "--viewpoint", "0", "0", "0")
    saved = np.load(tmp_path / "scene.npz")
    assert np.array_equal(saved["xyz"][saved["generated"] == 0], points)
    assert set(saved["object_id"][saved["generated"] == 1]) == {0, 1, 2}
    usip("view", tmp_path / "scene.npz", tmp_path / "scene.png")
    assert (tmp_path / "scene.png").stat().st_size > 20_000
    for name in ("scene.obj", "scene.STL"):
        usip("complete", "--shape", source, tmp_path / name)
        vertices = np.asarray(open3d.io.read_triangle_mesh(tmp_path / name).vertices)
        assert np.median(ops.compute_nearest_distances(np.concatenate(truths), vertices)) < 0.008
    assert "already exists" in usip("complete", "--shape", source, tmp_path / name, status=1)


def test_real_protocol_scores_views_against_complete_scans(usip, tmp_path):
    write_cloud(tmp_path / "partial/mug.ply", {"xyz": render_view(make_mug(), POSE, 800)})
    write_cloud(tmp_path / "gt/mug.ply", {"xyz": sample_truth(make_mug())})
    output = usip("eval", "shapes", tmp_path, "--protocol", "real", "--plot", tmp_path / "plot.png")
    assert "hidden error ratio" in output
    assert (tmp_path / "plot.png").is_file()
    truth = np.array([(0, 0, 0), (0.5, 0, 0), (1.0, 0, 0)])
    trial = CompletionTrial(truth[:1], np.array([(0.5, 0, 0), (0.75, 0, 0)]), truth)
    assert list(measure_real_object(trial).values()) == pytest.approx([0.25 / 1.5, 50, 2])
