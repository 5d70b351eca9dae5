"""Reading a text into channels, and writing a reading back."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from babel_lens._jobs.storage import digest
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Boundaries, Hooks, Prompts
from babel_lens.codebook import Codebook
from babel_lens.codec.words import Words
from babel_lens.errors import BabelError
from babel_lens.hooks.core import at_positions, edit, edit_with_tokens, without_padding
from babel_lens.hooks.positions import Place, Positions
from babel_lens.reading.gloss import Annotations, Gloss


def _identities(book: Codebook, boundaries: Iterable[int], full: bool) -> list[str]:
    """What a reading's numbers mean depends on the lexicon, and on any task channels.

    A reading has the last of these. One that was made before more was named has an earlier one.
    """
    named = book.named
    if named and set(boundaries) <= set(named.evidence):
        first = max(map(list(named.evidence).index, boundaries), default=0)
        own = list(named.hashes.values())[first:]
    else:
        own = [digest([book.codec.hash, named and named.hash])]
    return [digest([one, book.tasks and book.tasks.hash]) for one in own] if full else own


@full_precision()
def read(
    book: Codebook,
    tokens: Prompts,
    boundary: Boundaries,
    mask: Tensor | None,
    full: bool = False,
) -> Gloss:
    lm, boundaries = book.lm, book.choose(boundary)
    identity = _identities(book, boundaries, full)[-1]
    tokens, mask = lm.batch(tokens, mask)
    embedding, states = lm.observe(tokens, mask, max(boundaries))
    z, tasks, words, unread, ids = {}, {}, {}, {}, set(tokens.flatten().tolist())
    for b in boundaries:
        maps, rank = book.widened(b) if full else book.maps(b), book.rank(b)
        state = states[b].to(maps.mean)
        values = maps.encode(state).cpu()
        z[b], missed = values[..., :rank], state - maps.reconstruct(state, embedding.to(state))
        if full:
            reader = book.full(b).words
            found = reader.read(missed)
            missed -= reader.write(found)
            tasks[b], words[b] = values[..., rank:], Words(*(x.cpu() for x in vars(found).values()))
            ids.update(found.ids[found.shown].tolist())
        unread[b] = (missed.square().sum(-1) / (state - maps.mean).square().sum(-1)).cpu()
    notes = Annotations(
        dict(zip(ids, lm.spell(list(ids)), strict=True)),
        {b: {entry.index: entry for entry in book.entries_at(b, full)} for b in boundaries},
        unread,
        {b: axes.families for b in tasks if (axes := book.task_axes(b))},
    )
    return Gloss(tokens.cpu(), mask.cpu(), z, identity, notes, tasks=tasks, words=words)


@full_precision()
def write(book: Codebook, reading: Gloss, positions: Positions, mask: Tensor | None) -> Hooks:
    if not isinstance(reading, Gloss):
        raise BabelError("Give a Gloss: from `read`, `Gloss.from_text` or `Gloss.load`.")
    if reading.lexicon_hash not in _identities(book, reading.z, bool(reading.words)):
        raise BabelError("This gloss was read with another lexicon. Load that one, or read again.")
    lm, hooks = book.lm, []
    embedding = lm.embed(lm.tokens(reading.tokens))
    for b in reading.z:
        z, maps = reading.columns(b), book.widened(b) if b in reading.words else book.maps(b)
        if z.shape[-1] != maps.rank:
            raise BabelError(
                f"Boundary {b} has {maps.rank} channels, not the gloss's {z.shape[-1]}."
            )
        states = maps.decode(z.to(lm.device), embedding)
        if b in reading.words:
            reader = book.full(b).words
            if (reading.words[b].ids >= (size := len(reader.directions))).any():
                raise BabelError(f"A word's id must be below {size}, the vocabulary's size.")
            states = states + reader.write(reading.words[b])
        hooks += edit(lm, b, partial(_overwrite, states, reading.mask), positions, mask)
    return hooks


def _overwrite(states: Tensor, real: Tensor, state: Tensor, place: Place) -> Tensor:
    """Tokens past the end of the given states are left alone."""
    new, present = (
        at_positions(place.per_row(without_padding(x, real)), place.index)
        for x in (states, real[..., None])
    )
    return (new.to(state) - state) * present.to(state)


def substitute_full(
    book: Codebook,
    boundary: int,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    full = book.full(boundary)

    def change(state: Tensor, embedding: Tensor, place: Place) -> Tensor:
        return full.reconstruct(state.to(full.mean), embedding.to(full.mean)).to(state) - state

    return edit_with_tokens(book.lm, boundary, change, positions, mask)
