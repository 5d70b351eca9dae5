"""Pushing, setting and scaling channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from babel_lens.bound.codec import BoundCodec, Channels
from babel_lens.errors import BabelError
from babel_lens.hooks import edits
from babel_lens.hooks.positions import Positions
from babel_lens.host import Hooks

Amounts = float | Sequence[float] | Tensor | None


def steer(
    bound: BoundCodec,
    channels: Channels,
    sigmas: Amounts,
    to: Amounts,
    scale: Amounts,
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    given = {k: v for k, v in [("sigmas", sigmas), ("to", to), ("scale", scale)] if v is not None}
    if len(given) != 1:
        raise BabelError("Give exactly one of sigmas=, to= and scale=.")
    entries, ((how, amount),) = bound.entries(channels), given.items()
    amounts = torch.as_tensor(amount, dtype=torch.float32).flatten()
    if len(amounts) not in (1, len(entries)) or not amounts.isfinite().all():
        raise BabelError(f"{how} must be one finite number, or one for each channel.")
    hooks: Hooks = []
    for b in sorted({entry.boundary for entry in entries}):
        here = [number for number, entry in enumerate(entries) if entry.boundary == b]
        hooks += edits.steer(
            bound.host,
            b,
            bound.maps(b),
            [entries[number].index for number in here],
            amounts.expand(len(entries))[here],
            how,
            slice(1, None) if positions is None else positions,
            mask,
        )
    return hooks
