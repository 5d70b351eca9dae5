"""Pushing, setting and scaling channels, and moving them from one text into another."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from babel_lens._model import Hooks, Prompts, Runner
from babel_lens.codebook import Channels, Codebook
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens, without_padding
from babel_lens.hooks.positions import AFTER_FIRST, Place, Positions
from babel_lens.steer.dose import TEMPERATURE, Pushes, find_size, pushing

Amounts = float | Sequence[float] | Tensor | None


def steer(
    book: Codebook,
    channels: Channels,
    sigmas: Amounts,
    to: Amounts,
    scale: Amounts,
    positions: Positions,
    mask: Tensor | None,
    nats: float | None = None,
    text: Prompts | None = None,
    prompt: Prompts | None = None,
    temperature: float = TEMPERATURE,
) -> Hooks:
    if nats is not None and sigmas is None and to is None and scale is None:
        pushes = one_sigma(book, channels)
        size = find_size(Runner(book.model), pushes, nats, text, prompt, temperature)
        return pushing(book.lm, pushes, size, positions, mask)
    if nats is not None or text is not None or prompt is not None:
        raise BabelError(
            "Give nats= in place of sigmas=, to= or scale=, and text= or prompt= only with nats=."
        )
    given = {k: v for k, v in [("sigmas", sigmas), ("to", to), ("scale", scale)] if v is not None}
    if len(given) != 1:
        raise BabelError("Give exactly one of sigmas=, to= and scale=, or else nats=.")
    entries, ((how, amount),) = book.entries(channels), given.items()
    amounts = _as_tensor(amount)
    if len(amounts) not in (1, len(entries)) or not amounts.isfinite().all():
        raise BabelError(f"{how} must be one finite number, or one for each channel.")

    def move(boundary: int) -> Hooks:
        channels = [entry.index for entry in entries if entry.boundary == boundary]
        maps, here = book.maps_with(boundary, channels), [e.boundary == boundary for e in entries]
        read, write = maps.read[channels], maps.write[:, channels]

        def change(state: Tensor, place: Place) -> Tensor:
            # Taken anew in each pass, since the amounts may be under training.
            own = _as_tensor(amount).to(read).expand(len(entries))[here]
            if how == "sigmas":
                return write @ own
            z = (state.to(read) - maps.mean) @ read.T
            return (own - z if how == "to" else (own - 1) * z) @ write.T

        return edit(
            book.lm, boundary, change, AFTER_FIRST if positions is None else positions, mask
        )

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


def transplant(
    book: Codebook,
    source: Prompts,
    boundary: int,
    channels: Channels | None,
    align: Literal["start", "end"],
    token_term: bool,
    positions: Positions,
    mask: Tensor | None,
    source_mask: Tensor | None,
    full: bool,
) -> Hooks:
    lm, entries = book.lm, [] if channels is None else book.entries(channels)
    indices = [entry.index for entry in entries]
    maps = book.full(boundary) if full else book.maps_with(boundary, indices)
    if any(entry.boundary != boundary for entry in entries):
        raise BabelError(f"Only channels of boundary {boundary} can be transplanted there.")
    if align not in ("start", "end"):
        raise BabelError(f"align must be 'start' or 'end', not {align!r}.")
    tokens, real = lm.batch(source, source_mask)
    embedding, seen = lm.observe(tokens, real, int(boundary))
    states, embeddings, present = (
        without_padding(part.to(maps.mean), real)
        for part in (seen[boundary], embedding, real[..., None])
    )
    length, chosen = real.sum(1, keepdim=True).cpu(), indices or slice(None)

    def partners(place: Place) -> Tensor:
        """The source position for each token, or one past the source's end if it has none."""
        if align == "start":
            return place.index
        at_positions(place.per_row(present), place.index)  # refuses another number of rows
        own = place.per_row(length)
        shifted = place.index + own - place.prompt_length()
        # Position 0 holds a state unlike any other, so it is only ever paired with its like.
        return torch.where((shifted >= 0) & ((shifted == 0) == (place.index == 0)), shifted, own)

    def change(state: Tensor, embedding: Tensor | None, place: Place) -> Tensor:
        index, state = partners(place), state.to(maps.mean)
        theirs = at_positions(place.per_row(states), index)
        if embedding is None:
            moved = (theirs - state) @ maps.read[chosen].T @ maps.write[:, chosen].T
        else:
            moved = maps.reconstruct(theirs, at_positions(place.per_row(embeddings), index))
            moved = moved - maps.reconstruct(state, embedding.to(state))
        return moved * at_positions(place.per_row(present), index)

    if token_term and not entries:
        return edit_with_tokens(lm, boundary, change, positions, mask)
    return edit(lm, boundary, lambda state, place: change(state, None, place), positions, mask)
