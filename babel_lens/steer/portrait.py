"""What a concept is: what it raises and is made of, its dose curve, and where a text shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._maths.algebra import damped
from babel_lens._model import LanguageModel, Prompts, Runner, is_chat
from babel_lens.codebook import Codebook
from babel_lens.codec.words import WordReader, token_directions
from babel_lens.data.texts import OPENINGS, ORDINARY, padded, windows
from babel_lens.errors import visible
from babel_lens.lexicon.entries import Channel
from babel_lens.meter.meter import Meter
from babel_lens.steer.ascent import fishers_for
from babel_lens.steer.dose import pushing
from babel_lens.steer.examples import Pair, Reply, last_reply
from babel_lens.steer.lessons import Expectation, Target, openings

TOKENS, CHANNELS = 20, 5
SIZES = (0.25, 0.5, 0.75, 1, 1.25, 1.5)
SHRINKAGE = 3.0  # of the states' covariance, since it is measured on few of them
ROWS = 16  # read at a time


@dataclass(frozen=True)
class Portrait(tables.Shown):
    """What a concept's vector does on neutral text, and what it is made of.

    `tokens` are those that it raises most. `channels` are those that it moves most, by `sigmas`, if
    there is a lexicon. `words` are tokens whose own directions fit the rest better than chance.
    """

    name: str
    boundary: int
    tokens: list[str]
    token_ids: list[int]
    channels: list[Channel]
    sigmas: list[float]
    words: list[str]

    def _moved(self) -> list[dict[str, Any]]:
        both = zip(self.channels, self.sigmas, strict=True)
        return [{"channel": one.id, "sigmas": size, "label": one.caption} for one, size in both]

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each raised token, each channel and each word."""
        rows = [{"kind": "token", "label": token} for token in self.tokens]
        rows += [{"kind": "channel", **row} for row in self._moved()]
        rows += [{"kind": "word", "label": word} for word in self.words]
        return tables.frame(rows, ["kind", "label", "channel", "sigmas"])

    def __rich__(self) -> tables.Group:
        tokens, words = (" ".join(map(repr, some)) or "none" for some in (self.tokens, self.words))
        return tables.stack(
            visible(f"{self.name}, at boundary {self.boundary}"),
            f"It raises: {tokens}",
            tables.View("", self._moved(), notes=[f"Words in it: {words}"]),
        )


@dataclass(frozen=True)
class DoseCurve(tables.Shown):
    """By `sizes`, which are multiples of a concept's vector: the cost in `nats` on neutral text,
    and the total `probability` of the tokens that it raises."""

    name: str
    sizes: list[float]
    nats: list[float]
    probability: list[float]

    def _view(self) -> tables.View:
        points = zip(self.sizes, self.nats, self.probability, strict=True)
        rows = [{"size": size, "nats": nats, "probability": p} for size, nats, p in points]
        chart = tables.Chart(self.name, "nats", ["probability"], "probability of its tokens")
        return tables.View(self.name, rows, chart=chart)


@dataclass(frozen=True)
class Detection(tables.Shown):
    """How much each of the `tokens` shows a `concept`, in standard deviations of neutral text.

    Position 0 is given 0. `score` is the mean of the other `scores`, or of a chat's closing reply.
    """

    concept: str
    tokens: list[str]
    scores: Float[Tensor, "pos"]
    score: float

    def to_dict(self) -> dict[str, Any]:
        """The concept's name, the tokens and their scores, as data that `json.dumps` takes."""
        return vars(self) | {"scores": self.scores.tolist()}

    def plot(self) -> plots.Figure:
        """The scores, as one row of colours."""
        limit = max(1, float(self.scores.abs().max()))
        axes = ("token", self.tokens), ("", [self.concept])
        return plots.heatmap(
            self.concept, *axes, "sigmas", [self.scores.tolist()], limits=(-limit, limit)
        )

    def _view(self) -> tables.View:
        both = enumerate(zip(self.tokens, self.scores.tolist(), strict=True))
        rows = [{"position": at, "token": token, "score": score} for at, (token, score) in both]
        return tables.View(f"{self.concept}: {self.score:.2f} on average", rows)


def raised_by(runner: Runner, boundary: int, vector: Tensor) -> Target:
    clean, pushed = _expectations(runner, boundary, vector, [0, 1])
    return pushed.beyond(clean, runner.lm)


