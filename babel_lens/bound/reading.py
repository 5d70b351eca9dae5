"""Reading a text into channels, and writing a reading back."""

from functools import partial

from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, without_padding
from babel_lens.hooks.positions import Place, Positions
from babel_lens.host import Hooks, Prompts
from babel_lens.lexicon.reading import Annotations, Gloss
from babel_lens.maths.kernels import full_precision

Boundaries = int | list[int] | tuple[int, ...] | range | None


@full_precision()
def read(bound: BoundCodec, tokens: Prompts, boundary: Boundaries, mask: Tensor | None) -> Gloss:
    host, lexicon = bound.host, bound.lexicon
    wanted = host.boundaries if boundary is None else boundary
    wanted = wanted if isinstance(wanted, list | tuple | range) else [wanted]
    checked = list(map(bound.maps, wanted))
    chosen = dict(zip(map(int, wanted), checked, strict=True))
    tokens, mask = host.batch(tokens, mask)
    embedding, states = host.observe(tokens, mask)
    z, unread = {}, {}
    for b, maps in chosen.items():
        state = states[b].to(maps.mean)
        z[b] = maps.encode(state).cpu()
        missed = state - maps.reconstruct(state, embedding.to(state))
        unread[b] = (missed.square().sum(-1) / (state - maps.mean).square().sum(-1)).cpu()
    ids = tokens.unique().tolist()
    entries = {b: list(lexicon.filter(boundary=b)) for b in chosen}
    notes = Annotations(dict(zip(ids, host.spell(ids), strict=True)), entries, unread)
    return Gloss(tokens.cpu(), mask.cpu(), z, bound.require_named().hash, notes)


@full_precision()
def write(bound: BoundCodec, reading: Gloss, positions: Positions, mask: Tensor | None) -> Hooks:
    if not isinstance(reading, Gloss):
        raise BabelError("Give a Gloss: from `read`, `Gloss.from_text` or `Gloss.load`.")
    if reading.lexicon_hash != bound.require_named().hash:
        raise BabelError("This gloss was read with another lexicon. Load that one, or read again.")
    host, hooks = bound.host, []
    embedding = host.embed(host.tokens(reading.tokens))
    for b, z in reading.z.items():
        if z.shape[-1] != bound.rank(b):
            raise BabelError(
                f"Boundary {b} has {bound.rank(b)} channels, not the gloss's {z.shape[-1]}."
            )
        states = bound.maps(b).decode(z.to(host.device), embedding)
        hooks += edit(host, b, partial(_overwrite, states, reading.mask), positions, mask)
    return hooks


def _overwrite(states: Tensor, real: Tensor, state: Tensor, place: Place) -> Tensor:
    """Tokens past the end of the given states are left alone."""
    new, present = (
        at_positions(place.per_row(without_padding(x, real)), place.index)
        for x in (states, real[..., None])
    )
    return (new.to(state) - state) * present.to(state)
