"""Moving the readable part of one text's state into another's."""

from typing import Literal

import torch
from torch import Tensor

from babel_lens.bound.codec import BoundCodec, Channels
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens, without_padding
from babel_lens.hooks.positions import Place, Positions
from babel_lens.host import Hooks, Prompts


def transplant(
    bound: BoundCodec,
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
    host, entries = bound.host, [] if channels is None else bound.entries(channels)
    indices = [entry.index for entry in entries]
    maps = bound.full(boundary) if full else bound.maps_with(boundary, indices)
    if any(entry.boundary != boundary for entry in entries):
        raise BabelError(f"Only channels of boundary {boundary} can be transplanted there.")
    if align not in ("start", "end"):
        raise BabelError(f"align must be 'start' or 'end', not {align!r}.")
    tokens, real = host.batch(source, source_mask)
    embedding, seen = host.observe(tokens, real, int(boundary))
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
        return edit_with_tokens(host, boundary, change, positions, mask)
    return edit(host, boundary, lambda state, place: change(state, None, place), positions, mask)
