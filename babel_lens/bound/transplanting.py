"""Moving the readable part of one text's state into another's."""

from typing import Literal

from torch import Tensor

from babel_lens.bound.codec import BoundCodec, Channels
from babel_lens.errors import BabelError
from babel_lens.hooks import edits
from babel_lens.hooks.positions import Positions
from babel_lens.host import Hooks


def transplant(
    bound: BoundCodec,
    source: str | Tensor,
    boundary: int,
    channels: Channels | None,
    align: Literal["start", "end"],
    token_term: bool,
    positions: Positions,
    mask: Tensor | None,
    source_mask: Tensor | None,
) -> Hooks:
    host, maps = bound.host, bound.maps(boundary)
    entries = [] if channels is None else bound.entries(channels)
    if any(entry.boundary != boundary for entry in entries):
        raise BabelError(f"Only channels of boundary {boundary} can be transplanted there.")
    if align not in ("start", "end"):
        raise BabelError(f"align must be 'start' or 'end', not {align!r}.")
    tokens = host.tokens(source)
    embedding, states = host.observe(tokens, source_mask)
    donor = (
        states[boundary].to(maps.mean),
        embedding.to(maps.mean),
        host.mask(source_mask, tokens),
    )
    chosen = [entry.index for entry in entries] or None
    return edits.transplant(
        host, boundary, maps, donor, chosen, align, token_term and not chosen, positions, mask
    )
