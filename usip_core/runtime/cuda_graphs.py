"""Captures and replays functions of tensors as CUDA graphs, which cost one launch each."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import cuda_ext
from usip_core.arrays import Floats, as_float32
from usip_core.ops.dispatch import enable_fixed_shapes
from usip_core.runtime.device import CPU

# Clouds are padded to a power of two, so that a few graphs serve all scans. These sizes cover
# sensors with 16 to 128 beams.
WARM_UP_SIZES = (1 << 15, 1 << 16, 1 << 17, 1 << 18)
_MAX_GRAPH_COUNT = 64
_WARM_UP_RUN_COUNT = 2

# Each graph's input buffers, replay function and output buffers. Destroying one graph frees the
# cuBLAS workspace of all graphs on its stream (pytorch issue 193402), so all are released together.
_graphs: dict[Hashable, tuple[tuple[Tensor, ...], Callable[[], None], Any]] = {}
_capture_lock = threading.RLock()  # only one capture may run in a process

# The graphs of one stream share a memory pool and never overlap. Those of two streams can.
_stream_locks = [threading.RLock() for _ in range(8)]
_next_stream_index = itertools.cycle(range(len(_stream_locks))).__next__
_stream_indices: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def wrap_in_cuda_graph[Inputs: tuple[Tensor, ...], Limits: Hashable, Outputs](
    function: Callable[[Inputs, Limits], Outputs], device: torch.device, to_host: bool = False
) -> Callable[[Inputs, Limits], Outputs]:
    """Return `function`, of named tuples of tensors, as a graph replay; on a CPU, unchanged.

    Each input size and value of `limits` gets a graph, so pass only what `function` reads. Each
    function has a CUDA stream. to_host: return the outputs on the CPU.
    """
    if device == CPU:
        return function
    if function not in _stream_indices:
        _stream_indices.setdefault(function, _next_stream_index())
    stream_index, target = _stream_indices[function], CPU if to_host else device

    def replay_graph(inputs: Inputs, limits: Limits) -> Outputs:
        key = function, cuda_ext.get_backend(), device, len(inputs[0]), limits
        if len(_graphs) >= _MAX_GRAPH_COUNT and key not in _graphs:
            release_graphs()
        with _stream_locks[stream_index], _enter_stream(device, stream_index):
            if key not in _graphs:
                buffers = _copy_tensors(inputs, device)
                with enable_fixed_shapes():
                    _graphs[key] = buffers, *capture_graph(lambda: function(buffers, limits))
            input_buffers, replay, output_buffers = _graphs[key]
            for buffer, tensor in zip(input_buffers, inputs, strict=True):
                buffer.copy_(tensor)
            replay()
            # The next replay on this stream, possibly by another thread, overwrites the buffers.
            outputs: Outputs = _copy_tensors(output_buffers, target)
        return outputs

    return replay_graph


def upload_points(points: Floats, device: torch.device) -> Tensor:
    """Return (N, 3) float32 points on `device`; on a GPU, NaN-padded to a power of two."""
    if device == CPU:
        return torch.from_numpy(as_float32(points))
    size = max(1 << (len(points) - 1).bit_length(), WARM_UP_SIZES[0])
    staging = torch.empty(size, 3, pin_memory=device.type == "cuda")
    staging.numpy()[: len(points)], staging[len(points) :] = as_float32(points), torch.nan
    return staging.to(device, non_blocking=True)


def release_graphs() -> None:
    """Destroy all cached graphs and free their memory."""
    with contextlib.ExitStack() as stack:
        for lock in (*_stream_locks, _capture_lock):
            stack.enter_context(lock)
        _graphs.clear()
        _get_capture_state.cache_clear()
        torch.cuda.empty_cache()


def capture_graph[Outputs](work: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
    """Return a function that replays `work`, and the outputs that each replay overwrites.

    Call that function on the stream that is current now, whose graphs share their memory.
    """
    with _capture_lock:
        return _capture_on_stream(work, *_get_capture_state(torch.cuda.current_stream()))


def _capture_on_stream[Outputs](
    work: Callable[[], Outputs], stream: torch.cuda.Stream, live_graphs: weakref.WeakSet[Any]
) -> tuple[Callable[[], None], Outputs]:
    # Compile the kernels, and allocate constants and the cuBLAS workspace, before the capture.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUN_COUNT):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    # torch asserts if a pool is reused after its last graph is destroyed. So take the pool of a
    # live graph, which this reference keeps alive during the capture, or else a new pool.
    live_graph = next(iter(live_graphs), None)
    pool = torch.cuda.graph_pool_handle() if live_graph is None else live_graph.pool()
    graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
    # The collector could free another graph or an event in this thread, which breaks a capture.
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            outputs = work()
    finally:
        if was_gc_enabled:
            gc.enable()
    live_graphs.add(graph)
    return graph.replay, outputs


@functools.cache
def _get_capture_state(replay_stream: Any) -> tuple[torch.cuda.Stream, weakref.WeakSet[Any]]:
    """Return a capture stream and its graphs. It gives them a cuBLAS workspace of their own."""
    return torch.cuda.Stream(), weakref.WeakSet()


@functools.cache
def _get_replay_stream(device_index: int, stream_index: int) -> torch.cuda.Stream:
    # torch reuses its streams in turn. With another priority, none is also a capture stream.
    return torch.cuda.Stream(device_index, priority=-1)


@contextlib.contextmanager
def _enter_stream(device: torch.device, stream_index: int) -> Iterator[None]:
    """Queue the context's work after that of the current stream, and finally wait for it."""
    if device.type != "cuda":
        yield
        return
    stream = _get_replay_stream(torch.cuda.current_device(), stream_index)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def _copy_tensors(tensors: Any, device: torch.device) -> Any:
    return tensors._make(tensor.to(device, non_blocking=True, copy=True) for tensor in tensors)
