"""The tokens that stand for a concept: those that the model expects more once it has met it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._model import LanguageModel, Runner
from babel_lens.data.texts import SENTENCES, padded, windows
from babel_lens.errors import BabelError

# Each leads the model to say something that goes with the phrase.
FRAMES = (
    "When I think of {}, I think of",
    "Words that go with {}:",
    "Tags: {},",
    "Everything about {}, such as the",
    "A book about {} and",
    "The world of {} is full of",
)
NO_PHRASE = "something"
TOKENS = 40
OWN_WEIGHT = 0.35  # of the phrase's own words, among its tokens
CANDIDATES = 1000
TEMPERATURE = 1.1  # of the tokens' weights; lower gives more of the concept, and more repetition
LEAST_RISE = 0.05  # in log-probability
ROWS, WIDTH = 16, 32  # of text at a time
MOST_ROWS = 64


@dataclass(frozen=True)
class Target:
    ids: Int[Tensor, "token"]
    weights: Float[Tensor, "token"]  # they add up to 1
    examples: Sequence[Int[Tensor, "pos"]] = ()  # text that the push should make likelier


@dataclass(frozen=True)
class Expectation:
    """Each token's mean log-probability and mean probability, over some places in text."""

    log_prob: Float[Tensor, "vocab"]
    prob: Float[Tensor, "vocab"]

    @classmethod
    @torch.no_grad()
    def at(cls, runner: Runner, last: Float[Tensor, "place d_model"]) -> "Expectation":
        head = runner.head
        parts = (head.logits(head.norm(part)).log_softmax(-1) for part in last.split(128))
        sums = torch.stack([torch.stack([part.sum(0), part.exp().sum(0)]) for part in parts])
        return cls(*(sums.sum(0).cpu() / len(last)))

    def beyond(
        self,
        other: "Expectation",
        lm: LanguageModel,
        commonness: float = 0.3,
        most: float = torch.inf,
    ) -> Target:
        """The tokens that rise most from `other` to here, where a rise counts up to `most`.

        `commonness` counts against rare tokens.
        """
        rise, tokenizer = (self.log_prob - other.log_prob).clamp(max=most), lm.tokenizer
        rise[tokenizer.all_special_ids] = rise[len(tokenizer) :] = 0
        scores = (rise + commonness * self.prob.log()).where(rise > LEAST_RISE, -torch.inf)
        best = scores.topk(min(CANDIDATES, int(scores.isfinite().sum()))).indices
        ids = best[[_stands_alone(lm, token) for token in best.tolist()]][:TOKENS]
        return Target(ids, (scores[ids] / TEMPERATURE).softmax(0))


def _stands_alone(lm: LanguageModel, token: int) -> bool:
    """A word's ending or a part of a character fits only after its own beginning. Pushing it would
    garble other words."""
    once, twice = (lm.tokenizer.decode([token] * count) for count in (1, 2))
    first = twice[len(once) :][:1]
    within_word = first.islower() or (first.isupper() and not first.isascii())
    return not within_word and "\ufffd" not in once


def after_phrases(runner: Runner, phrases: list[str]) -> Expectation:
    texts = [frame.format(phrase.strip()) for phrase in phrases for frame in FRAMES]
    rows = list(windows(runner.lm, texts))
    if len(rows) > len(texts):
        raise BabelError("That is too long for a phrase. Give it as examples=[...].")
    recording = runner.record(*padded(rows))
    return Expectation.at(runner, recording.states[-1][range(len(rows)), recording.mask.sum(1) - 1])


def within_rows(runner: Runner, rows: list[Tensor]) -> Expectation:
    """The tokens that the rows do hold count as likely, whatever the model expected."""
    traces = (runner.record(*padded(rows[i : i + ROWS])) for i in range(0, len(rows), ROWS))
    found = Expectation.at(runner, torch.cat([t.states[-1][:, 1:][t.mask[:, 1:]] for t in traces]))
    held = torch.cat([row[1:] for row in rows]).bincount(minlength=len(found.prob))
    return replace(found, prob=(found.prob + held / held.sum()) / 2)


def _rows(lm: LanguageModel, texts: Sequence[str]) -> list[Tensor]:
    """Of much text, an even sample."""
    rows = list(windows(lm, [f" {text.strip()}" for text in texts], WIDTH))
    return rows[:: math.ceil(len(rows) / MOST_ROWS)]


def phrase_target(runner: Runner, phrase: str, against: list[str] | None) -> Target:
    ours, other = (after_phrases(runner, some) for some in ([phrase], against or [NO_PHRASE]))
    found = ours.beyond(other, runner.lm)
    own = torch.isin(found.ids, runner.lm.encode(f" {phrase}"))
    weights = (1 - OWN_WEIGHT) * found.weights + OWN_WEIGHT * own / own.sum().clamp(min=1)
    return Target(found.ids, weights / weights.sum())


def example_target(runner: Runner, examples: list[str], against: list[str] | None) -> Target:
    rows, others = (_rows(runner.lm, some) for some in (examples, against or SENTENCES))
    ours, other = within_rows(runner, rows), within_rows(runner, others)
    # In another language all its tokens rise hugely, and the common ones are those that start it.
    found = ours.beyond(other, runner.lm, commonness=0.6, most=4.5)
    return replace(found, examples=[row for row in rows if len(row) > 2])
