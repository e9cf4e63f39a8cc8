"""Compilation and on-disk caching of the numba kernels.

Each allocation or array expression in a kernel takes about as long to compile as a loop, so
callers allocate the arrays where they can.
"""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

from usip_core.errors import warn_once

# Full fast-math would optimize away the checks for NaN and infinity.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "nsz"}, "no_cfunc_wrapper": True}
_CACHE_ADVICE = "so every start compiles them; set NUMBA_CACHE_DIR to a writable directory"

# Names of the modules whose code can be inlined into another module's kernels.
INLINED_MODULES: set[str] = set()


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a cached numba kernel that releases the GIL.

    numba invalidates its cache only when the kernel's source file changes. The cache file's name
    therefore includes a hash of the imported subroutines and of the constants above the kernel.
    """
    INLINED_MODULES.add(function.__module__)
    dependencies = b"".join(_iterate_dependencies(function.__globals__, {function.__module__}))
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(dependencies):08x}"
    try:
        dispatcher = numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:
        warn_once(f"the CPU kernels have no writable cache directory, {_CACHE_ADVICE}")
        return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))
    dispatcher.compile = _add_cache_recovery(dispatcher)
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, which kernels can now inline. It must not allocate arrays."""
    INLINED_MODULES.add(function.__module__)
    return cast(Function, register_jitable(_nrt=False, forceinline=True, **_OPTIONS)(function))


def _iterate_dependencies(namespace: dict[str, Any], visited: set[str]) -> Iterator[bytes]:
    """Yield the numeric constants in `namespace`, and the sources of the modules it inlines."""
    yield Path(__file__).read_bytes()
    for name, value in sorted(namespace.items()):
        module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if _is_numeric(value):
            yield f"{name}={value.tobytes() if isinstance(value, np.ndarray) else value!r}".encode()
        elif module in INLINED_MODULES - visited:
            visited.add(module)
            yield Path(inspect.getfile(sys.modules[module])).read_bytes()
            yield from _iterate_dependencies(vars(sys.modules[module]), visited)


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | np.number | np.ndarray)


def _add_cache_recovery(dispatcher: Any) -> Callable[[Any], Any]:
    """Wrap `dispatcher.compile`, so that a truncated cache file or a full disk is not fatal."""
    compile_signature, directory = dispatcher.compile, Path(dispatcher.stats.cache_path)

    def compile_with_recovery(signature: Any) -> Any:
        try:
            return compile_signature(signature)
        except numba.NumbaError:
            raise
        except OSError as error:
            # numba registers the compiled code before saving it, so the retry returns at once.
            warn_once(f"the CPU kernels cannot be cached ({error.strerror}), {_CACHE_ADVICE}")
        except Exception:  # A corrupt pickle can raise any exception.
            for path in directory.glob(f"*.{dispatcher.py_func.__qualname__}-*"):
                path.unlink(missing_ok=True)
        return compile_signature(signature)

    return compile_with_recovery


class _CompileListener(event.Listener):
    """numba sends the compile event only on a cache miss."""

    def on_start(self, compile_event: Any) -> None:
        if compile_event.data["dispatcher"].py_func.__module__.startswith(f"{__package__}."):
            warn_once("compiling the CPU kernels, which takes some seconds; later runs reuse them")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
