"""The GPU path. Without a GPU it is emulated, and its kernels run in Triton's interpreter."""

import functools
import gc
import importlib
import inspect
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from meta_steps import build_meta_steps
from table_shape import make_partial_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cuda_ext
from cuda_ext import plain
from usip_core import Completer, Detector, InputError, ShapeCompleter, ops
from usip_core.benchmarks.gpu import KernelRecorder, time_kernels
from usip_core.datasets.tables import read_pairs
from usip_core.evaluation.depth_views import simulate_depth_views
from usip_core.evaluation.repeatability import compute_mean_repeatability, detect_pairs, group_pairs
from usip_core.evaluation.vehicle_ground_truth import find_ground_truth
from usip_core.evaluation.vehicles import score_vehicles
from usip_core.keypoints.grouping import group_points
from usip_core.objects import inference
from usip_core.ops.dispatch import emulate_gpu, enable_fixed_shapes
from usip_core.preprocessing import preprocessed_scan
from usip_core.runtime import cuda_graphs, device_function
from usip_core.runtime.config import THRESHOLDS
from usip_core.runtime.example_scan import make_example_scan
from usip_core.training.pairs import PairSampler
from usip_core.training.recipes import DETECTOR_RECIPES

HAS_GPU = torch.cuda.is_available()
OPTIONS = {"precision": "float32", "max_range": 15.0}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
for_both_models = pytest.mark.parametrize("model", [Detector, Completer])
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def capture_emulated_graph(work):
    """As with a CUDA graph, every replay overwrites the same output tensors."""
    with emulate_gpu():
        outputs = work()
    replay_indices = itertools.count()

    def replay_graph():
        if next(replay_indices) == 0:  # the capture has already computed these outputs
            return
        with emulate_gpu(), enable_fixed_shapes():
            for buffer, tensor in zip(outputs, work(), strict=True):
                buffer.copy_(tensor)

    return replay_graph, outputs


@pytest.fixture
def gpu(monkeypatch):
    """A GPU, or an emulation, which is too slow for full-size inputs."""
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(device_function, "has_fast_bfloat16", lambda device: False)
        monkeypatch.setattr(device_function, "GPU", torch.device("cpu", 1))
        monkeypatch.setattr(cuda_graphs, "capture_graph", capture_emulated_graph)
        monkeypatch.setattr(cuda_graphs, "WARM_UP_SIZES", (2048, 4096))
        small_scan = make_example_scan(12, 200)
        monkeypatch.setattr(preprocessed_scan, "make_example_scan", lambda: small_scan)
        short_ranges = functools.partial(preprocessed_scan.RangeOptions, max_range=20.0)
        monkeypatch.setattr(preprocessed_scan, "RangeOptions", short_ranges)
        monkeypatch.setattr(inference, "MAX_PROPOSAL_COUNT", 4)
    yield
    cuda_graphs.release_graphs()


@pytest.fixture(params=["plain", "triton_kernels"])
def backend(request, gpu):
    if request.param == "triton_kernels":
        request.getfixturevalue("triton_kernels")
    with cuda_ext.select_backend(importlib.import_module(f"cuda_ext.{request.param}")):
        yield


def create_without_self_test(model, monkeypatch, /, **options):
    def skip_self_test(function, *_, **__):
        function._create_gpu_function()

    monkeypatch.setattr(device_function.DeviceFunction, "_test_gpu", skip_self_test)
    return model(device="cuda", **OPTIONS, **options)


def test_gpu_street_keypoints_match_cpu(backend, monkeypatch):
    scan, options = make_example_scan(12, 200), {"descriptors": True, "model": "street"}
    expected = Detector(device="cpu", **OPTIONS, **options)(scan)
    actual = create_without_self_test(Detector, monkeypatch, **options)(scan)
    assert len(actual) == len(expected) > 20
    np.testing.assert_allclose(actual.xyz, expected.xyz, atol=0.01)
    np.testing.assert_allclose(actual.sigma, expected.sigma, rtol=0.01)
    np.testing.assert_allclose(actual.descriptors, expected.descriptors, atol=0.02)
    assert actual.corridor == pytest.approx(expected.corridor, abs=1e-3)


