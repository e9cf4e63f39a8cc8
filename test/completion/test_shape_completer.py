import numpy as np
import pytest
from table_shape import make_partial_table, make_table

from usip_core import InputError, ShapeCompleter, ops
from usip_core.completion.partial_shapes import VIEWPOINTS, split_by_holes
from usip_core.datasets.shapes import read_packed, read_shapes
from usip_core.evaluation.depth_views import simulate_depth_views
from usip_core.evaluation.shapes import (
    CompletionTrial,
    complete_shapes,
    compute_partial_frame,
    compute_squared_error,
    measure_trial,
    score_shapes,
)
from usip_core.geometry import transform_points
from usip_core.runtime.weights import SHIPPED_WEIGHTS_DIRECTORY


@pytest.fixture(scope="module")
def shape_completer():
    return ShapeCompleter()


def compute_error(partial, predicted, truth):
    metrics = measure_trial(CompletionTrial(partial, predicted, truth))
    return max(metrics["missing, to truth"], metrics["missing, from truth"])


def complete_in_frame(completer, points, transform):
    """Return the completion of the transformed `points`, transformed back."""
    predicted = completer(transform_points(transform, points))
    return transform_points(np.linalg.inv(transform), predicted)


def test_hole_contains_points_nearest_its_viewpoint():
    partials, holes = split_by_holes(np.array([make_table()] * 5), np.array(VIEWPOINTS), 512)
    assert (partials.shape, holes.shape) == ((5, 1536, 3), (5, 512, 3))
    for partial, hole, viewpoint in zip(partials, holes, VIEWPOINTS, strict=True):
        outside, inside = (np.linalg.norm(part - viewpoint, axis=1) for part in (partial, hole))
        assert inside.max() <= outside.min()


@pytest.mark.parametrize(("missing", "count"), [(25, 512), (50, 1024), (75, 1536)])
def test_missing_part_of_table_is_reconstructed(missing, count):
    partial, truth = make_partial_table(count)
    original = partial.copy()
    predicted = ShapeCompleter(missing=missing)(partial)
    assert predicted.shape == (count, 3)
    assert np.array_equal(partial, original)
    assert compute_error(partial, predicted, truth) < missing**2 / 200
    legs = truth[truth[:, 1] < -0.1]
    assert ops.compute_nearest_distances(legs, predicted).mean() < missing / 400


def test_completion_is_robust_to_order_padding_and_density(shape_completer):
    partial, truth = make_partial_table()
    padded = np.r_[np.zeros((512, 3), "f4"), partial[::-1], np.full((2, 3), np.nan, "f4")]
    assert np.array_equal(shape_completer(padded), shape_completer(partial))
    dense = partial.repeat(40, axis=0) + np.random.default_rng(0).normal(0, 0.002, (61440, 3))
    assert compute_error(partial, shape_completer(dense), truth) < 3
    assert compute_error(partial, shape_completer(partial[::4]), truth) < 8
    assert np.isfinite(shape_completer(partial[:2])).all()


@pytest.mark.parametrize(
    ("up", "axes", "signs"), [("z", [0, 2, 1], (1, -1, 1)), ("-y", [0, 1, 2], (1, -1, -1))]
)
def test_completion_rotates_with_up_axis(shape_completer, up, axes, signs):
    partial, _ = make_partial_table()
    actual = ShapeCompleter(up=up)(partial[:, axes] * signs)
    expected = shape_completer(partial)[:, axes] * signs
    assert ops.compute_nearest_distances(actual, expected).mean() < 0.02


@pytest.mark.parametrize(
    ("scale", "shift", "fit"),
    [(750, 4e6, True), (750, 0, False), (0.3, 0, False), (0.8, 0.1, True)],
)
def test_completion_preserves_input_unit_and_position(scale, shift, fit):
    partial, truth = make_partial_table()
    predicted = ShapeCompleter(fit=fit)(partial.astype(float) * scale + shift)
    assert compute_error(partial, (predicted - shift) / scale, truth) < 12


@pytest.mark.parametrize("heading", [0.0, 0.7, 2.5, 4.0])
def test_default_options_handle_any_position_unit_and_heading(shape_completer, heading):
    partial, truth = make_partial_table()
    normalized = compute_partial_frame(partial, heading)
    distant = np.diag([300.0] * 3 + [1]) @ normalized
    distant[:3, 3] += 5e5
    for transform in (normalized, distant):
        predicted = complete_in_frame(shape_completer, partial.astype(float), transform)
        assert compute_error(partial, predicted, truth) < 4


def test_complete_shape_gives_no_points(shape_completer):
    table = make_table()
    for shape in (table, transform_points(compute_partial_frame(table, 1.0), table) * 40 + 7):
        assert shape_completer(shape).shape == (0, 3)


def test_noisy_depth_view_is_completed(shape_completer):
    table = make_table()
    ((view, occluded),) = simulate_depth_views(table[None], 400)
    predicted = complete_in_frame(shape_completer, view, compute_partial_frame(view, 1.0))
    assert compute_squared_error(predicted, table) < 5
    completed = np.r_[view, predicted]
    assert compute_squared_error(occluded, completed) < compute_squared_error(occluded, view)


def test_invalid_input_raises_input_error(shape_completer):
    for points in (np.zeros((0, 3)), np.ones((50, 3)), np.full((9, 3), np.nan)):
        with pytest.raises(InputError, match="two different points"):
            shape_completer(points)
    with pytest.raises(InputError, match="25 or 50 or 75"):
        ShapeCompleter(missing=30)
    with pytest.raises(InputError, match="holds vehicles weights"):
        ShapeCompleter(weights=SHIPPED_WEIGHTS_DIRECTORY / "vehicles_default.safetensors")


def test_command_preserves_input_points_and_flags_generated_ones(usip, shape_completer, tmp_path):
    partial, _ = make_partial_table()
    input_path, output_path = tmp_path / "table.pts", tmp_path / "completed.npz"
    np.savetxt(input_path, partial)
    usip("complete", "--shape", input_path, output_path)
    saved = np.load(output_path)
    assert np.array_equal(saved["xyz"][saved["generated"] == 0], partial)
    np.testing.assert_allclose(saved["xyz"][saved["generated"] == 1], shape_completer(partial))
    usip("complete", "--shape", input_path, "--min-score", "0.5", status=1)
    assert "--fit needs --shape" in usip("complete", input_path, "--fit", status=1)


def test_shipped_model_accuracy_on_test_split(shape_completer, shape_data):
    categories = read_shapes(shape_data / "shapenet_part", "test", 2048)
    assert (len(categories), sum(map(len, categories.values()))) == (13, 2742)
    trials = {
        name: list(complete_shapes(shape_completer, shapes[:20], 25))
        for name, shapes in categories.items()
    }
    mean = score_shapes(trials)["mean of categories"]
    assert max(mean["missing, to truth"], mean["missing, from truth"]) < 1.7
    assert mean["spacing"] > 0.95


def test_part_in_canonical_frame_is_never_classified_as_complete(shape_data):
    chairs = read_packed(shape_data / "shapenet_part/Chair_train.npz")[:1]
    (partial,), _ = split_by_holes(chairs, np.array(VIEWPOINTS[:1], np.float32), 512)
    completer = ShapeCompleter()
    completer._holes._network.wholeness[-1].bias += 100
    assert (len(completer(partial)), len(completer(3 * partial + 5))) == (512, 0)
