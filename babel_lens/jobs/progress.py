"""Progress bars, on stderr."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def track(items: Collection[T], label: str) -> Iterable[T]:
    """Show a bar once the loop has run for a second. TQDM_DISABLE=1 hides it."""
    return tqdm(items, desc=label, delay=1, mininterval=1)
