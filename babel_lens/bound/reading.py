"""Reading a text into channels, and writing a reading back."""

from functools import partial

from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.codec.words import Words
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens, without_padding
from babel_lens.hooks.positions import Place, Positions
from babel_lens.host import Hooks, Prompts
from babel_lens.jobs.storage import digest
from babel_lens.lexicon.reading import Annotations, Gloss
from babel_lens.maths.kernels import full_precision

Boundaries = int | list[int] | tuple[int, ...] | range | None


def chosen(bound: BoundCodec, boundary: Boundaries) -> list[int]:
    """Checked boundaries, each once."""
    wanted = bound.host.boundaries if boundary is None else boundary
    wanted = wanted if isinstance(wanted, list | tuple | range) else [wanted]
    if not list(map(bound.maps, wanted)):
        raise BabelError("The list of boundaries is empty. Give at least one, or None for all.")
    return list(dict.fromkeys(map(int, wanted)))


def _identity(bound: BoundCodec, full: bool) -> str:
    """What a reading's numbers mean depends on the lexicon, and on any task channels."""
    own = bound.require_named().hash
    return digest([own, bound.tasks and bound.tasks.hash]) if full else own


@full_precision()
def read(
    bound: BoundCodec,
    tokens: Prompts,
    boundary: Boundaries,
    mask: Tensor | None,
    full: bool = False,
) -> Gloss:
    host, identity, boundaries = bound.host, _identity(bound, full), chosen(bound, boundary)
    tokens, mask = host.batch(tokens, mask)
    embedding, states = host.observe(tokens, mask)
    z, tasks, words, unread, ids = {}, {}, {}, {}, set(tokens.flatten().tolist())
    for b in boundaries:
        maps, rank = bound.widened(b) if full else bound.maps(b), bound.rank(b)
        state = states[b].to(maps.mean)
        values = maps.encode(state).cpu()
        z[b], missed = values[..., :rank], state - maps.reconstruct(state, embedding.to(state))
        if full:
            reader = bound.full(b).words
            found = reader.read(missed)
            missed -= reader.write(found)
            tasks[b], words[b] = values[..., rank:], Words(*(x.cpu() for x in vars(found).values()))
            ids.update(found.ids[found.shown].tolist())
        unread[b] = (missed.square().sum(-1) / (state - maps.mean).square().sum(-1)).cpu()
    notes = Annotations(
        dict(zip(ids, host.spell(list(ids)), strict=True)),
        {b: bound.entries_at(b, full) for b in boundaries},
        unread,
        {b: bound.tasks.axes[b].families for b in tasks if bound.tasks},
    )
    return Gloss(tokens.cpu(), mask.cpu(), z, identity, notes, tasks=tasks, words=words)


@full_precision()
def write(bound: BoundCodec, reading: Gloss, positions: Positions, mask: Tensor | None) -> Hooks:
    if not isinstance(reading, Gloss):
        raise BabelError("Give a Gloss: from `read`, `Gloss.from_text` or `Gloss.load`.")
    if reading.lexicon_hash != _identity(bound, bool(reading.words)):
        raise BabelError("This gloss was read with another lexicon. Load that one, or read again.")
    host, hooks = bound.host, []
    embedding = host.embed(host.tokens(reading.tokens))
    for b in reading.z:
        z, maps = reading.columns(b), bound.widened(b) if b in reading.words else bound.maps(b)
        if z.shape[-1] != maps.rank:
            raise BabelError(
                f"Boundary {b} has {maps.rank} channels, not the gloss's {z.shape[-1]}."
            )
        states = maps.decode(z.to(host.device), embedding)
        if b in reading.words:
            reader = bound.full(b).words
            if (reading.words[b].ids >= (size := len(reader.directions))).any():
                raise BabelError(f"A word's id must be below {size}, the vocabulary's size.")
            states = states + reader.write(reading.words[b])
        hooks += edit(host, b, partial(_overwrite, states, reading.mask), positions, mask)
    return hooks


def _overwrite(states: Tensor, real: Tensor, state: Tensor, place: Place) -> Tensor:
    """Tokens past the end of the given states are left alone."""
    new, present = (
        at_positions(place.per_row(without_padding(x, real)), place.index)
        for x in (states, real[..., None])
    )
    return (new.to(state) - state) * present.to(state)


def substitute_full(
    bound: BoundCodec,
    boundary: int,
    positions: Positions = None,
    mask: Tensor | None = None,
    grain: str | None = None,
) -> Hooks:
    if grain is not None:
        raise BabelError("A full reading has no grains. Give full=True or grain=, not both.")
    full = bound.full(boundary)

    def change(state: Tensor, embedding: Tensor, place: Place) -> Tensor:
        return full.reconstruct(state.to(full.mean), embedding.to(full.mean)).to(state) - state

    return edit_with_tokens(bound.host, boundary, change, positions, mask)
