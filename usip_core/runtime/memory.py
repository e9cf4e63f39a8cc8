"""Memory tuning. Only `raise_malloc_thresholds` is applied to a library user's process."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def freeze_allocations() -> Iterator[None]:
    """Permanently exclude the objects created in this context from garbage collection."""
    # torch and numba create a million long-lived objects. Traversing them repeatedly stalls a
    # node, and takes a third of a short command's run time.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def trim_heap() -> None:
    """Release glibc's free memory. Scans of varying sizes fragment the heap over hours."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def raise_malloc_thresholds() -> None:
    """Stop glibc from unmapping each scan's arrays, which costs page faults on the next scan."""
    # Its mmap and trim thresholds grow with the largest block freed so far, up to 32 MB.
    np.empty(30 << 20, np.uint8)
