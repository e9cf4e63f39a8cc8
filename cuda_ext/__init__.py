"""GPU kernels. Call the functions of `usip_core.ops`, which dispatch by device.

Two backends implement each kernel under the same name: `triton_kernels`, and `plain` torch, which
is the fallback without Triton and the benchmark baseline. Both ignore points that hold a NaN.
"""

import contextlib
import contextvars
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

HAS_TRITON = importlib.util.find_spec("triton") is not None

# The plain backend's functions that `define_kernel` has registered, by name.
TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {}

_backend: contextvars.ContextVar[Any] = contextvars.ContextVar("backend", default=None)


def get_backend() -> Any:
    """Return the selected backend. It is imported on first use, since Triton is slow to import."""
    name = "triton_kernels" if HAS_TRITON else "plain"
    return _backend.get() or importlib.import_module(f"{__name__}.{name}")


@contextlib.contextmanager
def select_backend(backend: Any) -> Iterator[None]:
    """Use `backend`, a backend module or any object with its functions, within the context."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def define_kernel[**Parameters, Result](
    torch_function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Return a function that calls the selected backend's kernel of `torch_function`'s name.

    `torch_function` becomes the plain backend's form, and specifies the fused Triton kernel.
    """
    name = torch_function.__name__.lstrip("_")
    TORCH_FUNCTIONS[name] = torch_function

    @functools.wraps(torch_function)
    def call_kernel(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return getattr(get_backend(), name)(*args, **kwargs)

    return call_kernel
