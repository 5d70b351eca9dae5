"""Pushing, setting and scaling channels, and moving them from one text into another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from babel_lens._model import Hooks, Prompts
from babel_lens.codebook import Channels, Codebook
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens, without_padding
from babel_lens.hooks.positions import AFTER_FIRST, Place, Positions
from babel_lens.steer.dose import Pushes

Amounts = float | Sequence[float] | Tensor | None


def steer(
    book: Codebook,
    channels: Channels,
    sigmas: Amounts,
    to: Amounts,
    scale: Amounts,
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    given = {k: v for k, v in [("sigmas", sigmas), ("to", to), ("scale", scale)] if v is not None}
    if len(given) != 1:
        raise BabelError("Give exactly one of sigmas=, to= and scale=, or else nats=.")
    entries, ((how, amount),) = book.entries(channels), given.items()
    amounts = _as_tensor(amount)
    if len(amounts) not in (1, len(entries)) or not amounts.isfinite().all():
        raise BabelError(f"{how} must be one finite number, or one for each channel.")
    where = AFTER_FIRST if positions is None else positions

    def move(boundary: int) -> Hooks:
        is_here = [entry.boundary == boundary for entry in entries]
        indices = [entry.index for entry in entries if entry.boundary == boundary]
        maps = book.maps_with(boundary, indices)
        read, write = maps.read[indices], maps.write[:, indices]

        def change(state: Tensor, place: Place) -> Tensor:
            # Taken anew in each pass, since the amounts may be under training.
            own = _as_tensor(amount).to(read).expand(len(entries))[is_here]
            if how == "sigmas":
                return write @ own
            z = (state.to(read) - maps.mean) @ read.T
            return (own - z if how == "to" else (own - 1) * z) @ write.T

        return edit(book.lm, boundary, change, where, mask)

    return [hook for b in sorted({entry.boundary for entry in entries}) for hook in move(b)]


def _as_tensor(amounts: Any) -> Tensor:
    if isinstance(amounts, list | tuple) and amounts:  # each may be a tensor with a gradient
        return torch.cat(list(map(_as_tensor, amounts)))
    return torch.as_tensor(amounts, dtype=torch.float32).flatten()


def one_sigma(book: Codebook, channels: Channels) -> Pushes:
    pushes: dict[int, Tensor] = {}
    for entry in book.entries(channels):
        write = book.maps_with(entry.boundary, [entry.index]).write[:, entry.index]
        pushes[entry.boundary] = pushes.get(entry.boundary, 0) + write
    return pushes


class Donor:
    """A text's states at a boundary. Its tokens are paired with a run's, from the `align` end."""

    def __init__(
        self, book: Codebook, text: Prompts, mask: Tensor | None, boundary: int, align: str
    ) -> None:
        self.book, self.boundary, self.align = book, book.boundary(boundary), align
        if align not in ("start", "end"):
            raise BabelError(f"align must be 'start' or 'end', not {align!r}.")
        tokens, real = book.lm.batch(text, mask)
        embedding, seen = book.lm.observe(tokens, real, self.boundary)
        self.states, self.embeddings, self.present = (
            without_padding(part.to(book.maps(boundary).mean), real)
            for part in (seen[self.boundary], embedding, real[..., None])
        )
        self.length = real.sum(1, keepdim=True).cpu()

    def partners(self, place: Place) -> Tensor:
        """The text's position for each token, or one past the text's end if it has none."""
        if self.align == "start":
            return place.index
        at_positions(place.per_row(self.present), place.index)  # refuses another number of rows
        own = place.per_row(self.length)
        shifted = place.index + own - place.prompt_length()
        # Position 0 holds a state unlike any other, so it is only ever paired with its like.
        return torch.where((shifted >= 0) & ((shifted == 0) == (place.index == 0)), shifted, own)

    def transplant(
        self,
        channels: Channels | None,
        token_term: bool,
        full: bool,
        positions: Positions,
        mask: Tensor | None,
    ) -> Hooks:
        book, b = self.book, self.boundary
        entries = [] if channels is None else book.entries(channels)
        if any(entry.boundary != b for entry in entries):
            raise BabelError(f"Only channels of boundary {b} can be transplanted there.")
        indices = [entry.index for entry in entries]
        maps = book.full(b) if full else book.maps_with(b, indices)
        chosen = indices or slice(None)

        def change(state: Tensor, embedding: Tensor | None, place: Place) -> Tensor:
            index, state = self.partners(place), state.to(maps.mean)
            theirs = at_positions(place.per_row(self.states), index)
            if embedding is None:
                moved = (theirs - state) @ maps.read[chosen].T @ maps.write[:, chosen].T
            else:
                their_embedding = at_positions(place.per_row(self.embeddings), index)
                ours = maps.reconstruct(state, embedding.to(state))
                moved = maps.reconstruct(theirs, their_embedding) - ours
            return moved * at_positions(place.per_row(self.present), index)

        if token_term and not entries:
            return edit_with_tokens(book.lm, b, change, positions, mask)
        return edit(book.lm, b, lambda state, place: change(state, None, place), positions, mask)
