"""The change between two states, split into items that have names, and each item's effect."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import linear
from babel_lens._model import LanguageModel
from babel_lens.codebook import Codebook
from babel_lens.codec.words import WordReader
from babel_lens.errors import BabelError
from babel_lens.explain.paths import Path, State
from babel_lens.lexicon.tasks import task_id, task_label
from babel_lens.sae.splice import PER_TOKEN_NORMS, SplicedSae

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


def _channel_names(book: Codebook, b: int, full: bool) -> list[Name]:
    rank, axes = book.rank(b), book.task_axes(b) if full else None
    entries = {entry.index: entry for entry in book.entries_at(b, full)}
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
    book: Codebook,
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
    maps, change = book.widened(boundary) if full else book.maps(boundary), path.change

    def channels(change: Tensor) -> Parts:
        return Parts(_channel_names(book, boundary, full), linear(change, maps.read), maps.write.T)

    if not full:
        return channels(change)
    codec = book.full(boundary)
    words = _word_parts([codec.words, codec.whole_words], path, book.lm)
    rest = change - words.change
    # The words may have taken some of the token term already, so its amount is fitted to the rest.
    guess = linear(linear(embedding_change, maps.token_weight), codec.words.dark)
    ours, wanted = linear(guess, codec.words.into), linear(rest, codec.words.into)
    amounts = (ours * wanted).sum(1) / ours.square().sum(1).clamp(min=1e-12)
    texts = book.lm.spell(tokens.tolist())
    names = [Name("word", f"the token {text!r} itself", TOKEN_TERM) for text in texts]
    return channels(rest) + words + Parts(names, amounts.diag(), guess)


def _word_parts(readers: list[WordReader], path: Path, lm: LanguageModel) -> Parts:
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
    return Parts([Name("word", text) for text in lm.spell(ids.tolist())], amounts, directions[ids])


def latent_parts(
    splice: SplicedSae,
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
    directions = splice.lm.centre(splice.sae.W_dec.detach()[used]).to(amounts)
    return Parts(names, amounts[:, used], directions)


@dataclass(frozen=True, slots=True)
class Item:
    """One part of the state, at one token and boundary, and what it does to the answer's score.

    `change` is how much more of it the prompt has than the baseline: in standard deviations for a
    channel. `id` is a channel's or a latent's. A `doubtful` label has not passed the gloss test.
    """

    kind: Kind
    label: str
    boundary: int
    position: int
    effect: float
    change: float
    id: str | None
    doubtful: bool


class Ledger:
    """What the parts leave of the change is dark, so the effects add up to slope . change."""

    def __init__(self, boundary: int, parts: Parts, change: State, slope: State) -> None:
        rest = change - parts.change
        dark = Parts([Name("dark", "not read")] * len(rest), rest.any(1).to(rest).diag(), rest)
        self.boundary, self.change, self.parts = boundary, change, parts + dark
        self.readable = len(parts.names)
        self.effects = (self.parts.amounts * linear(slope, self.parts.directions)).cpu()

    @cached_property
    def _order(self) -> Int[Tensor, "item 2"]:
        """The position and the part of each item, strongest first."""
        places = self.parts.amounts.cpu().nonzero()
        return places[self.effects[*places.T].abs().argsort(descending=True, stable=True)]

    def top(self, count: int | None) -> Int[Tensor, "item 2"]:
        """The strongest that are not dark, or all of them."""
        if count is not None and (not isinstance(count, Integral) or count < 0):
            raise BabelError(f"top must be a whole number from 0, or None for all, not {count!r}.")
        return self._order[self._order[:, 1] < self.readable][:count]

    def items(self, places: Int[Tensor, "item 2"] | None = None) -> list[Item]:
        places = self._order if places is None else places
        numbers = (
            values[*places.T].tolist() for values in (self.effects, self.parts.amounts.cpu())
        )
        return [
            Item(kind, label, self.boundary, position, effect, amount, id, doubtful)
            for (position, part), effect, amount in zip(places.tolist(), *numbers, strict=True)
            for kind, label, id, doubtful in [self.parts.names[part]]
        ]

    def vector(self, places: Int[Tensor, "item 2"]) -> Float[Tensor, "pos d_model"]:
        """The change that these items make up."""
        amounts = torch.zeros_like(self.parts.amounts)
        amounts[*places.T] = self.parts.amounts[*places.T]
        return linear(amounts, self.parts.directions.T)

    def total(self, kind: Kind) -> float:
        return float(self.effects[:, [name.kind == kind for name in self.parts.names]].sum())
