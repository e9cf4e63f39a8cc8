import pytest
import torch

from usip_core.objects.box_head import BoxPrediction, encode_boxes
from usip_core.objects.config import ObjectClass
from usip_core.objects.losses import compute_box_loss


def test_box_encoding_round_trips():
    torch.manual_seed(0)
    spans, minima = torch.tensor([[1, 1, 1, 4, 1, 1, 5.4], [0, 0, 0, 3, 1, 1, 0]])
    boxes = torch.rand(20, 7) * spans + minima
    quadrants, targets = encode_boxes(boxes, ObjectClass())
    regressions = torch.full((20, 2, 7), 9.0)
    regressions[torch.arange(20), quadrants % 2] = targets
    quadrant_logits = 30.0 * torch.nn.functional.one_hot(quadrants, 4)
    prediction = BoxPrediction(torch.zeros(20), quadrant_logits, regressions, None, None, None)
    torch.testing.assert_close(prediction.decode_boxes(ObjectClass()), boxes)
    loss = compute_box_loss(prediction, boxes, ObjectClass())
    assert loss.max().item() == pytest.approx(0, abs=1e-6)