@torch.no_grad()
def portray(
    book: Codebook | None, runner: Runner, name: str, boundary: int, vector: Tensor
) -> Portrait:
    lm = runner.lm
    raised = raised_by(runner, boundary, vector).ids[:TOKENS].tolist()
    maps, channels, sigmas = None, [], []
    if book and book.is_named(boundary):
        maps, every = book.maps(boundary), book.channels(boundary, full=False)
        moves = maps.read @ vector
        most = moves.abs().argsort(descending=True)[:CHANNELS].tolist()
        channels, sigmas = [every[index] for index in most], moves[most].tolist()
    fisher = fishers_for(book, runner, [boundary])[boundary]
    found = WordReader(token_directions(runner), fisher, maps).read(vector)
    words = lm.spell(found.ids[found.shown & (found.weights > 0)].tolist())
    return Portrait(name, boundary, lm.spell(raised), raised, channels, sigmas, words)


@torch.no_grad()
def dose_curve(runner: Runner, portrait: Portrait, vector: Tensor) -> DoseCurve:
    meter, b = Meter(runner, openings(runner.lm, 1)), portrait.boundary
    nats = [meter.kl(pushing(runner.lm, {b: vector}, size)).mean for size in SIZES]
    expected = _expectations(runner, b, vector, [0, *SIZES])
    totals = [float(one.prob[portrait.token_ids].sum()) for one in expected]
    return DoseCurve(portrait.name, [0.0, *map(float, SIZES)], [0.0, *nats], totals)


@torch.no_grad()
def _expectations(
    runner: Runner, boundary: int, vector: Tensor, sizes: Sequence[float]
) -> list[Expectation]:
    recording = runner.record(openings(runner.lm))
    states = (runner.resume(recording, pushing(runner.lm, {boundary: vector}, s)) for s in sizes)
    return [Expectation.at(runner, some[:, 1:].flatten(0, 1)) for some in states]


def neutral_replies(lm: LanguageModel) -> list[Reply]:
    return [Reply(row[:1], row[1:]) for row in windows(lm, [*ORDINARY, *OPENINGS[::2]])]


def _states(lm: LanguageModel, boundary: int, replies: Sequence[Reply]) -> list[Tensor]:
    found: list[Tensor] = []
    for start in range(0, len(replies), ROWS):
        tokens, mask = lm.batch(*padded([reply.row for reply in replies[start : start + ROWS]]))
        states = lm.observe(tokens, mask, boundary)[1][boundary]
        found += [state[real].cpu() for state, real in zip(states, mask, strict=True)]
    return found


def _within(lm: LanguageModel, boundary: int, replies: Sequence[Reply]) -> list[Tensor]:
    both = zip(_states(lm, boundary, replies), replies, strict=True)
    return [states[len(reply.lead) :].double() for states, reply in both]


def steadiness(lm: LanguageModel, boundary: int, pairs: Sequence[Pair]) -> float:
    """The share of pairs whose two sides differ in the direction in which the other pairs' do."""
    sides = (_within(lm, boundary, side) for side in zip(*pairs, strict=True))
    changes = torch.stack([a.mean(0) - b.mean(0) for a, b in zip(*sides, strict=True)])
    return float(((changes * (changes.sum(0) - changes)).sum(1) > 0).double().mean())


def find_reader(
    lm: LanguageModel, boundary: int, shown: Sequence[Reply], others: Sequence[Reply]
) -> Float[Tensor, "d_model"]:
    """Fisher's discriminant: the difference of means, less whatever varies anyway."""
    ours, theirs = (torch.cat(_within(lm, boundary, side)) for side in (shown, others))
    offsets = torch.cat([ours - ours.mean(0), theirs - theirs.mean(0)])
    spread = damped(offsets.T @ offsets / len(offsets), SHRINKAGE)
    reader = torch.linalg.solve(spread, ours.mean(0) - theirs.mean(0))
    return torch.nn.functional.normalize(reader, dim=0).float()


def detect(
    lm: LanguageModel, name: str, boundary: int, reader: Tensor, texts: Sequence[Prompts]
) -> list[Detection]:
    def split(text: Any) -> Reply:
        if is_chat(text) and len(text) > 1 and text[-1].get("role") == "assistant":
            return last_reply(lm, text)
        return Reply(*lm.tokens(text)[0].cpu().tensor_split([1]))

    def along(replies: Sequence[Reply]) -> list[Tensor]:
        return [states @ reader.to(states) for states in _states(lm, boundary, replies)]

    replies, found = list(map(split, texts)), []
    neutral = torch.cat([values[1:] for values in along(neutral_replies(lm)[::2])])
    for reply, values in zip(replies, along(replies), strict=True):
        scores = ((values - neutral.mean()) / neutral.std()).index_fill(0, torch.tensor(0), 0)
        mean = float(scores[len(reply.lead) :].mean().nan_to_num())
        found.append(Detection(name, lm.spell(reply.row.tolist()), scores, mean))
    return found
