"""torch, imported on first use, so that a process that passes only arrays never loads it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:

    class _LazyTorch:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return vars(self).setdefault(name, getattr(importlib.import_module("torch"), name))

    # `Tensor` is for annotations only; pass `torch.Tensor` to isinstance.
    torch, Tensor = _LazyTorch(), Any
