"""Muon (Jordan et al., 2024) in a form that a CUDA graph can replay."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from usip_core.runtime.device import has_fast_bfloat16


class StackedMuon(torch.optim.Muon):
    """Takes the learning rate as a tensor, and updates all matrices of one shape as a batch.

    As of torch 2.16, the base class reads the rate on the host and updates one matrix at a time.
    """

    def __init__(self, matrices: list[Any], weight_decay: float) -> None:
        super().__init__(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        for shape, weights in weights_by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), group["momentum"])
            updates = torch.stack(weights).mul_(group["weight_decay"])
            # This factor matches the RMS of AdamW's update, so that one learning rate serves both.
            updates.add_(_orthogonalize_matrices(nesterov, group), alpha=0.2 * max(shape) ** 0.5)
            torch._foreach_sub_(weights, updates.mul_(group["lr"]).unbind())


def _orthogonalize_matrices(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """Apply Newton-Schulz iterations, which are cheapest on wide matrices, to (B, M, N) `stack`."""
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalize_matrices(stack.mT, group).mT
    a, b, c = group["ns_coefficients"]
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    stack = stack.bfloat16() if has_fast_bfloat16(stack.device) else stack
    for _ in range(group["ns_steps"]):
        gram = stack @ stack.mT
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack
