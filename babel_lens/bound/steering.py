"""Pushing, setting and scaling channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from babel_lens.bound.codec import BoundCodec, Channels
from babel_lens.errors import BabelError
from babel_lens.hooks.core import edit
from babel_lens.hooks.positions import AFTER_FIRST, Place, Positions
from babel_lens.host import Hooks, Prompts
from babel_lens.measure.dose import Dose, Pushes, checked_nats, find_dose

Amounts = float | Sequence[float] | Tensor | None

SIGMAS_AT_ONE_NAT = 20  # roughly; only where the search starts


def steer(
    bound: BoundCodec,
    channels: Channels,
    sigmas: Amounts,
    to: Amounts,
    scale: Amounts,
    positions: Positions,
    mask: Tensor | None,
    nats: float | None = None,
    text: Prompts | None = None,
) -> Hooks:
    if nats is not None and sigmas is None and to is None and scale is None:
        pushes, dose = dosed(bound, channels, nats, text)
        return dose.hooks(bound.host, pushes, positions, mask)
    if nats is not None or text is not None:
        raise BabelError(
            "Give nats= in place of sigmas=, to= or scale=, and text= only with nats=."
        )
    given = {k: v for k, v in [("sigmas", sigmas), ("to", to), ("scale", scale)] if v is not None}
    if len(given) != 1:
        raise BabelError("Give exactly one of sigmas=, to= and scale=, or else nats=.")
    entries, ((how, amount),) = bound.entries(channels), given.items()
    amounts = _as_tensor(amount)
    if len(amounts) not in (1, len(entries)) or not amounts.isfinite().all():
        raise BabelError(f"{how} must be one finite number, or one for each channel.")

    def move(boundary: int) -> Hooks:
        channels = [entry.index for entry in entries if entry.boundary == boundary]
        maps, here = bound.maps_with(boundary, channels), [e.boundary == boundary for e in entries]
        read, write = maps.read[channels], maps.write[:, channels]

        def change(state: Tensor, place: Place) -> Tensor:
            # Taken anew in each pass, since the amounts may be under training.
            own = _as_tensor(amount).to(read).expand(len(entries))[here]
            if how == "sigmas":
                return write @ own
            z = (state.to(read) - maps.mean) @ read.T
            return (own - z if how == "to" else (own - 1) * z) @ write.T

        return edit(
            bound.host, boundary, change, AFTER_FIRST if positions is None else positions, mask
        )

    return [hook for b in sorted({entry.boundary for entry in entries}) for hook in move(b)]


def _as_tensor(amounts: Any) -> Tensor:
    if isinstance(amounts, list | tuple) and amounts:  # each may be a tensor with a gradient
        return torch.cat(list(map(_as_tensor, amounts)))
    return torch.as_tensor(amounts, dtype=torch.float32).flatten()


def dosed(
    bound: BoundCodec, channels: Channels, nats: float, text: Prompts | None = None
) -> tuple[Pushes, Dose]:
    """One sigma on each channel, and the multiple of that which costs `nats`."""
    entries, nats, pushes = bound.entries(channels), checked_nats(nats), dict[int, Tensor]()
    for entry in entries:
        write = bound.maps_with(entry.boundary, [entry.index]).write[:, entry.index]
        pushes[entry.boundary] = pushes.get(entry.boundary, 0) + write
    guess = SIGMAS_AT_ONE_NAT * (nats / len(entries)) ** 0.5
    return pushes, find_dose(bound.host, pushes, nats, text, guess)
