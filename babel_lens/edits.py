"""Interventions that go through a codec."""

from collections.abc import Callable
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens.boundary import BoundaryCodec
from babel_lens.construction import GRAINS, Construction
from babel_lens.errors import BabelError
from babel_lens.hooks import at_positions, edit
from babel_lens.host import Hooks, Host, Tap
from babel_lens.host.model import EMBED_SITE
from babel_lens.positions import Place, Positions


def tapped(sites: list[str]) -> tuple[Hooks, Callable[[Tensor], list[Tensor]]]:
    """Hooks that look at `sites`, and a way for a later hook to get what they saw."""
    taps = [Tap() for _ in sites]

    def take(activation: Tensor) -> list[Tensor]:
        seen = [x for tap in taps if (x := tap.take()) is not None and x.shape == activation.shape]
        if len(seen) < len(taps):
            raise BabelError(
                "This edit needs the tokens, but hook_embed did not fire in this pass. It does not "
                "under start_at_layer, or in HookedTransformer.generate: use babel_lens.generate."
            )
        return seen

    return list(zip(sites, taps, strict=True)), take


def edit_with_tokens(
    host: Host,
    boundary: int,
    change: Callable[[Tensor, Tensor, Place], Tensor],
    positions: Positions,
    mask: Tensor | None,
    earlier: int | None = None,
) -> Hooks:
    """An edit that also needs each token's embedding, which a first hook picks up on the way.

    With `earlier`, that boundary's state in the same pass is put beside the embedding.
    """
    taps, take = tapped([EMBED_SITE] if earlier is None else [EMBED_SITE, host.site(earlier)])

    def with_embedding(state: Tensor, place: Place) -> Tensor:
        return change(state, torch.cat([host.centre(x).to(state) for x in take(state)], -1), place)

    return taps + edit(host, boundary, with_embedding, positions, mask)


def substitute(
    host: Host,
    boundary: int,
    codec: BoundaryCodec,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    def change(state: Tensor, embedding: Tensor, place: Place) -> Tensor:
        here = codec.mean.device
        return codec.reconstruct(state.to(here), embedding.to(here)).to(state) - state

    return edit_with_tokens(host, boundary, change, positions, mask)


def run_rung(
    host: Host,
    boundary: int,
    codec: BoundaryCodec,
    source: int,
    student: Callable[[Tensor], Tensor],
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Substitute, with a student's guess at the dark part in place of the token term's."""

    def change(state: Tensor, inputs: Tensor, place: Place) -> Tensor:
        here = codec.mean.device
        guess = student(inputs.to(here))
        return codec.complete(codec.encode(state.to(here)), guess).to(state) - state

    return edit_with_tokens(host, boundary, change, positions, mask, earlier=source)


def substitute_grain(
    host: Host,
    boundary: int,
    construction: Construction,
    grain: str,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    codec = construction.codec(boundary, grain).to(host.device)
    if GRAINS[grain].guess != "rung":
        return substitute(host, boundary, codec, positions, mask)
    rung, source = construction.rung(boundary, host.device), construction.layout.rung_source
    return run_rung(host, boundary, codec, source, rung, positions, mask)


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
    codec: BoundaryCodec,
    channels: list[int],
    amounts: Float[Tensor, "channel"],
    how: str,  # "sigmas", "to" or "scale"
    positions: Positions,
    mask: Tensor | None,
) -> Hooks:
    read, write, amounts = codec.read[channels], codec.write[:, channels], amounts.to(codec.read)

    def change(state: Tensor, place: Place) -> Tensor:
        if how == "sigmas":
            return write @ amounts
        z = (state.to(read) - codec.mean) @ read.T
        return (amounts - z if how == "to" else (amounts - 1) * z) @ write.T

    return edit(host, boundary, change, positions, mask)


def transplant(
    host: Host,
    boundary: int,
    codec: BoundaryCodec,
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
        index, state = partners(place), state.to(codec.mean)
        theirs = at_positions(states, index)
        if embedding is None:
            moved = (theirs - state) @ codec.read[chosen].T @ codec.write[:, chosen].T
        else:
            moved = codec.reconstruct(theirs, at_positions(embeddings, index))
            moved = moved - codec.reconstruct(state, embedding.to(state))
        return moved * at_positions(present[..., None], index)

    if token_term:
        return edit_with_tokens(host, boundary, change, positions, mask)
    return edit(host, boundary, lambda state, place: change(state, None, place), positions, mask)