def test_gpu_local_keypoints_match_cpu(gpu, monkeypatch):
    scan, options = make_example_scan(12, 200), {"descriptors": True, "model": "local"}
    with cuda_ext.select_backend(cuda_ext.get_backend() if HAS_GPU else plain):
        detector = create_without_self_test(Detector, monkeypatch, **options)
        actual = detector(scan).select_rows(slice(32))
    expected = Detector(device="cpu", **OPTIONS, **options)(scan)
    matches = ops.find_nearest(actual.xyz, expected.xyz)
    assert len(actual) == 32
    assert np.median(np.linalg.norm(actual.xyz - expected.xyz[matches], axis=1)) < 0.01
    # Rounding reorders equidistant neighbors: on a CPU, one ulp in the input gives about 0.9993.
    assert np.median((actual.descriptors * expected.descriptors[matches]).sum(axis=1)) > 0.995


def test_gpu_vehicles_match_cpu(backend, monkeypatch):
    scan = np.r_[np.full((5, 3), np.nan), make_example_scan(24, 400)]
    cpu_vehicles = Completer(device="cpu", **OPTIONS)(scan)
    gpu_vehicles = create_without_self_test(Completer, monkeypatch)(scan)
    assert [vehicle.label for vehicle in cpu_vehicles].count("car") == 2
    for actual, expected in zip(gpu_vehicles, cpu_vehicles, strict=True):
        np.testing.assert_allclose(actual.box, expected.box, atol=0.02)
        assert actual.score == pytest.approx(expected.score, abs=0.01)
        assert len(set(actual.indices) ^ set(expected.indices)) < 4
        distances = ops.compute_nearest_distances(actual.generated, expected.generated)
        assert np.quantile(distances, 0.98) < 0.02


@for_both_models
def test_empty_and_flat_scans_give_empty_results(gpu, model, monkeypatch):
    flat_scan = make_example_scan(12, 99) * (1, 1, 0)
    with cuda_ext.select_backend(plain):
        gpu_model = create_without_self_test(model, monkeypatch)
        for cloud in (np.zeros((0, 3)), np.full((9, 3), np.nan), flat_scan):
            assert len(gpu_model(cloud)) == 0


class RejectHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for value in tree_leaves((args, kwargs)):
            assert not (torch.is_tensor(value) and value.is_cpu and value.ndim), function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("stage", ["keypoints", "local", "fast", "vehicles"])
def test_inference_needs_no_host_synchronization_or_upload(stage):
    """Meta tensors hold no values, so reading one on the host raises."""

    class ShapeOnlyBackend:
        def __getattr__(self, name):
            # In plain torch, these two loops would take thousands of steps to give their shapes.
            return {
                "farthest_points": lambda p, count: p.new_empty(len(p), count, dtype=torch.long),
                "suppress": lambda p, order, radius, limit: p.new_empty(limit, dtype=torch.long),
            }.get(name, getattr(plain, name))

    run_stage = build_meta_steps()[stage]
    with torch.inference_mode(), enable_fixed_shapes(), cuda_ext.select_backend(ShapeOnlyBackend()):
        run_stage()
        with RejectHostTensors():
            results = run_stage()
    assert results
    assert all(result.is_meta for result in results)


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile the kernels for this GPU")
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["87", "75", "90"])
def test_kernels_compile_for_orin_turing_and_hopper(capability, request):
    pytest.importorskip("triton")
    script = next((request.config.rootpath / "test").rglob("compile_kernels.py"))
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, script, capability]
    output = subprocess.check_output(command, env=environment, text=True, timeout=280)
    names = {line.split()[0] for line in output.splitlines()}
    assert len(names) >= len(inspect.getmembers(cuda_ext.get_backend(), inspect.isfunction))


