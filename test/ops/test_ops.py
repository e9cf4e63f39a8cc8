"""Each operation against a reference implementation, on the CPU and on both GPU backends."""

import importlib
import inspect

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import cuda_ext
from usip_core import ops as operations
from usip_core.completion.losses import compute_chamfer_loss
from usip_core.geometry import make_yaw_pose, rotate_z, transform_points
from usip_core.ops import neighbors, range_image
from usip_core.ops.dispatch import emulate_gpu, enable_fixed_shapes
from usip_core.ops.voxels import sample_voxels
from usip_core.runtime.example_scan import make_example_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU_BACKENDS = [
    pytest.param(name, marks=pytest.mark.kernels) for name in ("plain", "triton_kernels")
]


class GpuOperations:
    """The GPU implementations, with the argument and result types of the CPU ones."""

    def __init__(self, backend):
        self.backend = importlib.import_module(f"cuda_ext.{backend}")

    def __getattr__(self, name):
        def call_operation(*arguments):
            tensors = [
                torch.as_tensor(a).to(DEVICE) if isinstance(a, np.ndarray | torch.Tensor) else a
                for a in arguments
            ]
            with emulate_gpu(), cuda_ext.select_backend(self.backend), np.errstate(all="ignore"):
                result = getattr(operations, name)(*tensors)
            parts = result if isinstance(result, tuple) else [result]
            parts = [p.cpu() if torch.is_tensor(arguments[0]) else p.cpu().numpy() for p in parts]
            return tuple(parts) if isinstance(result, tuple) else parts[0]

        return call_operation


@pytest.fixture(params=GPU_BACKENDS)
def gpu_ops(request):
    if request.param == "triton_kernels":
        request.getfixturevalue("triton_kernels")
    return GpuOperations(request.param)


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def ops(request):
    if request.param == "triton_kernels":
        request.getfixturevalue("triton_kernels")
    return operations if request.param == "cpu" else GpuOperations(request.param)


def make_cloud(count, seed=0, has_ties=False):
    points = np.random.default_rng(seed).normal(0, (6, 4, 1), (count, 3)).astype(np.float32)
    return points.round() if has_ties else points


parametrize_clouds = pytest.mark.parametrize(
    "points",
    [
        make_cloud(1),
        make_cloud(7),
        make_cloud(129),
        make_cloud(900),
        make_cloud(600, has_ties=True),
        np.ones((40, 3), "f4"),
    ],
    ids=["one", "few", "off-block", "many", "ties", "identical"],
)


def test_crop_by_range_drops_non_finite_and_out_of_range_points(ops):
    points = [[1, 0, 0], [np.nan, 2, 0], [0, 3, 4], [np.inf, 0, 0], [0, 0, 0], [0, 6, 0], [2, 0, 0]]
    selected, indices = ops.crop_by_range(np.array(points), 1.0, 5.0)
    assert indices.tolist() == [2, 6]
    assert selected.tolist() == [[0, 3, 4], [2, 0, 0]]


def test_find_nearest_per_pixel(ops):
    pixels, ranges = np.array([2, 0, 2, -1, 9, 2]), np.array([5, 1, 3, 0, 0, 4.0])
    assert ops.find_nearest_per_pixel(pixels, ranges, 3).tolist() == [1, 2]


@parametrize_clouds
def test_downsample_voxels(ops, points):
    columns = np.column_stack([points, points[:, 0] ** 2])
    voxels = {}
    for row in columns:
        voxels.setdefault(tuple(np.floor(row[:3] / 2)), []).append(row)
    expected = [np.mean(rows, axis=0) for rows in voxels.values()]
    np.testing.assert_allclose(ops.downsample_voxels(columns, 2.0), expected, rtol=1e-4, atol=1e-5)


@parametrize_clouds
def test_farthest_point_samples_maximize_distance_to_earlier_samples(ops, points):
    samples = ops.sample_farthest_points(points, 100)
    assert (samples[0], len(samples)) == (0, min(100, len(points)))
    distances = np.minimum.accumulate(cdist(points[samples], points))
    for n in range(1, len(samples)):
        assert distances[n - 1, samples[n]] == pytest.approx(distances[n - 1].max(), rel=1e-5)


