import torch

from usip_core.training.muon import StackedMuon


def test_stacked_muon_matches_torch_muon():
    torch.manual_seed(0)
    initial = [torch.randn(shape) for shape in ((24, 40), (24, 40), (48, 24), (24, 24))]
    actual, expected = (
        [torch.nn.Parameter(weight.clone()) for weight in initial] for _ in range(2)
    )
    stacked = StackedMuon(actual, weight_decay=0.5)
    stacked.param_groups[0]["lr"] = torch.tensor(0.01)
    reference = torch.optim.Muon(expected, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        # The last matrix gets no gradient.
        for a, b in zip(actual[:3], expected, strict=False):
            a.grad = b.grad = torch.randn_like(a)
        stacked.step()
        reference.step()
    for a, b, before in zip(actual, expected, initial, strict=True):
        assert (a - b).norm() <= 0.02 * (b - before).norm()