def test_auto_selects_gpu_that_passes_self_test(gpu):
    with cuda_ext.select_backend(plain):
        detector = Detector(max_range=15.0)
    assert detector.device == device_function.GPU
    assert "agrees" in detector.device_choice


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [
        (lambda outputs: outputs[0].add_(3), "differs from the CPU's"),
        pytest.param(lambda _: 1 / 0, "ZeroDivisionError", marks=pytest.mark.slow),
    ],
)
def test_failed_self_test_makes_auto_fall_back_and_cuda_raise(
    gpu, monkeypatch, caplog, inject_fault, reason
):
    capture_graph = cuda_graphs.capture_graph

    def capture_faulty_graph(work):
        replay, outputs = capture_graph(work)

        def replay_with_fault():
            if HAS_GPU:  # a real capture leaves its outputs uninitialized
                replay()
            inject_fault(outputs)

        return replay_with_fault, outputs

    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_faulty_graph)
    with cuda_ext.select_backend(plain):
        detector = Detector()
        with pytest.raises(InputError, match=reason):
            Detector(device="cuda")
    assert reason in caplog.text
    assert detector.device == torch.device("cpu")
    assert len(detector(make_example_scan())) > 20


@pytest.mark.parametrize("reason", ["Triton is not installed", "no C compiler"])
def test_auto_selects_cpu_without_triton_kernels(gpu, monkeypatch, reason):
    monkeypatch.setattr(cuda_ext, "HAS_TRITON", "compiler" in reason)
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert reason in Detector().device_choice


def test_cuda_uses_plain_torch_without_triton_kernels(gpu, monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert Detector(device="cuda").device == device_function.GPU
    assert "falling back to plain torch" in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
        RuntimeError("CUDA error: operation failed due to a previous error during capture"),
    ],
)
def test_only_transient_gpu_errors_fall_back_to_cpu(gpu, monkeypatch, caplog, error):
    def raise_error(_):
        raise error

    detector = create_without_self_test(Detector, monkeypatch)
    monkeypatch.setattr(cuda_graphs, "capture_graph", raise_error)
    expected = Detector(device="cpu", **OPTIONS)(make_example_scan())
    assert len(expected) > 0
    assert np.array_equal(detector(make_example_scan()).xyz, expected.xyz)
    assert "this scan runs on the CPU" in caplog.text
    error = RuntimeError("an illegal memory access was encountered")
    with pytest.raises(RuntimeError, match="illegal"):
        detector(make_example_scan())


class Rows(NamedTuple):
    values: torch.Tensor


def test_graphs_preserve_earlier_results_and_are_released_together(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 3)
    scale_rows = cuda_graphs.wrap_in_cuda_graph(
        lambda rows, factor: Rows(rows.values * factor), device_function.GPU
    )
    results, graph_counts = [], []
    for value, factor in ((1, 2), (5, 2), (1, 3), (1, 4), (1, 5)):
        rows = Rows(torch.full((4,), value, device=device_function.GPU))
        results.append(scale_rows(rows, factor))
        graph_counts.append(len(cuda_graphs._graphs))
    assert [int(result.values[0]) for result in results] == [2, 10, 3, 4, 5]
    assert graph_counts == [1, 1, 2, 3, 1]
    del scale_rows
    gc.collect()
    assert len(cuda_graphs._graphs) == 1


@pytest.mark.slow
def test_warm_up_captures_graphs_for_user_options(gpu, monkeypatch):
    with cuda_ext.select_backend(plain):
        detector = create_without_self_test(Detector, monkeypatch)
        detector.warm_up()
        captured_keys = set(cuda_graphs._graphs)
        detector(make_example_scan()[: cuda_graphs.WARM_UP_SIZES[1] - 9])
    assert captured_keys
    assert set(cuda_graphs._graphs) == captured_keys


@for_both_models
def test_self_test_has_margin_for_bfloat16_rounding(model, monkeypatch):
    monkeypatch.setattr(device_function, "has_fast_bfloat16", lambda device: True)
    # The completer uses bfloat16 only on a device other than this one.
    monkeypatch.setattr("usip_core.objects.detector.CPU", None)

    def detect_landmarks(precision):
        result = model(device="cpu", precision=precision)(make_example_scan())
        return result.xyz if model is Detector else np.array([item.box[:3] for item in result])

    a, b = detect_landmarks("auto"), detect_landmarks("float32")
    assert not np.array_equal(a, b)
    assert device_function.measure_agreement(a, b) >= THRESHOLDS.min_agreement + 0.15
    assert device_function.measure_agreement(a + (0.5, 0.5, 0), b) <= THRESHOLDS.min_agreement - 0.5


