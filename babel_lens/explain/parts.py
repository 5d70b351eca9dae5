"""The change between two states, split into directions that have names."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.codec.words import WordReader
from babel_lens.explain.paths import Path
from babel_lens.hooks.sae import PER_TOKEN_NORMS, Splice
from babel_lens.host import Host
from babel_lens.lexicon.tasks import task_id, task_label
from babel_lens.maths.kernels import linear

Kind = Literal["channel", "task", "word", "dark"]
TOKEN_TERM = "token"  # the id of the word that is the token's own identity
WORDY_TOKENS = 10  # words are dear to find, so only the tokens that can matter most get any


class Name(NamedTuple):
    kind: Kind
    label: str
    id: str | None = None  # of a channel or a latent
    doubtful: bool = False  # whether the label failed its test, or had none


@dataclass(frozen=True)
class Parts:
    """The change at a position is the sum of its amounts times their directions."""

    names: list[Name]
    amounts: Float[Tensor, "pos part"]
    directions: Float[Tensor, "part d_model"]

    def __add__(self, more: "Parts") -> "Parts":
        amounts = torch.cat([self.amounts, more.amounts], 1)
        return Parts(
            self.names + more.names, amounts, torch.cat([self.directions, more.directions])
        )

    @property
    def change(self) -> Float[Tensor, "pos d_model"]:
        return linear(self.amounts, self.directions.T)


def _channel_names(bound: BoundCodec, b: int, full: bool) -> list[Name]:
    rank, axes = bound.rank(b), bound.task_axes(b) if full else None
    entries = {entry.index: entry for entry in bound.entries_at(b, full)}
    named = {index for index, entry in entries.items() if entry.named}
    channels = [
        Name(
            "channel",
            entries[n].label if entries.get(n) else "unnamed",
            f"b{b}.{n}",
            n not in named,
        )
        for n in range(rank)
    ]
    return channels + [
        Name("task", task_label(family, entries.get(n)), task_id(b, n - rank), n not in named)
        for n, family in enumerate(axes.families if axes else [], rank)
    ]


def codec_parts(
    bound: BoundCodec,
    boundary: int,
    path: Path,
    tokens: Int[Tensor, "pos"],
    embedding_change: Float[Tensor, "pos d_model"],
    full: bool,
) -> Parts:
    """Channels alone or, if `full`, words, then channels and task channels, then the token term.

    Words come first because one word would otherwise be spread thinly over hundreds of channels.
    They are sought in the dark part, where they stand out most, and then in the whole change.
    """
    maps, change = bound.widened(boundary) if full else bound.maps(boundary), path.change

    def channels(change: Tensor) -> Parts:
        return Parts(_channel_names(bound, boundary, full), linear(change, maps.read), maps.write.T)

    if not full:
        return channels(change)
    codec = bound.full(boundary)
    words = _word_parts([codec.words, codec.whole_words], path, bound.host)
    rest = change - words.change
    # The words may have taken some of the token term already, so its amount is fitted to the rest.
    guess = linear(linear(embedding_change, maps.token_weight), codec.words.dark)
    ours, wanted = linear(guess, codec.words.into), linear(rest, codec.words.into)
    amounts = (ours * wanted).sum(1) / ours.square().sum(1).clamp(min=1e-12)
    texts = bound.host.spell(tokens.tolist())
    names = [Name("word", f"the token {text!r} itself", TOKEN_TERM) for text in texts]
    return channels(rest) + words + Parts(names, amounts.diag(), guess)


def _word_parts(readers: list[WordReader], path: Path, host: Host) -> Parts:
    """The words that each reader shows in what the ones before it leave, with whole directions."""
    directions, change = readers[0].directions, path.change
    stakes = change.norm(dim=1) * path.slope.norm(dim=1)
    moved = stakes.argsort(descending=True)[: min(WORDY_TOKENS, int(stakes.count_nonzero()))]
    left, found = change[moved], []
    for reader in readers:
        words = reader.read(left, strict=True)
        left = left - (words.weights[:, None] @ directions[words.ids])[:, 0]
        rows = moved[words.shown.nonzero()[:, 0]]
        found.append((rows, words.ids[words.shown], words.weights[words.shown]))
    rows, ids, weights = map(torch.cat, zip(*found, strict=True))
    ids, columns = ids.unique(return_inverse=True)
    amounts = change.new_zeros(len(change), len(ids))
    amounts.index_put_((rows, columns), weights, accumulate=True)
    return Parts(
        [Name("word", text) for text in host.spell(ids.tolist())], amounts, directions[ids]
    )


def latent_parts(
    splice: Splice,
    state: Float[Tensor, "pos d_model"],
    start: Float[Tensor, "pos d_model"],
    moved: Float[Tensor, "pos 1"],
) -> Parts:
    """The change in an SAE's latents from the state `start`, where `moved` is 1."""

    def latents(state: Tensor) -> Tensor:
        scale = state.float().std(1, keepdim=True) if splice.norm in PER_TOKEN_NORMS else 1
        return splice.latents(state).float().to(state.device) * scale

    amounts = (latents(state) - latents(start)) * moved
    used = amounts.any(0).nonzero()[:, 0].tolist()
    names = [Name("channel", f"latent {n}", f"latent {n}") for n in used]
    directions = splice.host.centre(splice.sae.W_dec.detach()[used]).to(amounts)
    return Parts(names, amounts[:, used], directions)