@parametrize_clouds
@pytest.mark.parametrize("k", [1, 8, 16])
def test_find_k_nearest(ops, points, k):
    queries = make_cloud(70, seed=1)
    distances = cdist(queries, points)
    expected = np.sort(distances)[:, np.minimum(np.arange(k), len(points) - 1)]
    actual = ops.find_k_nearest(queries, points, k)
    np.testing.assert_allclose(np.take_along_axis(distances, actual, 1), expected, rtol=1e-5)
    assert actual.shape == (len(queries), k)
    assert all(len(set(row)) == min(k, len(points)) for row in actual)


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("uses_tree", [False, True])
def test_find_k_nearest_in_large_cloud(k, uses_tree, monkeypatch):
    if uses_tree:
        monkeypatch.setattr(neighbors, "_TREE_REFERENCE_COUNT", 0)
        monkeypatch.setattr(neighbors, "_TREE_PAIR_COUNT", 0)
    queries, points = make_cloud(5000, seed=1), make_cloud(5000)
    expected = np.argsort(cdist(queries[:50], points))[:, :k]
    assert (operations.find_k_nearest(queries, points, k)[:50] == expected).all()


@parametrize_clouds
def test_compute_local_pca(ops, points):
    neighbor_indices = operations.find_k_nearest(points, points, 9)
    normals, variances = ops.compute_local_pca(points, neighbor_indices)
    values, axes = np.linalg.eigh([np.cov(points[rows].T, bias=True) for rows in neighbor_indices])
    np.testing.assert_allclose(variances, values, atol=1e-4)
    is_distinct = values[:, 1] - values[:, 0] > 1e-2
    assert (np.abs((normals * axes[..., 0]).sum(axis=1))[is_distinct] > 0.999).all()
    assert ((normals * points).sum(axis=1) <= 1e-4).all()


def test_batched_tensors_match_single_arrays(ops):
    batch = np.stack([make_cloud(200, seed) for seed in range(3)])
    tensors = torch.from_numpy(batch)
    for b, points in enumerate(batch):
        assert ops.sample_farthest_points(tensors, 9)[b].tolist() == list(
            ops.sample_farthest_points(points, 9)
        )
        assert (
            ops.find_k_nearest(tensors, tensors, 4)[b].tolist()
            == ops.find_k_nearest(points, points, 4).tolist()
        )


def test_empty_clouds(ops):
    empty = make_cloud(0)
    assert ops.downsample_voxels(empty, 1.0).shape == (0, 3)
    assert ops.find_k_nearest(empty, empty, 3).shape == (0, 3)
    assert ops.sample_farthest_points(empty, 5).size == 0
    assert ops.suppress_non_maxima(empty, empty[:, 0], 1.0, 5).size == 0
    assert ops.merge_votes(empty, empty[:, 0], 1.0)[0].size == 0
    assert ops.assign_points_to_boxes(empty, np.ones((2, 7), "f4"), 0.0)[1].tolist() == [0, 0]
    assert not ops.compute_segment_max(torch.zeros(0, 3), torch.zeros(0).long(), 2).any()
    assert operations.estimate_ground_height(empty).size == 0
    with pytest.raises(ValueError, match="empty"):
        operations.find_nearest(make_cloud(2), empty)


def test_extreme_coordinates_stay_inside_grids(ops):
    points = np.float32([[3e38, -3e38, 0], [1e9, 1e9, 1e9], [0, 0, 0], [-1e20, 5, 5]])
    assert len(ops.downsample_voxels(points, 0.1)) == 4
    assert np.isfinite(ops.estimate_ground_height(points, 3.0)).all()


@parametrize_clouds
def test_suppress_non_maxima(ops, points):
    cost = np.random.default_rng(0).integers(0, 50, len(points))
    distances, expected = cdist(points, points), []
    for i in np.argsort(cost, kind="stable"):
        if all(distances[i, j] >= 1.5 for j in expected):
            expected.append(i)
    assert ops.suppress_non_maxima(points, cost, 1.5, 30).tolist() == expected[:30]


