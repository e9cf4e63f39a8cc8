"""torch asserts if a capture reuses a memory pool whose graphs have all been destroyed."""

import contextlib
import itertools
import weakref
from unittest import mock

import pytest
import torch

from usip_core.runtime import cuda_graphs


@pytest.fixture(autouse=True)
def _release_graphs():
    cuda_graphs.release_graphs()
    yield
    cuda_graphs.release_graphs()


class FakeGraph:
    def pool(self):
        return self.pool_id

    def replay(self):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="replaces torch's CUDA interface")
def test_capture_reuses_only_pools_of_live_graphs(monkeypatch):
    captures = []

    def begin_capture(graph, pool_id, *_, **__):
        graph.pool_id = pool_id
        captures.append((pool_id, weakref.ref(graph)))
        return contextlib.nullcontext()

    for name in ("Stream", "stream", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", begin_capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", itertools.count().__next__)
    graphs = [cuda_graphs.capture_graph(list) for _ in range(2)]
    del graphs[0]
    graphs.append(cuda_graphs.capture_graph(list))
    graphs.clear()
    assert [reference() for _, reference in captures] == [None] * 3
    cuda_graphs.capture_graph(list)
    assert [pool_id for pool_id, _ in captures] == [0, 0, 0, 1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_capture_succeeds_after_last_graph_is_destroyed():
    values = torch.ones(4, device="cuda")
    # The outputs keep the pool allocated after its only graph is destroyed.
    first_outputs = cuda_graphs.capture_graph(lambda: values * 2)[1]
    replay, outputs = cuda_graphs.capture_graph(lambda: values * 3)
    replay()
    assert outputs.tolist() == [3] * 4
    assert outputs.data_ptr() != first_outputs.data_ptr()
