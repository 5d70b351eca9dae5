"""Interventions that go through a codec."""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens
from babel_lens.hooks.positions import Place, Positions
from babel_lens.host import Hooks, Host


def reconstruct(
    host: Host,
    boundary: int,
    how: Reconstruction,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    maps, rung = how.maps.to(host.device), how.rung

    def change(state: Tensor, known: Tensor, place: Place) -> Tensor:
        read, known = maps.encode(state.to(maps.mean)), known.to(maps.mean)
        new = maps.complete(read, rung.guess(known)) if rung else maps.decode(read, known)
        return new.to(state) - state

    return edit_with_tokens(host, boundary, change, positions, mask, rung.source if rung else None)


def substitute(host: Host, boundary: int, maps: BoundaryCodec) -> Hooks:
    """The usual reconstruction, by the token term, at every position."""
    return reconstruct(host, boundary, Reconstruction(maps))


def without_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Each row's real positions, moved to its start."""
    return pad_sequence(
        [row[real] for row, real in zip(values, mask, strict=True)], batch_first=True
    )


def write(
    host: Host,
    boundary: int,
    states: Float[Tensor, "#batch pos d_model"],
    present: Tensor,
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    """Put given states in place of the model's own. Tokens past their end are left alone."""
    states, present = without_padding(states, present), without_padding(present, present)[..., None]

    def change(state: Tensor, place: Place) -> Tensor:
        new = at_positions(states, place.index).to(state)
        return (new - state) * at_positions(present, place.index).to(state)

    return edit(host, boundary, change, positions, mask)


def steer(
    host: Host,
    boundary: int,
    maps: BoundaryCodec,
    channels: list[int],
    amounts: Float[Tensor, "channel"],
    how: str,  # "sigmas", "to" or "scale"
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    read, write, amounts = maps.read[channels], maps.write[:, channels], amounts.to(maps.read)

    def change(state: Tensor, place: Place) -> Tensor:
        if how == "sigmas":
            return write @ amounts
        z = (state.to(read) - maps.mean) @ read.T
        return (amounts - z if how == "to" else (amounts - 1) * z) @ write.T

    return edit(host, boundary, change, positions, mask)


def transplant(
    host: Host,
    boundary: int,
    maps: BoundaryCodec,
    source: tuple[Tensor, Tensor, Tensor],  # its states, embeddings and mask
    channels: list[int] | None,
    align: Literal["start", "end"],
    token_term: bool,
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    states, embeddings, present = (without_padding(part, source[2]) for part in source)
    length = present.sum(1, keepdim=True).cpu()
    chosen = slice(None) if channels is None else channels

    def partners(place: Place) -> Tensor:
        """The source position for each token, or one past the source's end if it has none."""
        if align == "start":
            return place.index
        at_positions(present[..., None], place.index)  # refuses another number of rows
        shifted = place.index + length - place.prompt_length
        # Position 0 holds a state unlike any other, so it is only ever paired with its like.
        return torch.where((shifted >= 0) & ((shifted == 0) == (place.index == 0)), shifted, length)

    def change(state: Tensor, embedding: Tensor | None, place: Place) -> Tensor:
        index, state = partners(place), state.to(maps.mean)
        theirs = at_positions(states, index)
        if embedding is None:
            moved = (theirs - state) @ maps.read[chosen].T @ maps.write[:, chosen].T
        else:
            moved = maps.reconstruct(theirs, at_positions(embeddings, index))
            moved = moved - maps.reconstruct(state, embedding.to(state))
        return moved * at_positions(present[..., None], index)

    if token_term:
        return edit_with_tokens(host, boundary, change, positions, mask)
    return edit(host, boundary, lambda state, place: change(state, None, place), positions, mask)
