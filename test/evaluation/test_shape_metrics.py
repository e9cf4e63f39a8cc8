import numpy as np
import pytest

from usip_core.evaluation.shapes import CompletionTrial, measure_trial


def test_completion_errors_match_worked_example():
    partial, truth = np.float32([[9, 0, 0], [9, 1, 0]]), np.float32([[0, 0, 0], [0.2, 0, 0]])
    metrics = measure_trial(CompletionTrial(partial, np.float32([[0, 0, 0], [0, 0.1, 0]]), truth))
    assert list(metrics.values()) == pytest.approx([5, 20, 2.5, 10, 0.5, 0], rel=1e-5)
