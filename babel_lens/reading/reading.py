"""Reading a text into channels, and writing a reading back."""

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
from babel_lens.reading.gloss import Gloss


def _hash(book: Codebook, lexicon: str | None, full: bool) -> str:
    """What a reading's numbers mean depends on the codec's lexicon, and on any task channels."""
    own = lexicon or digest([book.codec.hash, None])
    return digest([own, book.tasks and book.tasks.hash]) if full else own


def _is_own(book: Codebook, reading: Gloss) -> bool:
    """A reading stays good while other boundaries are named."""
    hashes = book.named.hashes if book.named else {}
    since = max((n for n, b in enumerate(hashes, 1) if b in reading.z), default=0)
    lexicons = [None, *hashes.values()][since:]
    # In version 0.1, a reading with an unnamed boundary wrapped the lexicon's hash.
    lexicons += [digest([book.codec.hash, lexicon]) for lexicon in lexicons]
    return reading.lexicon_hash in [_hash(book, one, bool(reading.words)) for one in lexicons]


@full_precision()
def read(
    book: Codebook, tokens: Prompts, boundary: Boundaries, mask: Tensor | None, full: bool = False
) -> Gloss:
    lm, boundaries = book.lm, book.choose(boundary)
    identity = _hash(book, book.named.hash if book.named else None, full)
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
    spelling = dict(zip(ids, lm.spell(ids), strict=True))
    channels = {b: book.channels(b, full) for b in boundaries}
    return Gloss(tokens.cpu(), mask.cpu(), z, identity, channels, tasks, words, unread, spelling)


@full_precision()
def write(book: Codebook, reading: Gloss, positions: Positions, mask: Tensor | None) -> Hooks:
    if not isinstance(reading, Gloss):
        raise BabelError("Give a Gloss: from `read`, `Gloss.from_text` or `Gloss.load`.")
    if not _is_own(book, reading):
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
    book: Codebook, boundary: int, positions: Positions = None, mask: Tensor | None = None
) -> Hooks:
    full = book.full(boundary)

    def change(state: Tensor, embedding: Tensor, place: Place) -> Tensor:
        return full.reconstruct(state.to(full.mean), embedding.to(full.mean)).to(state) - state

    return edit_with_tokens(book.lm, boundary, change, positions, mask)
