"""Runs two tasks on two CPU threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def run_concurrently[Result](
    first: Callable[[], Result], second: Callable[[], Result]
) -> tuple[Result, Result]:
    """Return both results. Worthwhile for tasks of milliseconds, not for single layers."""
    if torch.get_num_threads() < 2:  # as in a node or a forked process
        return first(), second()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(second)
        return first(), future.result()