@parametrize_clouds
def test_merge_votes(ops, points):
    weights = np.random.default_rng(0).uniform(0.1, 2, len(points))
    influence = (1 - cdist(points, points, "sqeuclidean") / 1.5**2).clip(0) * weights
    merged, support = ops.merge_votes(points, weights, 1.5)
    np.testing.assert_allclose(support, influence.sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(merged, influence @ points / support[:, None], atol=1e-4)


def test_segment_max_values_and_gradients(ops):
    torch.manual_seed(0)
    rows = (torch.randperm(950).view(50, 19) - 3000.0).requires_grad_()
    segment, weights = torch.randint(1, 6, (50,)), torch.randn(7, 19)
    expected = torch.stack(
        [rows[segment == s].amax(0) if 0 < s < 6 else torch.zeros(19) for s in range(7)]
    )
    actual = ops.compute_segment_max(rows, segment, 7)
    assert torch.equal(actual, expected)
    gradients = [torch.autograd.grad((out * weights).sum(), rows)[0] for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_segment_max_rejects_out_of_bounds_index():
    for invalid_index in (-1, 2):
        with pytest.raises(IndexError):
            operations.compute_segment_max(torch.zeros(2, 3), torch.tensor([0, invalid_index]), 2)


def test_group_max_is_independent_of_requires_grad(ops):
    for rows in (torch.randn(12, 5), torch.randn(12, 32) - 2):
        assert torch.equal(
            ops.compute_group_max(rows, 4), ops.compute_group_max(rows.clone().requires_grad_(), 4)
        )


def test_maxima_in_bfloat16(ops):
    torch.manual_seed(0)
    rows, segment = torch.randn(48, 37).bfloat16(), torch.randint(1, 20, (48,))
    assert torch.equal(
        ops.compute_segment_max(rows, segment, 21),
        operations.compute_segment_max(rows.float(), segment, 21).bfloat16(),
    )
    assert torch.equal(ops.compute_group_max(rows, 3), rows.view(16, 3, 37).amax(dim=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_take_rows(dtype):
    rows, index = torch.randn(9, 8).to(dtype)[:, :3], torch.tensor([8, 0, 0, 3])
    assert torch.equal(operations.take_rows(rows, index), rows[index])


def test_to_local_frames(ops):
    points, origins, yaws, frame = (
        make_cloud(30),
        make_cloud(3, seed=1),
        np.arange(3.0),
        np.arange(30) % 3,
    )
    expected = rotate_z(points - origins[frame], -yaws[frame])
    np.testing.assert_allclose(
        ops.to_local_frames(points, frame, origins, yaws), expected, atol=1e-5
    )


def test_crop_by_height(ops):
    points = make_cloud(3000)
    height = points[:, 2] - operations.estimate_ground_height(points)
    rows, indices = ops.crop_by_height(points, height, 0.5, 2.0)
    assert indices.tolist() == np.flatnonzero((height > 0.5) & (height < 2)).tolist()
    assert np.array_equal(rows, np.c_[points, height][indices])
    min_height = np.where(np.hypot(*points[:, :2].T) > 9, -0.5, 0.5)
    indices = ops.crop_by_height(points, height, 0.5, 2.0, 9.0)[1]
    assert indices.tolist() == np.flatnonzero((height > min_height) & (height < 2)).tolist()


def test_searches_ignore_non_finite_points():
    points = make_cloud(300)
    corrupted = np.r_[points, np.float32([[np.nan] * 3, [np.inf, 0, 0], [3e38, -3e38, 0]])]
    expected = operations.find_k_nearest(points, points, 5)
    assert np.array_equal(operations.find_k_nearest(corrupted, corrupted, 5)[:300], expected)
    assert operations.sample_farthest_points(corrupted, 50).max() < len(corrupted)


def test_find_nearest_is_exact_across_query_groups():
    queries, points = make_cloud(6000, seed=1) * 5, make_cloud(700) * 5
    assert (operations.find_nearest(queries, points) == cdist(queries, points).argmin(axis=1)).all()


def test_segment_mean(ops):
    means, sizes = ops.compute_segment_mean(
        np.array([[1, 2], [3, 4], [5, 6.0]]), np.array([2, 0, 2]), 3
    )
    np.testing.assert_equal((means, sizes), ([[3, 4], [np.nan] * 2, [3, 4]], [1, 0, 2]))


def test_normals_face_sensor():
    wall = make_cloud(500) * (0, 1, 1) + (5, 0, 0)
    normals, curvature = operations.estimate_normals_and_curvature(torch.from_numpy(wall).float())
    np.testing.assert_allclose(normals, np.tile([-1, 0, 0], (500, 1)), atol=1e-5)
    assert curvature.max() < 1e-6
    assert (
        0.05
        < operations.estimate_normals_and_curvature(torch.from_numpy(make_cloud(500)))[1].mean()
        < 1 / 3
    )


def make_boxes_and_masks(points, margin=0.0):
    boxes = np.float32([[1, -1, 0.2, 6, 3, 1, 0.7], [2, 0, 0, 9, 5, 3, -2], [90, 0, 0, 1, 1, 1, 0]])
    local = [transform_points(np.linalg.inv(make_yaw_pose(b[6], b[:3])), points) for b in boxes]
    return boxes, (np.abs(local) <= boxes[:, None, 3:6] / 2 + margin).all(axis=2)


@parametrize_clouds
def test_assign_points_to_boxes(ops, points):
    boxes, inside = make_boxes_and_masks(points, 0.21)
    box_indices, sizes = ops.assign_points_to_boxes(points, boxes, 0.21)
    assert box_indices.tolist() == np.where(inside.any(axis=0), inside.argmax(axis=0), -1).tolist()
    assert sizes.tolist() == inside.sum(axis=1).tolist()
    assert operations.find_points_in_box(points, boxes[1], 0.21).tolist() == list(
        np.flatnonzero(inside[1])
    )


@pytest.mark.parametrize("count", [1, 60, 900, 5000])
def test_sample_boxes(ops, count):
    points = make_cloud(count)
    (inner, is_inner), (outer, is_outer) = (
        make_boxes_and_masks(points),
        make_boxes_and_masks(points, 1.0),
    )
    outer[:, 3:6] += 2
    samples, inner_counts = ops.sample_boxes(points, inner, outer, 32, 20)
    for b in range(len(inner)):
        expected = []
        for members, capacity in ((is_inner[b], 20), (is_outer[b] & ~is_inner[b], 32)):
            members = np.flatnonzero(members)
            sample_count = min(len(members), capacity - len(expected))
            expected += [
                members[((i + 1) * len(members) - 1) // sample_count] for i in range(sample_count)
            ]
        assert inner_counts[b] == min(is_inner[b].sum(), 20)
        assert samples[b].tolist() == np.resize(expected or [0], 32).tolist()


@pytest.mark.parametrize("count", [1, 10, 100, 101])
def test_sample_evenly(ops, count):
    rows = np.arange(200, dtype=np.float32).reshape(100, 2)
    selected = ops.sample_evenly(rows, count)[:, 0] / 2
    assert selected.tolist() == list(range(0, 100, max(100 // count, 1)))


def test_count_per_segment(ops):
    assert ops.count_per_segment(np.array([2, 0, 2]), 4).tolist() == [1, 0, 2, 0]


def test_ray_overshoot_distinguishes_free_visible_and_occluded_points(ops):
    azimuths = np.linspace(0, 2 * np.pi, 5000, endpoint=False)
    ring = np.c_[np.cos(azimuths), np.sin(azimuths), np.full(5000, -0.1)].astype(np.float32)
    outliers = np.float32([[0, 0, 0], [0, 0, 5], [np.nan] * 3, [1, 0, 9], [3e38, 3e38, 0]])
    image = ops.render_range_image(np.r_[10 * ring, 14 * ring, outliers])
    assert np.isfinite(image).sum() == range_image.COLUMNS
    for distance in (4, 10, 12):
        np.testing.assert_allclose(
            ops.compute_ray_overshoot(image, distance * ring, 0), 10 - distance, atol=1e-4
        )
    above = 4 * ring + np.float32([0, 0, 4 * 2 * range_image.ROW_SLOPE])
    assert np.isnan(ops.compute_ray_overshoot(image, np.r_[above, outliers], 1)).all()
    np.testing.assert_allclose(ops.compute_ray_overshoot(image, above, 2), 6, atol=1e-4)


def test_spherical_range_image_covers_all_directions(ops):
    points = np.float32([[3, 0, 4], [6, 0, 8], [0.1, 0.1, -7], [0, -2, 0], [np.nan, 0, 0]])
    pixels, ranges = operations.project_to_pixels(points, True)
    np.testing.assert_allclose(ranges, np.linalg.norm(points, axis=1), rtol=1e-6)
    image = ops.render_range_image(points, True)
    assert image.shape == (range_image.ROWS, range_image.SPHERICAL_COLUMNS)
    assert (np.isfinite(image).sum(), pixels[4]) == (3, -1)
    np.testing.assert_allclose(image.flat[pixels[:4]], ranges[[0, 0, 2, 3]], rtol=1e-6)


def test_compute_occupancy(ops):
    columns = np.r_[np.c_[make_cloud(500) * 5, np.linspace(0.1, 4, 500)], [[1e9, 0, 0, 1]]].astype(
        "f4"
    )
    levels = (0.55, 0.9, 1.3, 1.75, 2.4)
    patterns, sizes, cells = ops.compute_occupancy(columns, (0.22, *levels), 112)
    is_inside = (np.abs(columns[:, :2]) < 53).all(axis=1) & (columns[:, 3] > 0.22)
    u, v = np.floor((columns[is_inside, :2].astype(float) + 56) * 4).astype(int).T
    expected = np.zeros((112, 112, 6, 4, 4))
    expected[u // 4, v // 4, np.digitize(columns[is_inside, 3], levels), u % 4, v % 4] = 1
    assert np.array_equal(patterns, expected.reshape(patterns.shape))
    assert cells[is_inside].tolist() == list(u // 4 * 112 + v // 4)
    assert not cells[~is_inside].any()
    assert sizes.tolist() == np.bincount(cells[is_inside], minlength=112**2).tolist()


@pytest.mark.parametrize("ramp_slope", [0.0, 0.15])
def test_gpu_ground_height_matches_cpu(gpu_ops, ramp_slope):
    points = make_example_scan() * np.float32([0.6, 0.6, 1])
    points[:, 2] += 0.1 * points[:, 0] + ramp_slope * points[:, 0].clip(0)
    points[:40] = np.float32([5, 0, -9]) + make_cloud(40) / 20
    points[40:240] = np.float32([-4, 3, -2.1]) + np.linspace((-1, 0, -1.4), (1, 0, 1.4), 200)[::-1]
    points[40:240:2, 2] = points[40:240:2, 2][::-1]
    actual, expected = (
        module.estimate_ground_height(points, 12.0) for module in (gpu_ops, operations)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("has_ties", [False, True])
def test_grid_search_matches_exhaustive_search(triton_kernels, monkeypatch, has_ties):
    monkeypatch.setattr("cuda_ext.triton_kernels.neighbors._MIN_GRID_WORK", 0)
    monkeypatch.setattr("cuda_ext.triton_kernels.neighbors._QUERIES", 32)
    monkeypatch.setattr("cuda_ext.triton_kernels.neighbors._REFERENCES", 64)
    references = np.stack([make_cloud(700, seed, has_ties) for seed in (0, 1)])
    queries = references[:, :90] + np.float32(0.5)
    references[:, ::7] = np.nan
    actual = GpuOperations("triton_kernels").find_k_nearest(queries, references, 3)
    for indices, query_cloud, cloud in zip(actual, queries, references, strict=True):
        distances = np.nan_to_num(cdist(query_cloud, cloud), nan=np.inf)
        assert np.array_equal(indices, distances.argsort(kind="stable")[:, :3])


def test_suppression_follows_long_chains_across_blocks(gpu_ops):
    points = np.linspace((0, 0, 0), (150, 0, 0), 151, dtype=np.float32)
    assert gpu_ops.suppress_non_maxima(points, points[:, 0], 2.5, 60).tolist() == [
        *range(0, 151, 3)
    ]


def test_nan_padding_does_not_change_results(gpu_ops):
    points = make_cloud(150)
    padded = np.full((300, 3), np.nan, np.float32)
    padded[::2] = points
    weights = np.linspace(1, 2, 300, dtype=np.float32)
    with enable_fixed_shapes():
        voxels = gpu_ops.downsample_voxels(padded, 2.0)
        np.testing.assert_allclose(
            voxels[~np.isnan(voxels[:, 0])], operations.downsample_voxels(points, 2.0), atol=1e-5
        )
        assert np.array_equal(gpu_ops.sample_evenly(padded, 200)[:150], points)
        assert np.isnan(gpu_ops.sample_evenly(padded, 200)[150:]).all()
        assert np.array_equal(
            gpu_ops.find_k_nearest(points, padded[:9], 7),
            2 * operations.find_k_nearest(points, points[:5], 7),
        )
        assert np.array_equal(
            gpu_ops.sample_farthest_points(padded, 30),
            2 * operations.sample_farthest_points(points, 30),
        )
        selected = 2 * operations.suppress_non_maxima(points, weights[::2], 6.0, 40)
        assert gpu_ops.suppress_non_maxima(padded, weights, 6.0, 40).tolist() == [
            *selected,
            *[-1] * (40 - len(selected)),
        ]
        np.testing.assert_allclose(
            gpu_ops.merge_votes(padded, weights, 2.0)[0][::2],
            operations.merge_votes(points, weights[::2], 2.0)[0],
            atol=1e-4,
        )


def test_chamfer_value_and_gradient_match_distance_matrix(gpu_ops):
    a, b = (torch.from_numpy(make_cloud(n, n))[None].to(DEVICE).requires_grad_() for n in (70, 300))
    with emulate_gpu(), cuda_ext.select_backend(gpu_ops.backend), np.errstate(all="ignore"):
        actual = compute_chamfer_loss(a, b)
    matrix = (a[0, :, None] - b[0]).square().sum(dim=2)
    expected = 50 * (matrix.amin(dim=0).mean() + matrix.amin(dim=1).mean())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in (actual, expected)))


def test_operations_accept_keywords_for_arrays_and_tensors():
    points = make_cloud(50)
    expected = operations.find_k_nearest(points, points, 3)
    assert np.array_equal(operations.find_k_nearest(points, references=points, k=3), expected)
    tensor = torch.from_numpy(points)
    assert np.array_equal(
        operations.find_k_nearest(queries=tensor, references=tensor, k=3), expected
    )


@pytest.mark.parametrize(
    "name", [name for name, _ in inspect.getmembers(operations, inspect.isfunction)]
)
def test_cpu_and_gpu_implementations_have_equal_parameter_names(name):
    function = getattr(operations, name)
    gpu_function = inspect.getclosurevars(function).nonlocals.get("gpu_function", function)
    assert (gpu_function is not function) == hasattr(function, "__wrapped__")
    assert list(inspect.signature(gpu_function).parameters) == list(
        inspect.signature(function).parameters
    )


def test_sample_voxels_selects_the_first_masked_row_of_each_voxel():
    points = np.random.default_rng(0).normal(0, 2, (5000, 3)).astype(np.float32)
    size, mask = (0.25, 0.5, 1.0), points[:, 0] < 1
    _, first_rows = np.unique(points[mask] // size, axis=0, return_index=True)
    expected = np.flatnonzero(mask)[np.sort(first_rows)]
    assert np.array_equal(sample_voxels(points, size, mask), expected)
    assert not len(sample_voxels(points[:0], 1.0))