def test_training_pairs_are_sampled_on_device():
    device = torch.device("cuda" if HAS_GPU else "cpu")
    recipe = DETECTOR_RECIPES["default"].replace_fields({"model": {"nodes": 64}})
    sample_pair = PairSampler([[make_example_scan]], [], recipe, recipe.model, device)
    with emulate_gpu(), cuda_ext.select_backend(cuda_ext.get_backend() if HAS_GPU else plain):
        pair = sample_pair(np.random.default_rng(0))
        groups = group_points(pair.source, recipe.model)
    assert len(groups.centers) > 0
    assert all(part.device.type == device.type and part.isfinite().all() for part in groups)
    transform = pair.target_from_source
    source = pair.source.points.cpu().numpy() @ transform[:3, :3].T + transform[:3, 3]
    assert np.median(ops.compute_nearest_distances(source, pair.target.points.cpu().numpy())) < 0.3


@pytest.mark.skipif(HAS_GPU, reason="emulates a GPU")
def test_benchmark_times_recorded_kernels():
    recorder, points = KernelRecorder(plain), torch.rand(9, 3)
    with emulate_gpu(), cuda_ext.select_backend(recorder):
        for k in (2, 2, 3):
            ops.find_k_nearest(points, points, k)
    with cuda_ext.select_backend(plain):
        table = time_kernels(recorder, lambda work: lambda _: work())
    assert list(table) == ["knn(1x9x3, 1x9x3, 2)", "knn(1x9x3, 1x9x3, 3)"]


@needs_gpu
@pytest.mark.gpu
def test_one_graph_serves_different_scans():
    detectors = [Detector(device=device, precision="float32") for device in ("cuda", "cpu")]
    for columns in (600, 500, 1500, 600):
        scan = make_example_scan(28, columns)
        actual, expected = (detector(scan).xyz[:32] for detector in detectors)
        assert np.median(ops.compute_nearest_distances(actual, expected)) < 0.02


@needs_gpu
@pytest.mark.gpu
def test_stages_in_concurrent_threads_give_their_serial_results():
    models = (
        Detector(device="cuda"),
        Detector(device="cuda", model="local"),
        Completer(device="cuda"),
    )
    scans = [make_example_scan(28, columns) for columns in (600, 1500, 3000)] * 10

    def detect_landmarks(model):
        results = map(model, scans)
        return [r.xyz if hasattr(r, "xyz") else np.array([v.box[:3] for v in r]) for r in results]

    with ThreadPoolExecutor(len(models)) as executor:  # the first calls also capture concurrently
        concurrent = list(executor.map(detect_landmarks, models))
    for results, model in zip(concurrent, models, strict=True):
        for actual, expected in zip(results, detect_landmarks(model), strict=True):
            assert len(expected) > 0
            assert device_function.measure_agreement(actual, expected) > 0.9


@needs_gpu
@pytest.mark.gpu
def test_gpu_shapes_match_cpu():
    completers = [ShapeCompleter(device=device) for device in ("cuda", "cpu")]
    part = make_partial_table()[0]
    for shape in (part, 3 * part + 5, next(simulate_depth_views(part[None], 2048))[0]):
        actual, expected = (completer(shape) for completer in completers)
        assert len(actual) == pytest.approx(len(expected), rel=0.05)
        assert np.median(ops.compute_nearest_distances(actual, expected)) < 0.005 * np.ptp(shape)


@needs_gpu
@pytest.mark.gpu
def test_gpu_scores_are_within_one_point_or_one_object_of_cpu(lidar_data):
    pairs = group_pairs(read_pairs(lidar_data / "pairs.tsv"))["KITTI"]
    scores = []
    for device in ("cuda", "cpu"):
        detector = Detector(device=device)
        results = detect_pairs(lambda scan, d=detector: attrgetter("xyz", "sigma")(d(scan)), pairs)
        ground_truth = find_ground_truth(lidar_data / "kitti_odometry", None)["SemanticKITTI"]
        row = score_vehicles(Completer(device=device), ground_truth)[""]["usip"]
        repeatability = compute_mean_repeatability(results)[64]
        scores.append([repeatability, 100 * row["precision"], 100 * row["recall"]])
    # One object at the score threshold can fall either way, which is over a point in a small set.
    tolerances = 1, max(1, 101 / row["objects"]), max(1, 101 / row["cars"])
    assert (np.abs(np.subtract(*scores)) <= tolerances).all(), scores
