"""What a hook needs to know about the pass that it is in, and that a host does not tell it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    mask: Bool[Tensor, "batch pos"]
    grows: bool  # whether generated tokens will follow


CURRENT_BATCH: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextmanager
def announce(mask: Tensor, *, grows: bool) -> Iterator[None]:
    """The meter and `generate` know their batch, and share it."""
    token = CURRENT_BATCH.set(Batch(mask.bool().cpu(), grows))
    try:
        yield
    finally:
        CURRENT_BATCH.reset(token)


def attachments(point: Any, function: object) -> list[int]:
    """An id for each time that `function` is attached to a hook point. Ids are never reused."""

    def calls(attached: object) -> bool:
        # The bridge wraps a hook in a function that holds it as a default argument.
        wrapped = getattr(attached, "__defaults__", None) or ()
        return attached is function or any(value is function for value in wrapped)

    return [h.hook.id for h in getattr(point, "fwd_hooks", []) if calls(h.user_hook)]
