"""The progress bar of commands, training and evaluation. Library calls show none."""

from collections.abc import Iterable
from typing import Any


def show_progress(
    items: Iterable[Any] | None = None, title: str = "", total: int | None = None
) -> Any:
    """Return a tqdm bar over `items` that appears after 0.5 s, and only on a terminal."""
    from tqdm import tqdm

    return tqdm(items, title, total, leave=False, disable=None, delay=0.5)
