"""What a concept is: the tokens that it raises, what it is made of, and its dose curve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from rich.table import Table
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._model import LanguageModel, Model, Runner
from babel_lens.codebook import codebook_in, lm_of
from babel_lens.codec.words import WordReader, token_directions
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.meter.meter import Meter
from babel_lens.steer.ascent import fisher_for, openings, pushed_states
from babel_lens.steer.dose import neutral_rows
from babel_lens.steer.target import Expectation

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

TOKENS, CHANNELS = 20, 5
SIZES = (0.25, 0.5, 0.75, 1, 1.25, 1.5)


@dataclass(frozen=True)
class Part:
    """A channel of the lens, and how many `sigmas` the concept's vector adds to it."""

    channel: str
    label: str
    sigmas: float


@dataclass(frozen=True)
class Portrait(tables.Shown):
    """What a concept's vector does on neutral text, and what it is made of.

    `tokens` are those that it raises most. `channels` are those that it moves most, if there is a
    lexicon. `words` are tokens whose own directions fit the rest of it better than chance.
    """

    name: str
    boundary: int
    tokens: list[str]
    token_ids: list[int]
    channels: list[Part]
    words: list[str]

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each raised token, each channel and each word."""
        rows = [{"kind": "token", "label": token} for token in self.tokens]
        rows += [{"kind": "channel", **vars(part)} for part in self.channels]
        rows += [{"kind": "word", "label": word} for word in self.words]
        return tables.frame(rows, ["kind", "label", "channel", "sigmas"])

    def __rich__(self) -> tables.Group:
        tokens, words = (" ".join(map(repr, some)) or "none" for some in (self.tokens, self.words))
        rows = [[part.channel, part.sigmas, part.label] for part in self.channels]
        return tables.stack(
            tables.visible(f"{self.name}, at boundary {self.boundary}"),
            f"It raises: {tokens}",
            *([tables.table("", ["channel", "sigmas", "label"], rows)] if rows else []),
            f"Words in it: {words}",
        )


@dataclass(frozen=True)
class DoseCurve(tables.Shown):
    """By `sizes`, which are multiples of a concept's vector: the cost in `nats` on neutral text,
    and the total `probability` of the tokens that it raises."""

    name: str
    sizes: list[float]
    nats: list[float]
    probability: list[float]

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each size."""
        return tables.Frame(
            {"size": self.sizes, "nats": self.nats, "probability": self.probability}
        )

    def plot(self) -> plots.Figure:
        """The probability against the cost."""
        series = {self.name: zip(self.nats, self.probability, strict=True)}
        return plots.lines(self.name, "dose in nats", "probability of its tokens", series)

    def __rich__(self) -> Table:
        rows = zip(self.sizes, self.nats, self.probability, strict=True)
        return tables.table(self.name, ["size", "nats", "probability of its tokens"], rows)


@torch.no_grad()
def portray(source: "BabelLens | Model", name: str, boundary: int, vector: Tensor) -> Portrait:
    lm, book = lm_of(source), codebook_in(source)
    runner = Runner(lm.model)
    clean, pushed = _expectations(runner, boundary, [0 * vector, vector])
    raised = pushed.beyond(clean, lm).ids[:TOKENS].tolist()
    maps, parts = book.maps(boundary) if book and book.is_named(boundary) else None, []
    if book and maps:
        entries, sigmas = book.lexicon.filter(boundary=boundary), (maps.read @ vector).tolist()
        parts = [Part(entry.id, entry.label, sigmas[entry.index]) for entry in entries]
    words = WordReader(token_directions(runner), fisher_for(source, boundary), maps).read(vector)
    return Portrait(
        name,
        boundary,
        lm.spell(raised),
        raised,
        sorted(parts, key=lambda part: -abs(part.sigmas))[:CHANNELS],
        lm.spell(words.ids[words.shown & (words.weights > 0)].tolist()),
    )


@torch.no_grad()
def dose_curve(lm: LanguageModel, portrait: Portrait, vector: Tensor) -> DoseCurve:
    meter, b = Meter(lm.model, neutral_rows(lm)[:8]), portrait.boundary
    pushes = [size * vector for size in SIZES]
    nats = [meter.kl(add(lm.model, b, push, positions=AFTER_FIRST)).mean for push in pushes]
    expected = _expectations(Runner(lm.model), b, [0 * vector, *pushes])
    totals = [float(one.prob[portrait.token_ids].sum()) for one in expected]
    return DoseCurve(portrait.name, [0.0, *map(float, SIZES)], [0.0, *nats], totals)


def _expectations(runner: Runner, boundary: int, pushes: list[Tensor]) -> list[Expectation]:
    recording = runner.record(openings(runner.lm))
    states = (pushed_states(runner, recording, boundary, push)[:, 1:] for push in pushes)
    return [Expectation.at(runner, some.flatten(0, 1)) for some in states]
